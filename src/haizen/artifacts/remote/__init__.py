"""Fetch a source's files from a URL, the Hugging Face Hub or a bucket, and keep them in the cache."""
