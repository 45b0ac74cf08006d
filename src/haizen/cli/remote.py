"""What the commands that manage a running server share: its address, and how answers are printed."""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from haizen.core.settings import MB

if TYPE_CHECKING:
    from haizen.client.client import Client

Json = dict[str, Any]


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server", metavar="URL", help="(default: HAIZEN_SERVER, or the one that you run on this machine)"
    )
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")


def client_for(arguments: argparse.Namespace) -> "Client":
    from haizen.client.client import Client

    return Client(arguments.server)


def show(arguments: argparse.Namespace, value: Any, as_text: Callable[[], str]) -> int:
    print(json.dumps(value, indent=2) if arguments.json else as_text())
    return 0


def printable(text: object) -> str:
    """Escapes control characters, so that a name or a log line cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in str(text))


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(titles), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def moment(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else "-"


def endpoints_table(endpoints: Sequence[Json], with_stopped: bool = False) -> str:
    if not endpoints:
        return "There is no endpoint; `haizen deploy` adds one."
    rows: list[Sequence[object]] = []
    for endpoint in endpoints:
        versions = [each for each in endpoint["versions"] if with_stopped or each["state"] != "stopped"]
        rows += [_row(endpoint, each) for each in versions] or [_row_without_a_version(endpoint)]
    titles = "ENDPOINT", "VERSION", "TRAFFIC", "STATE", "BUILD", "REQUESTS", "ERRORS", "SOURCE"
    notes = [printable(f"{each['name']}: {note}") for each in endpoints for note in _notes(each)]
    return "\n".join([table(titles, rows), *[""] * bool(notes), *notes])


def _row_without_a_version(endpoint: Json) -> Sequence[object]:
    early = endpoint.get("early")
    facts = (early["build"] or "-", early["requests"], early["errors"]) if early else "---"
    return endpoint["name"], "-", "-", endpoint["state"], *facts, "-"


def _row(endpoint: Json, version: Json) -> Sequence[object]:
    name = f"{version['version']} ({version['alias']})" if version["alias"] else version["version"]
    is_shadow = (endpoint["shadow"] or {}).get("version") == version["version"]
    share = "shadow" if is_shadow and not version["weight"] else f"{version['weight']:.4g}%"
    rest = (
        version[key] if version[key] != "" else "-"
        for key in ("state", "build", "requests", "errors", "source")
    )
    return endpoint["name"], name, share, *rest


def _deploy_note(deploy: Json) -> str:
    if deploy["error"]:
        return f"the deploy of {deploy['source']} failed: {deploy['error']}"
    done, total = deploy["done"] / MB, (deploy["total"] or 0) / MB
    amount = (
        f", {done:,.0f}{f' of {total:,.0f}' if total else ''} MB" if deploy["step"] == "downloading" else ""
    )
    return f"deploying {deploy['source']}: {deploy['step']} {deploy['subject']}".rstrip() + amount


def _notes(endpoint: Json) -> list[str]:
    # A server of an earlier release sends no "deploys".
    notes = list(map(_deploy_note, endpoint.get("deploys", ())))
    notes += ["it answers in float32 meanwhile"] * bool(endpoint.get("early"))
    notes += [
        f"version {each['version']} failed: {each['error']}"
        for each in endpoint["versions"]
        if "error" in each
    ]
    notes += [f"each value of {endpoint['sticky']} stays with one version"] * bool(endpoint["sticky"])
    if shadow := endpoint["shadow"]:
        notes.append(f"version {shadow['version']} gets a copy of {shadow['percent']:g}% of the requests")
        if shadow.get("compared"):
            notes.append(
                f"it agrees on {shadow['agreed']:,} of {shadow['compared']:,} ({shadow['agreement']:.1%}), "
                f"fails {shadow['failed']:,}, and skipped {shadow['skipped']:,} more"
            )
        if shadow.get("median_ms") is not None:
            notes.append(
                f"its median is {shadow['median_ms']:g} ms, against {shadow['live_median_ms']:g} ms live"
            )
        notes += [f"last difference: {shadow['last_difference']}"] if shadow.get("last_difference") else []
    if canary := endpoint["canary"]:
        limits = (f"{canary[key]:g}% {key}" for key in ("errors", "disagreement") if canary[key] is not None)
        notes.append(f"version {canary['version']} rolls itself back above {' or '.join(limits)}")
    return notes + [endpoint["note"]] * bool(endpoint["note"])
