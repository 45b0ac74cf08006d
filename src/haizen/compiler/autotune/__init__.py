"""Make a loaded model faster from its own traffic, and keep checking that its answers hold."""
