"""The task rerank."""
