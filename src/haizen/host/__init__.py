"""This machine: its CPU, folders and child processes."""
