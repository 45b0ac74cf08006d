"""What is peculiar to each platform. A platform translates; queues and workers exist once, in `serving`."""
