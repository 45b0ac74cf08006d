"""TensorFlow Serving's REST and gRPC protocols, KServe v1, and models.config."""
