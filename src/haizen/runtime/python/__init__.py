"""Users' own Python: finding what to serve, its types, its environment, and the models that it loads."""
