"""A model of rows has a predictor and a compile strategy of its own, so this only names its config."""

from typing import Any, NoReturn

from haizen.core.errors import SetupError
from haizen.tasks.base import Task
from haizen.tasks.compiling import TaskCompiler
from haizen.tasks.rows.config import RowsConfig


class Rows(Task[RowsConfig]):
    config_type = RowsConfig

    @staticmethod
    def compiler() -> TaskCompiler[Any]:
        return TaskCompiler()

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise SetupError(
            "this model takes rows, and has no bare graph to run; use haizen serve or haizen.load"
        )

    __init__ = prepare = read = present = agrees = _refuse
