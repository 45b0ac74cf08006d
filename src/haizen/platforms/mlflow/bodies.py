"""Tell MLflow's bodies from SageMaker's, since the clients of both post to /invocations."""

import csv
import re
from collections.abc import Sequence

from haizen.core.messages import Request, header
from haizen.core.predictor import Signature

# MLflow answers the calls that have this signature. It is listed only for a model that has no other.
SCORING = Signature("mlflow", "request", "reply", reads_instances=True)
# Under this key, the description of a compiled MLflow model has the names of its signature's inputs.
COLUMNS_KEY = "mlflow_columns"
UNDECLARED = (b"", b"application/x-www-form-urlencoded")

_ENVELOPE = re.compile(rb'"(dataframe_split|dataframe_records|inputs|instances)"\s*:')
_NUMBER = re.compile(r"\s*([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)?\s*")
_HEAD_BYTES = 100_000


def is_mlflows(request: Request, columns: Sequence[str]) -> bool:
    """Whether MLflow's scoring server would read the request as its sender means it."""
    kind, _, parameters = header(request.headers, b"content-type").lower().partition(b";")
    accepted = header(request.headers, b"accept").lower()
    if b"csv" in accepted or b"jsonl" in accepted or b"header" in parameters:
        return False
    if (kind := kind.strip()) == b"text/csv":
        return _has_a_header(request.body[:_HEAD_BYTES].decode("utf-8-sig", "replace"), columns)
    if kind in (b"application/json", *UNDECLARED):
        return bool(_ENVELOPE.search(request.body))
    return kind == b"application/vnd.apache.parquet"


def _has_a_header(text: str, columns: Sequence[str]) -> bool:
    """MLflow's CSV always has a header, and SageMaker's has none, so MLflow would drop its first row."""
    try:
        first, second = csv.reader(text.splitlines()[:2])
    except (csv.Error, ValueError):
        return False
    words = [cell for cell in first if not _NUMBER.fullmatch(cell)]
    if set(words) & set(columns) or (words == first and all(map(_NUMBER.fullmatch, second))):
        return True
    # pandas numbers the columns of a table that has no names.
    return len(first) > 1 and first == (list(columns) or [str(place) for place in range(len(first))])
