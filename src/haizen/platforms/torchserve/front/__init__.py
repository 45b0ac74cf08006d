"""TorchServe's settings, registry of models and APIs, which run in the front."""
