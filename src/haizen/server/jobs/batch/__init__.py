"""A batch job's input and output, in a process of their own. The front runs the model."""
