"""Open a pickle or a joblib file. That runs its code, so it happens only in a worker or a compiler."""

import sys
import warnings
from pathlib import Path
from typing import Any

import joblib
import sklearn
from sklearn.exceptions import InconsistentVersionWarning

from haizen.core.errors import MissingExtra, SetupError, one_line
from haizen.runtime.rows.estimator import Estimator, steps_of


def open_pickle(path: Path) -> Estimator:
    model, saved_with = _load(path)
    if saved_with:
        # A model from another release may load and still behave differently, and that release is not here to
        # compare with.
        raise SetupError(
            f"it was saved with scikit-learn {saved_with}, and this is {sklearn.__version__}, which may "
            f"answer differently; run pip install scikit-learn=={saved_with}, "
            "or compile it where it was saved"
        )
    steps = steps_of(model)
    library = type(steps[0]).__module__.partition(".")[0] if len(steps) == 1 else ""
    if library == "xgboost":
        from haizen.runtime.rows.xgboost_model import XgboostModel

        return XgboostModel(steps[0])
    if library == "lightgbm":
        from haizen.runtime.rows.lightgbm_model import LightgbmModel

        return LightgbmModel(steps[0])
    estimator = Estimator(model)
    estimator.extra = ",".join(name for name in ("xgboost", "lightgbm") if name in sys.modules) or "sklearn"
    return estimator


def _load(path: Path) -> tuple[Any, str]:
    """Returns the model, and the scikit-learn version that saved it if that is another minor release."""
    failure = None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            model = joblib.load(path)
        except Exception as error:
            failure = error
    others = [each.message for each in warned if isinstance(each.message, InconsistentVersionWarning)]
    saved_with = next(
        (
            each.original_sklearn_version
            for each in others
            if each.original_sklearn_version.split(".")[:2] != each.current_sklearn_version.split(".")[:2]
        ),
        "",
    )
    if failure:
        raise _refusal(failure, saved_with)
    return model, saved_with


def _refusal(error: Exception, saved_with: str) -> SetupError:
    if isinstance(error, ModuleNotFoundError) and error.name in ("xgboost", "lightgbm"):
        return MissingExtra("this pickled model", error.name)
    if saved_with:
        advice = f"it was saved with scikit-learn {saved_with}: run pip install scikit-learn=={saved_with}"
    elif isinstance(error, ImportError | AttributeError):
        advice = "every class and function in it must be in a module that is installed or on PYTHONPATH"
    else:
        advice = "is it whole, and written by pickle or joblib?"
    return SetupError(f"it cannot be unpickled ({type(error).__name__}: {one_line(error, 160)}); {advice}")
