"""Run a graph: one file per engine, found through the `haizen.engines` entry points."""
