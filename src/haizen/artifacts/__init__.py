"""Find a model's files, downloading and caching them where needed."""
