"""OpenAI's API: embeddings and the list of models."""
