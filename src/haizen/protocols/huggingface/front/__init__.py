"""What runs in the front."""
