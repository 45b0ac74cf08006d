"""haizen's stand-in for the RBLN SDK. It runs on the CPU."""

from haizen.platforms.rbln.compiling import compile_from_torch
from haizen.platforms.rbln.runtime import RBLNCompiledModel, Runtime

__all__ = ["RBLNCompiledModel", "Runtime", "compile_from_torch"]
