"""What runs in the front: routes and configuration."""
