"""A model step's parameters: which of its inputs set them, and whether their constants are valid."""

from collections.abc import Mapping
from typing import Any

from haizen.core.errors import SetupError
from haizen.core.predictor import Signature
from haizen.core.strict import hint
from haizen.core.task_schema import Schema
from haizen.tasks.common import parameters

# An input of one of these names always means the parameter, so a model that lacks it refuses the step.
_USUAL = ("top_k", "threshold")


def schemas_of(signature: Signature) -> dict[str, Schema]:
    return {each.name: each.schema for each in signature.schema.parameters}


def settings_among(inputs: Mapping[str, Any], signature: Signature) -> list[str]:
    """Returns the inputs that set a parameter. A step's only input may have any other name."""
    known = schemas_of(signature) if len(inputs) > 1 else {}
    found = [name for name in inputs if name in _USUAL or name in known]
    check_parameters(dict.fromkeys(found), signature)
    return found


def check_parameters(given: Mapping[str, Any], signature: Signature) -> None:
    """Checks a step's parameters at start-up.

    At request time, a model would ignore an unknown parameter and blame the client for a bad value.
    """
    known = schemas_of(signature)
    for name, value in given.items():
        if name not in known:
            raise SetupError(f"it has no parameter {name!r}; {hint(name, known, 'parameters')}")
        if value is not None:
            _check_value(name, value, known[name])


def _check_value(name: str, value: Any, schema: Schema) -> None:
    choices = [str(each) for each in schema.get("enum", ())]
    if name == "threshold":
        parameters.threshold({name: value}, 0)
    elif schema.get("type") == "integer":
        parameters.whole_number({name: value}, name, schema.get("minimum", int(name == "top_k")))
    elif schema.get("type") == "boolean":
        parameters.is_on({name: value}, name)
    elif choices and str(value).lower() not in map(str.lower, choices):
        raise SetupError(f"{name} must be one of {', '.join(choices)}; got {value!r:.60}")
