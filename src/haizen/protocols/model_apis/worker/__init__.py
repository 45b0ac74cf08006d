"""The parts of their codecs that do not differ, in a worker."""
