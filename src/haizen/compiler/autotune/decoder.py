"""Whether a built-in image handler may use the fast decoder.

By default the fast decoder must give Pillow's pixels, to within rounding. Under --optimize it may also decode
a large JPEG at a reduced scale, which changes the pixels more, so it is judged by the top class.
"""

import hashlib
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haizen.compiler.autotune import build_cache
from haizen.compiler.autotune.agreement_monitor import AgreementMonitor
from haizen.compiler.autotune.handler import finder_of_this_worker
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.compiler.checking.samples import needed_to_judge
from haizen.core.model_spec import Autotune
from haizen.core.settings import DEFAULT_MIN_AGREEMENT

if TYPE_CHECKING:
    from haizen.compiler.autotune.modules.site import Site

_SUBJECT = "the fast decoder"
# Comparing every photo until the verdict would halve the rate for some seconds, to gain a few percent sooner.
_SHARE_OF_TIME, _SHARE_UNTIL_THE_VERDICT = 0.005, 0.2

_checks: "dict[Site, DecoderCheck]" = {}  # A worker's lanes share the check of their module.


def decoder_check_for(module: Any) -> "DecoderCheck | None":
    """Returns the decoder check for a module, or None if this worker is not compiling that module."""
    if (finder := finder_of_this_worker()) and (site := finder.site_of(module)):
        return _checks.setdefault(site, DecoderCheck(site, finder.status, finder.settings))
    return None


class DecoderCheck:
    """Compares the fast decoder with the exact one on live photos, and decides whether to use it.

    The reference is the exact decoder with float32, so that under --optimize the whole path is judged.
    """

    def __init__(self, site: "Site", status: AutotuneStatus, settings: Autotune) -> None:
        self._site, self._status, self.may_reduce = site, status, bool(settings.optimize)
        share = settings.min_agreement or DEFAULT_MIN_AGREEMENT
        self._min_agreement, self._needed = share if self.may_reduce else 1, needed_to_judge(share)
        self._kept = "kept the top class" if self.may_reduce else "gave Pillow's pixels, to within rounding,"
        self._watch = AgreementMonitor(self._min_agreement, _SHARE_OF_TIME)
        self._seen: set[bytes] = set()
        self._verdicts: list[bool] = []
        self._lock, self._not_before = threading.Lock(), 0.0
        self.is_fast = self._is_over = False

    def is_due(self, photos: Sequence[bytes]) -> bool:
        """Whether these photos should be decoded both ways.

        Call this before reading `is_fast`, which it may set.
        """
        if self.is_fast:
            return self._watch.is_due()
        if self._is_over or not self._site.is_settled:  # Comparing is cheaper once the model is compiled.
            return False
        if not self._seen and (proof := self._proof()) and proof.exists():
            self._begin()
            return False
        if time.monotonic() < self._not_before:
            return False
        digests = {hashlib.sha1(photo, usedforsecurity=False).digest() for photo in photos} - self._seen
        self._seen |= digests
        return len(digests) == len(photos)

    def record(self, verdicts: Sequence[bool], seconds: float) -> None:
        with self._lock:
            if not self._is_over:
                self._record(verdicts, seconds)

    def _record(self, verdicts: Sequence[bool], seconds: float) -> None:
        if self.is_fast:
            self._status.count(_SUBJECT, compared=len(verdicts), disagreed=verdicts.count(False))
            if evidence := self._watch.record(verdicts, seconds):
                self._status.count(_SUBJECT, fallbacks=1)
                self._end(evidence)
            return
        self._verdicts += verdicts
        self._not_before = time.monotonic() + seconds * (1 / _SHARE_UNTIL_THE_VERDICT - 1)
        agreed, judged = sum(self._verdicts), len(self._verdicts)
        if judged < self._needed:
            self._status.post(_SUBJECT, state=f"has been compared on {judged} of {self._needed} photos")
        elif agreed >= self._min_agreement * judged - 1e-9:
            self._begin()
        else:
            self._end(f"it {self._kept} on {agreed} of {judged} photos")

    def _proof(self) -> Path | None:
        graph = self._site.graph
        name = f"decoder-{self._min_agreement}" if self.may_reduce else "decoder-pixels"
        return build_cache.beside(graph.folder, name) if graph else None

    def _begin(self) -> None:
        self.is_fast = True
        self._status.announce(_SUBJECT, f"is in use, since it {self._kept} on live photos")
        if proof := self._proof():
            build_cache.mark(proof, True)

    def _end(self, evidence: str) -> None:
        self.is_fast, self._is_over = False, True
        self._status.announce(_SUBJECT, f"is not in use: {evidence}")
        if proof := self._proof():
            build_cache.mark(proof, False)
