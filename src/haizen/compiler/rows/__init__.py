"""Compile a model of rows to a graph, and prove that the two agree."""
