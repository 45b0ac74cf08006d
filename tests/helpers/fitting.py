"""Run the compiler only as far as a model's task, which spares a test the timing of builds."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest

from haizen.compiler import compilation, prepare
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec


class _Fitted(Exception):
    pass


def fitted(source, **settings):
    """Returns the strategy, with its `model` and `notes`, once the reference has answered."""

    def stop(strategy):
        strategy.ask_the_reference()
        raise _Fitted(strategy)

    def never_cached(kind, key, make):
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder))

    with (
        mock.patch.object(compilation, "compile_with", stop),
        mock.patch.object(compilation, "cached_bundle", never_cached),
        pytest.raises(_Fitted) as raised,
    ):
        prepare.prepare(CompileOrder("m", ModelSpec(source=str(source), **settings)))
    return raised.value.args[0]


def refusal(source, **settings):
    with pytest.raises(SetupError) as raised:
        fitted(source, **settings)
    return str(raised.value)
