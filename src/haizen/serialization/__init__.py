"""Readers and writers of general formats: text, JSON, YAML, forms and archives, each within bounds."""
