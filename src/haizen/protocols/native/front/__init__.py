"""The routes of haizen's own API, which run in the front."""
