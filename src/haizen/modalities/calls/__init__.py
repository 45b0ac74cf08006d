"""What users' code takes: a function's arguments, or a handler's whole request."""
