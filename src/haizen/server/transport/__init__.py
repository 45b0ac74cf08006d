"""HTTP and gRPC listeners, routing, and the check of keys."""
