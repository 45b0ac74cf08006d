"""Schemathesis against a server of our own: its OpenAPI document, and then /api/v1.

run.py starts this where only loopback exists. The server's document leaves out /api/v1, so those routes are
described here, from the types that they read.
"""

import itertools
import json
import re
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from models import doubler, tiny_resnet, tiny_text_classifier
from schemathesis import GenerationMode
from schemathesis.checks import CHECKS, load_all_checks
from schemathesis.core.control import SkipTest
from support import serve
from test_pfa import ROW, document

from haizen.core import specs

KEY = "fuzzing"
_EXAMPLES_IN_A_ROUND = 25
_CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]
_FUNCTION = """\
import dataclasses, numpy

@dataclasses.dataclass
class Point:
    x: float
    tags: list[str] | None = None

def predict(text: str, count: int = 1, point: Point | None = None, grid: numpy.ndarray | None = None) -> str:
    return text
"""
_MANAGEMENT = {
    "GET schema": None, "GET endpoints": None, "GET endpoints/{name}": None,
    "GET endpoints/{name}/logs": None, "POST endpoints/{name}/rollback": dict[str, str | int],
    "PUT endpoints/{name}": specs.Declaration, "POST endpoints/{name}/versions": specs.NewVersion,
    "POST endpoints/{name}/traffic": specs.TrafficChange,
    "DELETE endpoints/{name}/versions/{id}": None, "DELETE endpoints/{name}": None, "GET keys": None,
    "POST keys": specs.NewKey, "DELETE keys/{name}": None, "POST jobs": specs.NewJob, "GET jobs": None,
    "GET jobs/{id}": None, "POST jobs/{id}/cancel": None, "POST jobs/{id}/resume": None,
    "DELETE jobs/{id}": None, "GET devices": None,
}  # fmt: skip
# No generated value may run a command, name a file, or start many workers.
_SMALL = Path("small/model.py").absolute()
_FIXED = {
    "source": str(_SMALL),
    "input": str(_SMALL.with_name("in.jsonl")),
    "output": str(Path("out").absolute()),
}
_DROPPED = {
    "command",
    "env",
    "keep_live_samples",
    "min_workers",
    "max_workers",
    *specs.PATH_KEYS,
} - _FIXED.keys()

_, seconds, output = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
statuses = Counter[int]()


def harmless(value: Any) -> Any:
    if isinstance(value, bytes):
        return b"{"
    if isinstance(value, list):
        return list(map(harmless, value))
    if not isinstance(value, dict):
        return value
    return {key: _FIXED.get(key) or harmless(item) for key, item in value.items() if key not in _DROPPED}


def management_document() -> dict[str, Any]:
    kinds = [kind for kind in _MANAGEMENT.values() if kind]
    bodies, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: dict[str, Any] = {}
    for route, kind in _MANAGEMENT.items():
        method, path = route.split()
        likely = {"anyOf": [{"enum": ["small", "1", "2"]}, {"type": "string"}]}
        operation = {
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": likely}
                for name in re.findall(r"\{(\w+)\}", path)
            ],
            "responses": {status: {"description": "JSON"} for status in ("200", "400", "404", "405", "409")},
        }
        if kind:
            content = {"application/json": {"schema": bodies[kinds.index(kind)]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(f"/api/v1/{path}", {})[method.lower()] = operation
    info = {"title": "management", "version": "1"}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": components}}


def sources() -> list[object]:
    _SMALL.parent.mkdir()
    _SMALL.write_text("def predict(x: float):\n    return x\n")
    _SMALL.with_name("in.jsonl").write_text("1\n")
    Path("function.py").write_text(_FUNCTION)
    Path("rows.pfa").write_text(json.dumps(document("int", "input.age", input=ROW)))
    made = doubler(Path("graph.onnx")), tiny_resnet(Path("photo")), tiny_text_classifier(Path("text"))
    return [*made, "function.py", "rows.pfa"]


def one_round(operation: Any, mode: GenerationMode, url: str) -> bool:
    """Whether it could make such requests: one with no parameter cannot be wrong."""

    @settings(
        max_examples=_EXAMPLES_IN_A_ROUND,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send(case: Any) -> None:
        if case.path.startswith("/api/"):
            case.body = harmless(case.body)
        response = case.call(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
        statuses[response.status_code] += 1
        try:
            if response.status_code != 504 or "X-Request-Timeout" not in case.headers:
                case.validate_response(response, checks=CHECKS.get_by_names(_CHECKS))
        except BaseException as failure:
            name = re.sub(r"\W+", "-", f"{operation.label} {response.status_code}")
            report = f"{''.join(traceback.format_exception(failure))}\n{case.media_type} {case.body!r}"
            (output / "findings" / f"{name}.txt").write_text(report, errors="replace")

    try:
        send()
    except (Unsatisfiable, SkipTest):
        return False
    return True


def fuzz(described: dict[str, Any], url: str, seconds: float) -> None:
    """Whole rounds over its operations, until the time is up."""
    operations = [each.ok() for each in schemathesis.openapi.from_dict(described).get_all_operations()]
    pairs, end = list(itertools.product(operations, GenerationMode)), time.monotonic() + seconds
    while time.monotonic() < end:
        pairs = [pair for pair in pairs if one_round(*pair, url)]


load_all_checks()
with serve(*sources(), env={"HAIZEN_API_KEY": KEY, "HAIZEN_QUICK_TIMING": "1"}) as server:
    started = time.monotonic()
    fuzz(server.get("/openapi.json").json(), server.url, seconds / 2)
    server.answer(
        json={"source": str(_SMALL)},
        path="/api/v1/endpoints/small/versions",
        headers={"Authorization": f"Bearer {KEY}"},
    )
    fuzz(management_document(), server.url, seconds / 2)
    taken = time.monotonic() - started
    print(f"Done {statuses.total()} requests in {taken:.0f} second(s): {dict(sorted(statuses.items()))}")
