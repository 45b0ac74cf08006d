"""Compile in the test's own process, which saves a child the time to import PyTorch again."""

import haizen
from haizen.compiler.prepare import write_bundle
from haizen.core.model_spec import CompileOrder, ModelSpec


def compiled(source, **flags):
    """Writes SOURCE.haizen, and returns the loaded model and the report on one line."""
    bundle = f"{source}.haizen"
    report = write_bundle(CompileOrder("m", ModelSpec(source=str(source), **flags), output=bundle))["text"]
    return haizen.load(bundle), " ".join(report.split())
