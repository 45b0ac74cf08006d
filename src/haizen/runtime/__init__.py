"""The worker process: it loads a model and answers batches of requests."""
