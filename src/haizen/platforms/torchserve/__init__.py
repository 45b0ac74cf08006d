"""TorchServe 0.12: its archives, handlers, configuration and APIs. See docs/migrate/torchserve.md."""
