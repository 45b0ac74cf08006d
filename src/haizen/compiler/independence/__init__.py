"""Whether requests may share a run of a graph: its structure must show that no operator mixes rows."""
