"""The task of a model of rows, which `runtime.rows` serves."""
