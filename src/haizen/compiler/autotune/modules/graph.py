"""A module's float32 build for one form of call, the shapes that it has been checked on, and its int8."""

import contextlib
import gc
import statistics
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from haizen.compiler.autotune import build_cache, compile_job
from haizen.compiler.autotune.agreement_monitor import AgreementMonitor
from haizen.compiler.autotune.int8 import Base, Int8
from haizen.compiler.autotune.modules.calls import Arguments, LeftAlone, Structure
from haizen.compiler.autotune.modules.ranking import Uses
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.model_spec import Autotune
from haizen.core.tensors import Array, Tensors
from haizen.host.memory import give_back
from haizen.runtime.bundles.checked import CheckedBuild
from haizen.runtime.bundles.manifest import Layout, read_manifest
from haizen.tasks.base import create_task
from haizen.tasks.comparator import difference

_PROOFS = 5  # Live calls on which a new build must match the original, and be faster.
MAX_SHAPES = 4096
_SHARE_OF_TIME = 0.005
_LAST_CALL_SECONDS = 5  # By then, the calls that are running now have usually ended.


@dataclass
class Cores:
    """How a module's calls use the cores."""

    threads: int  # What the handler gave PyTorch.
    lanes: int
    was_alone: bool = True  # Of the latest call. A new build warms up the session for such calls.


