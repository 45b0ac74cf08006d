"""What classifiers share: labels, activation and ranking."""
