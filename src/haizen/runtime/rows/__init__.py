"""Models that answer rows: estimators, PMML and PFA."""
