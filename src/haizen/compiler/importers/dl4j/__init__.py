"""Deeplearning4j's zips, as ONNX graphs, with no JVM."""
