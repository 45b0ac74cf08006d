"""Small tables, and the models that the tests fit on them."""

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

_COUNT = 400
_random = np.random.default_rng(0)

NUMBERS = pd.DataFrame(
    {
        "length": _random.normal(size=_COUNT).round(1),
        "net price": _random.normal(1e5, 1e4, _COUNT).round(2),
        "count": _random.integers(0, 9, _COUNT).astype(float),
        "share": _random.random(_COUNT) * (_random.random(_COUNT) > 0.5),
    }
)
WITH_GAPS = NUMBERS.mask(_random.random(NUMBERS.shape) < 0.1)
MIXED = WITH_GAPS.assign(
    city=pd.Series(_random.choice(["Oslo", "Lima, Peru", "007", "Rome"], _COUNT)).mask(
        lambda s: s.index % 17 == 0
    ),
    size=_random.choice([5, 10, 20], _COUNT),
    is_new=_random.random(_COUNT) > 0.5,
)
CATEGORIES = MIXED.astype({"city": "category", "size": "category"})

GRADES = np.where(NUMBERS["length"] > 0.3, "high", np.where(NUMBERS["count"] > 4, "middle", "low"))
GRADE_CODES = pd.factorize(GRADES)[0]
SOLD = ((NUMBERS["length"] > 0) ^ (MIXED["city"] == "Oslo") ^ (MIXED["size"] == 10)).to_numpy(int)
AMOUNTS = (NUMBERS["length"].abs() * 3 + NUMBERS["net price"] / 1e4 + NUMBERS["count"]).to_numpy()


def prepared(last, encoder=None, **options):
    """The usual pipeline for MIXED."""
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    parts = [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), list(NUMBERS)),
        ("text", make_pipeline(SimpleImputer(strategy="most_frequent"), encoder), ["city"]),
        ("closed", OneHotEncoder(), ["size", "is_new"]),
    ]
    return make_pipeline(ColumnTransformer(parts, **options), last)


def records(table):
    return table.astype(object).where(table.notna(), None).to_dict("records")


def scores(answers):
    """Ranked classes, as predict_proba has them."""
    return np.array([[each["score"] for each in sorted(a, key=lambda each: each["index"])] for a in answers])


def best(answers):
    return [answer[0]["label"] for answer in answers]
