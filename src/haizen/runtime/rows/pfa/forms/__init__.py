"""Compile any expression: a literal, a symbol, a special form or a call."""

from typing import Any

from haizen.core.errors import SetupError
from haizen.runtime.rows.pfa.forms import branches, calls, data, loops, paths
from haizen.runtime.rows.pfa.scope import Expression, Scope
from haizen.serialization.text import preview

_FORMS = [
    ({key for key in keys.split() if key[-1] != "?"}, set(keys.replace("?", "").split()), compile_form)
    for forms in (branches.FORMS, calls.FORMS, data.FORMS, loops.FORMS, paths.FORMS)
    for keys, compile_form in forms.items()
]
_UNSUPPORTED = {
    "cell to": "cell-to, which changes a cell",
    "pool to": "pool-to, which changes a pool",
    "pool del": "pool-del, which changes a pool",
    "try filter": "try with a filter",
    "unpack": "unpack",
    "pack": "pack",
}


def compile_expression(node: Any, scope: Scope) -> Expression:
    if isinstance(node, str):
        return paths.dotted(node, scope)
    if not isinstance(node, dict):
        return data.bare_literal(node)
    for required, allowed, compile_form in _FORMS:
        if required <= node.keys() <= allowed:
            return compile_form(node, scope)
    for keys, name in _UNSUPPORTED.items():
        if set(keys.split()) <= node.keys():
            raise SetupError(f"haizen does not support PFA's special form {name}")
    if len(node) != 1:
        raise SetupError(f"{preview(node)} is neither a call nor one of PFA's special forms")
    ((name, arguments),) = node.items()
    return calls.call(name, arguments if isinstance(arguments, list) else [arguments], scope)
