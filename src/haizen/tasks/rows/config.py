"""The settings of a model of rows."""

from msgspec import Struct

from haizen.core.columns import Answer
from haizen.tasks.common.classes.config import Classes
from haizen.tasks.config import TaskConfig


class Coverage(Struct, frozen=True):
    """The kinds of unusual row on which a graph was seen to answer as its original model does."""

    missing: bool
    unseen: bool  # This covers unseen categories.
    largest: float  # The largest magnitude of any number that is covered.
    tolerance: float


class RowsConfig(TaskConfig, frozen=True, tag="rows"):
    answer: Answer
    classes: Classes
    format: str  # The original model's format, as `runtime.rows.formats` names it.
    original: str  # The original model's file, if the bundle has it.
    extra: str  # The haizen extra that is needed to open that file.
    coverage: Coverage | None  # None if there is no graph.
    float32_columns: tuple[int, ...] = ()  # The columns that the original model is given as float32.
    # The objective of a bare XGBoost booster, whose own `predict` depends on it. It is None in older bundles,
    # which did not record it.
    objective: str | None = None
