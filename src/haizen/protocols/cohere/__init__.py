"""Cohere's API, versions 1 and 2, and Jina's dialect of its reranking."""
