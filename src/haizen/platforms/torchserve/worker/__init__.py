"""Loads a handler in a worker, and calls it as TorchServe would."""
