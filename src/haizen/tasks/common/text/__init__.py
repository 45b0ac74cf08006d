"""What tasks on text share."""
