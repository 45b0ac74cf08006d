"""The half that runs in the front: settings, the registry of models, and the APIs."""
