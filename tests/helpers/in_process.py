"""Run the compiler, or its first steps, in the test's own process.

That spares each model the seconds in which a compiler's process imports PyTorch and transformers again.
"""

import tempfile
from pathlib import Path

import haizen
from haizen.artifacts.locate import locate
from haizen.compiler.checking.reference import Reference
from haizen.compiler.importers.encoders.importing import import_encoder
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.compiler.prepare import write_bundle
from haizen.core.model_spec import CompileOrder, ModelSpec


def compiled(source, **flags):
    """Writes SOURCE.haizen, and returns the loaded model and the report on one line."""
    bundle = f"{source}.haizen"
    report = write_bundle(CompileOrder("m", ModelSpec(source=str(source), **flags), output=bundle))["text"]
    return haizen.load(bundle), " ".join(report.split())


class Checked:
    """Imports a model, checks it against its library and answers with its reference. No build is timed.

    `notices` are those of the last call, and `notes` are the report's.
    """

    def __init__(self, folder, imported=None, **settings):
        imported = imported or import_encoder(locate(str(folder)), ())
        bundle = Path(tempfile.mkdtemp(dir=folder.parent))
        strategy = OnnxStrategy("model", imported, (), ModelSpec(**settings), bundle)
        self.checks = strategy.ask_the_reference()
        self.folder, self.bundle, self.model, self.task = folder, bundle, strategy.model, strategy.task
        self.notes, self.notices = " ".join(strategy.notes), {}
        self._reference = Reference(bundle, self.model, self.task)

    def numbers(self, instance):
        return self._reference.answer(self.task.prepare(instance, {}, {}).feeds)

    def __call__(self, instance, **parameters):
        self.notices = {}
        feeds, context, _ = self.task.prepare(instance, parameters, self.notices)
        return self.task.present(self._reference.answer(feeds), parameters, context)
