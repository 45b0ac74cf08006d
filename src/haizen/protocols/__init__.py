"""The wire protocols. Each has routes in the front and a codec in the worker."""
