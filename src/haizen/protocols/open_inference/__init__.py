"""The Open Inference Protocol, as KServe's and Triton's clients speak it."""
