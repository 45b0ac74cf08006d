"""Hugging Face's APIs: those of InferenceClient and of Text Embeddings Inference (TEI)."""
