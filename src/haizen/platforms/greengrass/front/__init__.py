"""What runs in the agent."""
