"""Import a model, make candidate builds, check and time them, keep the best."""