class Graph:
    def __init__(
        self, folder: Path, label: str, settings: Autotune, status: AutotuneStatus, cores: Cores
    ) -> None:
        """Loads the bundle in `folder`, which blocks until it is warmed up."""
        self.folder, self._label, self._settings, self._status = folder, label, settings, status
        self._cores = cores
        self._manifest = read_manifest(folder)
        self.signature = self._manifest.model.graph
        self.rows_are_independent = self._manifest.model.rows_are_independent
        self.float32 = self._load(folder)
        # The answer's structure for each call key that has been checked, or None where the build did not
        # match.
        self.checked: dict[Hashable, Structure | None] = {}
        self._gains: list[float] = []
        # These calls are kept so that a graph compiled for new shapes also takes the old ones.
        self.examples: list[Arguments] = []
        self._reads = msgspec.json.decode(
            build_cache.beside(folder, "reads").read_bytes(), type=dict[str, str]
        )
        self._proof = build_cache.beside(folder, "proved")
        self.is_proved = self._proof.exists()
        self.watch = AgreementMonitor(1, _SHARE_OF_TIME)
        self.int8: Int8[CheckedBuild] | None = None
        self.uses: Uses | None = None
        self._modes: set[bool] = set()
        self._switching, self._is_a_standby = threading.Lock(), False

    def _load(self, folder: Path, is_a_standby: bool = False) -> CheckedBuild:
        """Loads a build with as many threads as the handler gave PyTorch, and with the worker's lanes.

        A standby seldom runs, so it saves memory: it is no variant, and all its calls share one session.
        """
        manifest = read_manifest(folder)
        model, plan = manifest.model, manifest.plan
        lanes = self._cores.lanes
        wanted = replace(plan.chosen.build, variant="") if is_a_standby else plan.chosen.build
        passed = [each for each in plan.candidates if each.outcome in ("chosen", "passed")]
        chosen = next((each for each in passed if each.build == wanted), plan.chosen)
        layout = Layout(lanes, wide=lanes == 1 or not is_a_standby, buckets=model.buckets)
        plan = replace(
            plan,
            machine=replace(plan.machine, cores=self._cores.threads),
            candidates=tuple(
                replace(each, outcome="chosen", layout=layout)
                if each is chosen
                else replace(each, outcome="passed")
                for each in passed
            ),
        )
        task = create_task(model.task, model.graph, folder)
        build = CheckedBuild(
            folder,
            model,
            plan,
            task,
            on_fallback=lambda _, news: self._status.note(f"{self._label}: {news}"),
            float32=lambda: self.float32,
        )
        build.warm_up([self._cores.was_alone and self._cores.threads > 1])
        give_back(folder)
        return build

    def _fit_float32_to_int8(self) -> None:
        """Makes float32 a standby while int8 serves, and gives it its full speed again afterwards."""
        if self._cores.lanes == 1 and not self._manifest.plan.chosen.build.variant:
            return
        # If the other layout cannot load, the present one still gives the same answers.
        with self._switching, contextlib.suppress(Exception):
            if (is_a_standby := bool(self.int8 and self.int8.build)) != self._is_a_standby:
                self.float32, self._is_a_standby = self._load(self.folder, is_a_standby), is_a_standby
                compile_job.in_a_thread(self._give_back_soon)

    def _give_back_soon(self) -> None:
        time.sleep(_LAST_CALL_SECONDS)
        gc.collect()  # A build and the checks of its sessions refer to each other.
        give_back(self.folder)

    def was_made_under(self, reads: dict[str, str]) -> bool:
        """Whether the globals and variables that the module reads had these values when it was exported."""
        return all(self._reads.get(name, digest) == digest for name, digest in reads.items())

    def takes(self, feeds: Tensors) -> bool:
        return all(spec.accepts(feeds[spec.name].shape) for spec in self.signature.inputs)

    def run(self, build: CheckedBuild, feeds: Tensors, alone: bool) -> Tensors:
        """Runs a build on only its own inputs, since the exporter drops any that the module ignores."""
        if alone not in self._modes:  # This call may load another session.
            self._modes.add(alone)
            compile_job.in_a_thread(self._give_back_soon)
        return build.run([{spec.name: feeds[spec.name] for spec in self.signature.inputs}], alone)[0]

    def mismatch(self, found: Tensors, expected: list[Array]) -> str | None:
        if len(found) != len(expected):
            return f"it has {len(found)} outputs, not {len(expected)}"
        return difference(found, dict(zip(found, expected, strict=True)))

    def note_a_check(self, key: Hashable, structure: Structure | None, gain: float | None) -> None:
        """Records a comparison with PyTorch, and starts serving once enough of them show a speed-up.

        `gain` is PyTorch's time divided by the build's, if the call was timed. Raises LeftAlone if the build
        is no faster.
        """
        if self.is_proved:
            if len(self.checked) >= MAX_SHAPES:
                del self.checked[next(iter(self.checked))]
            self.checked[key] = structure
            return
        if gain is None:
            return
        self._gains.append(gain)
        if len(self._gains) < _PROOFS:
            return
        if (gain := statistics.median(self._gains)) > 1:
            self.is_proved, self.checked[key] = True, structure
            build_cache.mark(self._proof, True)
            self.begin()
        elif len(self._gains) >= 3 * _PROOFS:  # On a busy machine a few timings are unreliable.
            raise LeftAlone(f"{self._manifest.plan.chosen.build.name} is no faster for it")

    def begin(self) -> None:
        """Announces that the build now serves, and starts int8 tuning.

        It blocks while a cached int8 build loads.
        """
        plan, settings = self._manifest.plan, self._settings
        name = plan.chosen.build.name
        build_cache.note_in_use(settings.name, self._label, self.folder)
        self._status.announce(
            self._label,
            f"now runs on {name}, which gave PyTorch's answers on live inputs",
            name,
            plan=msgspec.to_builtins(plan),
        )
        if settings.optimize:
            place = build_cache.beside(self.folder, "learnt")
            base = Base(self._label, self.folder, plan, place, self._manifest.model.buckets)
            int8 = Int8(base, settings, self._status, self._load, self._fit_float32_to_int8)
            if settings.agree_on:
                int8.agree_on = {spec.name: settings.agree_on for spec in self.signature.outputs}
            self.int8 = int8
            int8.start()

    def close(self) -> None:
        build_cache.note_in_use(self._settings.name, self._label, None)
        if self.int8:
            self.int8.close()

    def disown(self, reason: str) -> None:
        build_cache.mark(self._proof, False)
        build_cache.refuse(self.folder, build_cache.Refusal(reason))
