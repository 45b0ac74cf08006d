"""Chooses how a worker autotunes. Every worker imports this module, so it imports the rest lazily."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.errors import SetupError
from haizen.core.model_spec import Autotune
from haizen.core.predictor import Call, Description, Predictor
from haizen.host.child import explain


def autotuned(predictor: Predictor, settings: Autotune, tell: Callable[[Description], None]) -> Predictor:
    """Wraps a predictor for autotuning, if the settings ask for it.

    `tell` is called with each change to the description, from the first request on.
    """
    bundles = sys.modules.get("haizen.runtime.bundles.predictor")
    is_a_bundle = bundles is not None and isinstance(predictor, bundles.BundlePredictor)
    has_a_report = is_a_bundle or bool(predictor.description.reports)
    compiles = settings.optimize if settings.compile_handler is None else settings.compile_handler
    learns = settings.optimize if has_a_report else compiles
    unused = _unused(settings, bool(learns))
    if not learns and not unused:
        return predictor
    status = AutotuneStatus(predictor.description, tell)
    if unused:
        status.note(unused)
    if not learns:
        return _WithItsStatus(predictor, status)
    if settings.optimize and settings.keep_live_samples:
        _make(Path(settings.keep_live_samples))
    try:
        if is_a_bundle:
            predictor = _for_a_bundle(predictor, settings, status)
        elif has_a_report:
            status.announce("", "is not one for which --optimize can learn int8")
        else:
            from haizen.compiler.autotune.handler import AutotunedHandler

            predictor = AutotunedHandler(predictor, settings, status)
    except Exception as error:  # The model can still be served without autotuning.
        status.announce("", f"is served as it is: {explain(error)}")
    return _WithItsStatus(predictor, status)


def _unused(settings: Autotune, learns: bool) -> str | None:
    """Returns a note on flags that have no effect.

    This is checked here, because only here are a version's flags merged with the server's.
    """
    if settings.optimize:
        return None if learns else "--optimize does nothing for a handler under --no-compile-handler"
    is_set = settings.agree_on or settings.keep_live_samples
    return "--agree-on and --keep-live-samples do nothing without --optimize" if is_set else None


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"--keep-live-samples cannot write to {folder}: {error.strerror}") from None


def _for_a_bundle(predictor: Any, settings: Autotune, status: AutotuneStatus) -> Predictor:
    from haizen.compiler.autotune.bundle import AutotunedBundle, why_not
    from haizen.runtime.bundles.manifest import Plan

    folder, plan = Path(predictor.folder), msgspec.convert(predictor.description.reports[0].plan, Plan)
    if reason := why_not(folder, plan):
        status.announce("", f"{reason}, so --optimize leaves it alone")
        return predictor  # type: ignore[no-any-return]
    return AutotunedBundle(predictor, folder, plan, settings, status)


class _WithItsStatus:
    def __init__(self, predictor: Predictor, status: AutotuneStatus) -> None:
        self._predictor, self._status = predictor, status
        self.description = status.description

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        self._status.open()
        self.predict = self._predictor.predict  # type: ignore[method-assign]
        return self._predictor.predict(calls, alone)
