"""The web console: a page in `static/`, and the little that it needs beyond /metrics and /api/v1."""
