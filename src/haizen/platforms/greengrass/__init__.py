"""AWS IoT Greengrass V1: its Lambda functions, their libraries, and its exported groups."""
