"""Changes to endpoints, and keeping the running ones in step with their records."""
