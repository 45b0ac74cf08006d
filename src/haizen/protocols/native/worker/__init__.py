"""The codecs of haizen's own API, which run in a worker."""
