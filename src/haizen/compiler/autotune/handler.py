"""Wraps users' code, and finds the PyTorch modules that it holds. This never imports PyTorch itself."""

import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.model_spec import Autotune
from haizen.core.predictor import Call, Predictor
from haizen.host.child import explain

if TYPE_CHECKING:
    from haizen.compiler.autotune.modules.finder import Finder

_running: "AutotunedHandler | None" = None


def finder_of_this_worker() -> "Finder | None":
    return _running.finder if _running else None


class AutotunedHandler:
    def __init__(self, predictor: Predictor, settings: Autotune, status: AutotuneStatus) -> None:
        global _running
        self._predictor, self._settings, self._status = predictor, settings, status
        self.description = predictor.description
        self.finder: Finder | None = None
        self._looking, self._is_broken = threading.Lock(), False
        self._look(is_loading=True)
        _running = self

    def predict(self, calls: Sequence[Call], alone: bool) -> list[list[Any] | Exception]:
        if (finder := self.finder) and finder.wants_to_see_the_use():
            with finder.seeing_the_use():
                results = self._predictor.predict(calls, alone)
        else:
            results = self._predictor.predict(calls, alone)
        if finder.is_due() if finder else "torch.nn" in sys.modules:
            self._look()
        return results

    def _look(self, is_loading: bool = False) -> None:
        """Searches for new modules.

        This also runs after requests, since some handlers load their model lazily.
        """
        if self._is_broken or "torch.nn" not in sys.modules or not self._looking.acquire(blocking=False):
            return
        try:
            from haizen.compiler.autotune.modules.finder import Finder

            self.finder = self.finder or Finder(self._settings, self._status, self.description.lanes)
            self.finder.look(is_loading)
        except Exception as error:  # One cause is a handler whose PyTorch is much older than the server's.
            self._is_broken = True
            self._status.announce("PyTorch", f"modules are left alone: {explain(error)}")
        finally:
            self._looking.release()
