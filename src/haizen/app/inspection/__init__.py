"""What `haizen inspect` finds out about a source, without fetching its weights or running its code."""
