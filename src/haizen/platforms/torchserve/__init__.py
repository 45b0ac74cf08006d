"""TorchServe 0.12: its archives, handlers, configuration and APIs. docs/torchserve.md is the manual."""
