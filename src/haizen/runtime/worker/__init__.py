"""The process that hosts a predictor."""
