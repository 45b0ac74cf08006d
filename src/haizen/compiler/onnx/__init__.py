"""Compile an ONNX graph."""
