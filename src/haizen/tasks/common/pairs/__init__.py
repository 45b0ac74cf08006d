"""What the tasks of a sequence classifier share: classify-text, rerank and zero-shot."""
