"""Make an ONNX graph that was exported with a fixed batch size take any number of rows."""
