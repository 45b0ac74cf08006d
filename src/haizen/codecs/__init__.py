"""Wire bodies to calls, and answers to wire bodies."""
