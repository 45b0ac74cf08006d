"""A compiled model: its manifest, its archive and the predictor that serves it."""
