"""--optimize: sample the traffic, compile, promote the build, watch it, and fall back."""

import itertools
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from haizen.compiler.autotune import build_cache, compile_job
from haizen.compiler.autotune.agreement_monitor import AgreementMonitor
from haizen.compiler.autotune.sample import LiveSample
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.model_spec import Autotune, ModelSpec
from haizen.core.settings import DEFAULT_MIN_AGREEMENT, AgreeOn
from haizen.core.tensors import Shapes
from haizen.host.child import explain
from haizen.host.files import cache_key
from haizen.runtime.bundles.manifest import Manifest, Plan, is_intact, read_manifest

T = TypeVar("T")

_SHARE_OF_TIME = 0.02
_MAX_FALLBACKS = 3


@dataclass(frozen=True)
class Base:
    """The float32 build that int8 is made from, is judged by, and falls back to."""

    subject: str
    folder: Path
    plan: Plan
    place: Path  # The cache folder for the int8 builds that are made from this one.
    shapes: Sequence[Shapes] = ()
    batch_sizes: tuple[int, ...] = ()
    joins_calls: bool = False


class Int8(Generic[T]):
    """Makes, promotes and monitors the int8 build of one float32 base.

    Each attempt has a numbered folder, and the first that was not refused is the current one. Workers that
    share a cache therefore reach the same verdicts without talking to each other.
    """

    def __init__(
        self,
        base: Base,
        settings: Autotune,
        status: AutotuneStatus,
        load: Callable[[Path], T],
        on_switch: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_switch` is called after `build` has been promoted or dropped, and may block."""
        self._on_switch = on_switch
        self._base, self._settings, self._status, self._load = base, settings, status, load
        self._min_agreement = settings.min_agreement or DEFAULT_MIN_AGREEMENT
        self._lock = threading.Lock()
        self._fallbacks, self._is_closed = 0, False
        self.build: T | None = None
        # For a model of bare tensors, the caller must set this before it offers any sample.
        self.agree_on: dict[str, AgreeOn] | None = None
        self.watch = AgreementMonitor(self._min_agreement, _SHARE_OF_TIME)
        self._sample: LiveSample | None = None
        status.post(base.subject, min_agreement=self._min_agreement)

    def start(self) -> None:
        """Loads the cached int8 build if there is one, which blocks, and otherwise starts sampling."""
        key = cache_key(self._min_agreement, self._settings.agree_on, bool(self._settings.keep_live_samples))
        folders = (self._base.place / f"int8-{key}-{number}" for number in itertools.count())
        self._folder = next(each for each in folders if not build_cache.refusal_of(each, however_old=True))
        if is_intact(self._folder):
            self._conclude()
        else:
            scratch = Path(self._settings.scratch, cache_key(self._folder))
            self._sample = LiveSample(scratch, self._min_agreement)

    def close(self) -> None:
        sample, self._sample, self.build, self._is_closed = self._sample, None, None, True
        if sample:
            sample.delete()

    @property
    def wants_samples(self) -> bool:
        return self._sample is not None

    def offer(self, inputs: Iterable[tuple[bytes, bytes | None]], suffix: str) -> None:
        """Samples each input's file. A bare graph's input may come with float32's answer, as an .npz file."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if sample := self._sample:
                self._add(sample, inputs, suffix)
        finally:
            self._lock.release()

    def _add(self, sample: LiveSample, inputs: Iterable[tuple[bytes, bytes | None]], suffix: str) -> None:
        subject, held = self._base.subject, sample.held
        try:
            for data, answer in inputs:
                if not self._is_decided() and not sample.is_complete:
                    sample.offer(data, suffix, answer)
        except OSError as error:
            # If the attempt is decided, the error only means that another worker has just deleted the sample.
            if not self._is_decided():
                self.close()
                self._status.announce(subject, f"stays in float32: no sample can be kept: {explain(error)}")
                return
        if sample.is_complete or self._is_decided():
            self._sample = None
            self._status.post(subject, state="is being compiled for int8, at low priority")
            compile_job.in_a_thread(lambda: self._learn(sample))
        elif sample.held != held:
            self._status.post(subject, state=f"has {sample.held} of {sample.wanted} distinct inputs for int8")

    def _is_decided(self) -> bool:
        return self._folder.exists() or bool(build_cache.refusal_of(self._folder, however_old=True))

    def _learn(self, sample: LiveSample) -> None:
        base, kept = self._base, self._settings.keep_live_samples
        options = ModelSpec(
            samples=str(sample.folder),
            min_agreement=self._min_agreement,
            batch_sizes=base.batch_sizes,
            keep_samples=bool(kept),
        )
        try:
            try:
                if kept and not self._is_decided():
                    where = Path(kept, self._settings.name, base.subject)
                    shutil.copytree(
                        sample.folder, where, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
                    )
                base.place.mkdir(parents=True, exist_ok=True)
                name, source, shapes = self._settings.name, str(base.folder), list(base.shapes)
                job = compile_job.CompileJob(
                    name,
                    source,
                    str(self._folder),
                    shapes,
                    options,
                    self.agree_on,
                    base.plan,
                    base.joins_calls,
                )
                compile_job.send(job)
            finally:
                sample.delete()
            self._conclude()
        except Exception as error:
            self._status.announce(base.subject, f"stays in float32: {explain(error)}")

    def _conclude(self) -> None:
        folder, subject = self._folder, self._base.subject
        refusal = build_cache.refusal_of(folder, however_old=True)
        if not refusal and not (manifest := read_manifest(folder)).plan.chosen.build.is_reduced:
            build_cache.refuse(folder, refusal := _refusal_for(manifest))
        if refusal and refusal.is_a_fallback:
            self._fall_back(refusal)
        elif refusal:
            fields: dict[str, Any] = {"plan": refusal.plan} if refusal.plan else {}
            self._status.announce(subject, f"stays in float32: {refusal.state}", **fields)
        else:
            self._promote(manifest)

    def _promote(self, manifest: Manifest) -> None:
        chosen, build = manifest.plan.chosen, self._load(self._folder)
        if self._is_closed:
            return
        self.watch, self.build = AgreementMonitor(self._min_agreement, _SHARE_OF_TIME), build
        build_cache.note_in_use(self._settings.name, self._base.subject, self._folder)
        guard = chosen.build.guard
        again = ""
        if guard and guard.margin:
            again = f", with {guard.share:.1%} run again in float32 by a guard that was fitted to them"
        self._status.announce(
            self._base.subject,
            f"now runs on {chosen.build.name}, which agreed on {chosen.agreed} of {chosen.judged} "
            f"live inputs that it was not tuned on ({manifest.agreement}){again}",
            chosen.build.name,
            agreement=manifest.agreement,
            plan=msgspec.to_builtins(manifest.plan),
        )
        self._on_switch()

    def record(self, build: T, verdicts: Sequence[bool], seconds: float) -> None:
        """Records a comparison that `watch` asked for, and falls back if the build disagrees too often."""
        self._status.count(self._base.subject, compared=len(verdicts), disagreed=verdicts.count(False))
        with self._lock:
            if build is not self.build:
                return
            evidence = self.watch.record(verdicts, seconds)
            refusal = build_cache.refusal_of(self._folder, however_old=True)
            if not (refusal or evidence):
                return
            self.build = None
        compile_job.in_a_thread(
            lambda: self._fall_back(refusal or build_cache.Refusal(str(evidence), None, True))
        )

    def _fall_back(self, refusal: build_cache.Refusal) -> None:
        base, name = self._base, self._base.plan.chosen.build.name
        self._fallbacks += 1
        self._status.count(base.subject, fallbacks=1)
        plan = msgspec.to_builtins(base.plan)
        self._status.announce(
            base.subject, f"fell back from int8 to {name}: {refusal.state}", name, plan=plan
        )
        build_cache.refuse(self._folder, refusal)
        build_cache.note_in_use(self._settings.name, base.subject, base.folder)
        self._on_switch()
        if self._fallbacks < _MAX_FALLBACKS and not self._is_closed:
            self.start()


def _refusal_for(manifest: Manifest) -> build_cache.Refusal:
    reduced = [each for each in manifest.plan.candidates if each.build.is_reduced]
    best = max(reduced, key=lambda each: (each.outcome == "passed", each.agreed))
    counts = f" agreed on {best.agreed} of {best.judged} ({manifest.agreement})" if best.judged else ""
    return build_cache.Refusal(
        f"{best.build.name}{counts}: {best.reason}", msgspec.to_builtins(manifest.plan)
    )
