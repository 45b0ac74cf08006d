"""Builds the graphs of transformer encoders straight from safetensors, with no PyTorch."""
