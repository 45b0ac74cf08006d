"""What surrounds a graph: one folder for each task. `base` and `compiling` say what a task provides."""
