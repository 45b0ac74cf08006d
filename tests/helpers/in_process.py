"""Import a model, check it against its library and answer with its reference, all in the test's process.

That spares each model the seconds in which a compiler's process imports transformers and times its builds.
"""

import tempfile
from pathlib import Path

from haizen.artifacts.locate import locate
from haizen.compiler.checking.reference import Reference
from haizen.compiler.importers.encoders.importing import import_encoder
from haizen.compiler.onnx.strategy import OnnxStrategy
from haizen.core.model_spec import ModelSpec


class Checked:
    """`notices` are those of the last call, and `notes` are the report's."""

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
