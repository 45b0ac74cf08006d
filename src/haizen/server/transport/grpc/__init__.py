"""gRPC ports, and what their services share."""
