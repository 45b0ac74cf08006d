"""Spare a library the imports and the busy waiting that haizen has no use for."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

# The plain functions that transformers and sentence-transformers import for their losses and evaluators.
_STATISTICS = {
    "scipy.optimize": "linear_sum_assignment",
    "scipy.stats": "pearsonr spearmanr",
    "sklearn.metrics": """
        average_precision_score dcg_score f1_score matthews_corrcoef ndcg_score pairwise_distances
    """,
}
_WAIT_POLICY = "OMP_WAIT_POLICY"


@contextmanager
def as_if_missing(module: str) -> Iterator[None]:
    """Makes an import of `module` fail inside the block, unless it is imported already."""
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        sys.modules.pop(module, None)


def import_lightly(module: str) -> None:
    """Imports a library without the statistics that it takes from SciPy and scikit-learn.

    Only training calls those functions, and importing them takes over a second. Each is imported when it is
    first called. If the library cannot be imported like this, the caller's own import loads it as usual.
    """
    for name in _STATISTICS:
        sys.modules.setdefault(name, _DeferredModule(name))
    try:
        with suppress(Exception):
            importlib.import_module(module)
    finally:
        _stop_deferring()


def _stop_deferring() -> None:
    for name in _STATISTICS:
        if isinstance(sys.modules.get(name), _DeferredModule):
            del sys.modules[name]


class _DeferredModule(ModuleType):
    """Stands in for a module in `from module import function`. Any other use imports the real one."""

    def _real(self, name: str) -> Any:
        _stop_deferring()
        return getattr(importlib.import_module(self.__name__), name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in _STATISTICS[self.__name__].split():
            return self._real(name)
        return lambda *arguments, **keywords: self._real(name)(*arguments, **keywords)


@contextmanager
def without_spinning() -> Iterator[None]:
    """Makes the OpenMP threads of a library that loads inside the block sleep while they wait.

    PyTorch's otherwise spin, and a small model then runs ten times slower if one core has other work.
    """
    is_set = _WAIT_POLICY in os.environ
    os.environ.setdefault(_WAIT_POLICY, "PASSIVE")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_WAIT_POLICY]
