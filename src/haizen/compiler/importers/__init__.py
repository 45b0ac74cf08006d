"""Turn a model, as its owner has it, into an ONNX graph and a task."""
