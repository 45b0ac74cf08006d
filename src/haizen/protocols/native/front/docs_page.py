"""The OpenAPI document as a page that has no script and loads nothing."""

import json
from html import escape
from typing import Any

from haizen.core.messages import Result

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
section { border-top: 1px solid #8885; padding: .25rem 0 .75rem }
h2 { font: 600 1.05rem ui-monospace, monospace; overflow-wrap: anywhere }
pre { background: #8882; padding: .75rem; overflow-x: auto; font-size: .85rem }
summary { cursor: pointer }
"""
_HEADERS = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"content-security-policy", b"default-src 'none'; style-src 'unsafe-inline'"),
]


def docs_page(document: dict[str, Any]) -> Result:
    sections = "".join(
        _section(method, path, operation)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    )
    named = [_details(name, schema) for name, schema in document["components"]["schemas"].items()]
    page = (
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
        f"<title>haizen</title><style>{_STYLE}</style><h1>haizen {escape(document['info']['version'])}</h1>"
        '<p>This page is made from the <a href="openapi.json">OpenAPI document</a>. '
        f'The <a href="./">console</a> can try each model.</p>{sections}'
        f"<section><h2>Schemas</h2>{''.join(named)}</section></html>"
    )
    return Result(200, list(_HEADERS), page.encode())


def _section(method: str, path: str, operation: dict[str, Any]) -> str:
    parts = [f"<h2>{method.upper()} {escape(path)}</h2>"]
    parts += [f"<p>{escape(operation[key])}</p>" for key in ("summary", "description") if key in operation]
    parts += [
        f"<div><code>{escape(each['name'])}</code> ({each['in']}): {escape(each['description'])}</div>"
        for each in operation.get("parameters", ())
    ]
    bodies = operation.get("requestBody", {}).get("content", {})
    answers = operation["responses"].get("200", {}).get("content", {})
    for title, contents in (("Body", bodies), ("Reply", answers)):
        parts += [_details(f"{title}: {kind}", content["schema"]) for kind, content in contents.items()]
    return f"<section>{''.join(parts)}</section>"


def _details(title: str, schema: dict[str, Any]) -> str:
    shown = escape(json.dumps(schema, indent=2))
    return f"<details><summary>{escape(title)}</summary><pre>{shown}</pre></details>"
