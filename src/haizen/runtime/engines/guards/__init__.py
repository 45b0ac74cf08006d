"""Guards that stop OpenVINO from silently answering where its CPU kernels differ from the graph."""
