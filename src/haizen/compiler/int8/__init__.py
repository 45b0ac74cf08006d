"""int8 for transformers and other graphs of dense layers, with a scale for each token."""
