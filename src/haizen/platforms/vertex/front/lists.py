"""A list's filter, order and pages. What is unclear is refused, since scripts delete what they list."""

import base64
import datetime
import re
from collections.abc import Mapping

import msgspec

from haizen.core.errors import BadInput
from haizen.platforms.vertex.front.resources import Json

_TERM = re.compile(
    r"""\s*(?:display_name|displayName|labels\.(?P<label>[\w-]+))\s*(?P<operator>!?=)\s*"""
    r"""(?:"(?P<quoted>(?:[^"\\]|\\["\\])*)"|(?P<bare>[\w.-]+))(?:\s+AND\s+(?=\S)|\s*\Z)"""
)
_ORDER = re.compile(r"\s*(\w+)(?:\s+(asc|desc))?\s*", re.IGNORECASE)
_FIELDS = {"display_name": "displayName", "create_time": "createTime", "update_time": "updateTime"}
_Place = dict[str, str]  # A resource's values for each field that it can be ordered by.


def listed(parameters: Mapping[str, str], title: str, resources: list[Json]) -> Json:
    def given(name: str, in_snake_case: str) -> str:
        return parameters.get(name) or parameters.get(in_snake_case, "")

    size, token = given("pageSize", "page_size") or "0", given("pageToken", "page_token")
    if not re.fullmatch("[0-9]{1,10}", size):
        raise BadInput(f"pageSize must be a whole number; got {size[:40]!r}")
    rows: list[tuple[_Place, Json | None]] = [
        (_place_of(each), each) for each in _filtered(resources, parameters.get("filter", ""))
    ]
    # A token holds the last shown resource's sort keys, so that deletions between pages skip nothing.
    rows += [(_place_in(token), None)] if token else []
    for field, is_descending in reversed(_order_in(given("orderBy", "order_by"))):
        rows.sort(key=lambda row: row[0][field], reverse=is_descending)
    if token:
        rows = rows[[resource for _, resource in rows].index(None) + 1 :]
    page = rows[: int(size) or len(rows)]
    reply: Json = {title: [resource for _, resource in page]}
    if len(page) < len(rows):
        reply["nextPageToken"] = base64.urlsafe_b64encode(msgspec.json.encode(page[-1][0])).decode()
    return reply


def _filtered(resources: list[Json], text: str) -> list[Json]:
    position = 0
    while text[position:].strip():
        if not (term := _TERM.match(text, position)):
            raise BadInput(
                "a filter can compare only display_name and labels.NAME, by = or !=, joined by AND; "
                f"got {text[position:][:100]!r}"
            )
        position, label = term.end(), term["label"]
        wanted = term["bare"] or re.sub(r"\\(.)", r"\1", term["quoted"])
        values = (
            each.get("labels", {}).get(label) if label else each.get("displayName") for each in resources
        )
        resources = [
            each
            for each, value in zip(resources, values, strict=True)
            if (value == wanted) == (term["operator"] == "=")
        ]
    return resources


def _order_in(text: str) -> list[tuple[str, bool]]:
    """Returns each sort field and whether it descends. The two added at the end break ties."""
    order = []
    for part in text.split(",") if text.strip() else ():
        found = _ORDER.fullmatch(part)
        if not found or (field := _FIELDS.get(found[1], found[1])) not in _FIELDS.values():
            raise BadInput(f"orderBy takes {', '.join(_FIELDS)}, each perhaps with desc; got {part[:100]!r}")
        order.append((field, (found[2] or "").lower() == "desc"))
    return [*order, ("createTime", False), ("name", False)]


def _place_of(resource: Json) -> _Place:
    def sortable(time: str | None) -> str:
        """Pads a time's fraction, since a whole second has none and would sort after later times."""
        return datetime.datetime.fromisoformat(time).isoformat(timespec="microseconds") if time else ""

    times = {field: sortable(resource.get(field)) for field in ("createTime", "updateTime")}
    return {"name": resource["name"], "displayName": str(resource.get("displayName", "")), **times}


def _place_in(token: str) -> _Place:
    try:
        place = msgspec.json.decode(base64.urlsafe_b64decode(token), type=_Place)
        return {field: place[field] for field in ("name", *_FIELDS.values())}
    except (ValueError, KeyError, msgspec.DecodeError):
        raise BadInput("pageToken must be one that a list gave") from None
