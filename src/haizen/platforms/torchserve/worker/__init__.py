"""The half that runs in a worker: it loads a handler and calls it as TorchServe would."""
