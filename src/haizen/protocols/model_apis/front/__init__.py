"""Finding the model that a request is for, in the front."""
