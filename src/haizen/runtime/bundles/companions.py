"""A task's other signatures, which share its build."""

from collections.abc import Sequence

from haizen.core.tensors import Tensors
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.engines.batching import Batcher
from haizen.tasks.base import Companion


class CompanionBuild:
    """A build as a companion uses it. The build's own task still reads the outputs."""

    def __init__(self, companion: Companion, build: CheckedBuild) -> None:
        self.task, self._build = companion, build

    @property
    def batcher(self) -> Batcher:
        return self._build.batcher

    def run(self, group: Sequence[Tensors], alone: bool = True) -> list[Tensors]:
        return self._build.run(group, alone)
