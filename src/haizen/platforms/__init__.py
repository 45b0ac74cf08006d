"""What is specific to each platform. A platform only translates; the queues and workers are in `server`."""
