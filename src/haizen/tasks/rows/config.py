"""The settings of a model of rows."""

from msgspec import Struct

from haizen.core.columns import Answer
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.config import TaskConfig


class Coverage(Struct, frozen=True):
    """The odd rows for which a graph was seen to answer as its original does."""

    missing: bool
    unseen: bool  # Categories.
    largest: float  # In size, of any number.
    tolerance: float


class RowsConfig(TaskConfig, frozen=True, tag="rows"):
    answer: Answer
    classes: Classes
    format: str  # Of the original, as `runtime.rows.formats` names it.
    original: str  # Its file, if the bundle has it.
    extra: str  # Of haizen's, which that file needs.
    coverage: Coverage | None  # None if there is no graph.
    float32_columns: tuple[int, ...] = ()  # Those that the original is given as float32.
    # Of a bare XGBoost booster, whose own `predict` depends on it. Older bundles do not say, and have None.
    objective: str | None = None
