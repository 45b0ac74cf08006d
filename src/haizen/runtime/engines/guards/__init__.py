"""Keep OpenVINO from answering where its CPU kernels would differ from the graph, and say nothing."""
