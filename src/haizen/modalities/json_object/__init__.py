"""JSON objects whose fields a task declares, such as a query with its documents."""
