"""Find the outermost modules in this process, wherever users' code keeps them."""

import gc
import os
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from haizen.compiler.autotune.modules import ranking
from haizen.compiler.autotune.modules.site import Site
from haizen.compiler.autotune.modules.state import children_of
from haizen.compiler.autotune.status import AutotuneStatus
from haizen.core.model_spec import Autotune
from haizen.core.settings import MAX_CONCURRENCY

_MAX_SITES = 32
# After these numbers of batches, the children of a module that has not been called get their own sites. The
# handler may be calling them indirectly, as through `model.encode_image(...)`.
_DESCEND_AFTER = (4, 8, 16)


class Finder:
    def __init__(self, settings: Autotune, status: AutotuneStatus, lanes: int | None) -> None:
        self.settings, self.status, self._lanes = settings, status, lanes or MAX_CONCURRENCY
        self._sites: weakref.WeakSet[Site] = weakref.WeakSet()  # Each is kept alive by its module.
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._names: Counter[str] = Counter()
        self._opened: weakref.WeakSet[Site] = weakref.WeakSet()
        self._batches = self._quiet_batches = 0
        self._calls_seen = Site.calls_of_all
        os.register_at_fork(after_in_child=Site.stand_down)

    def site_of(self, module: Any) -> Site | None:
        return next((site for site in self._sites if site.module is module), None)

    def is_due(self) -> bool:
        """Whether to search for modules again.

        Call this once after each batch. The gap between searches doubles, and starts again from one batch
        when the known modules stop being called.
        """
        self._batches += 1
        self._quiet_batches = 0 if Site.calls_of_all != self._calls_seen else self._quiet_batches + 1
        self._calls_seen = Site.calls_of_all
        return 1 in (self._batches.bit_count(), self._quiet_batches.bit_count())

    def look(self, is_loading: bool) -> None:
        if is_loading:
            gc.collect()
        if new := self._new_outermost():
            if not is_loading and self._sites:
                _collect_the_replaced()
            self._attach(((_name_of(module), module) for module in new), is_loading)
        if self._batches in _DESCEND_AFTER:
            for site in [each for each in self._sites if not each.calls and each not in self._opened]:
                self._opened.add(site)
                parts = site.module._modules.items()
                self._attach(
                    ((f"{site.label}.{name}", part) for name, part in parts if part is not None), False
                )

    def _new_outermost(self) -> list[Any]:
        # isinstance is avoided because it triggers lazy proxies. `gc.get_objects` omits frozen objects, but
        # those were seen while the handler loaded.
        found = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        found = [each for each in found if id(each) not in self._known and hasattr(each, "_modules")]
        inner = {id(child) for module in found for child in children_of(module)}
        inner |= {id(each) for site in self._sites for each in site.module.modules()}
        self._known.update({id(each): each for each in found})
        return [part for each in found if id(each) not in inner for part in _without_wrappers(each)]

    def _attach(self, modules: Iterable[tuple[str, Any]], is_loading: bool) -> None:
        for name, module in modules:
            has_weights = isinstance(module, torch.jit.ScriptModule) or any(True for _ in module.parameters())
            if has_weights and len(self._sites) < _MAX_SITES and not self.site_of(module):
                self._names[name] += 1
                label = name if self._names[name] == 1 else f"{name} {self._names[name]}"
                self._sites.add(site := Site(module, label, self.settings, self.status, self._lanes))
                if is_loading:
                    site.load_what_is_cached()

    def wants_to_see_the_use(self) -> bool:
        return bool(self.settings.optimize) and ranking.is_wanted()

    @contextmanager
    def seeing_the_use(self) -> Iterator[None]:
        with ranking.UseTracker():
            yield


def _without_wrappers(module: Any) -> list[Any]:
    """Descends through sentence-transformers' wrappers, which mutate a dict and so cannot be compiled."""
    if not type(module).__module__.startswith("sentence_transformers."):
        return [module]
    return [part for child in module.children() for part in _without_wrappers(child)]


def _collect_the_replaced() -> None:
    """Frees modules that the handler has replaced.

    A module and its site form a reference cycle, and objects from start-up are frozen, so they must be
    unfrozen to be collected.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _name_of(module: Any) -> str:
    return str(getattr(module, "original_name", None) or type(module).__name__)
