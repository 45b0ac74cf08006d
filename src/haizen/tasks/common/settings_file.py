"""Read the settings that a flag such as --detection gives: a YAML or JSON file, or its own value."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haizen.core.errors import BadInput, SetupError, one_line
from haizen.serialization.text import parse_json
from haizen.serialization.yaml_text import naming_lines, parse_yaml

_LEAST_RISE = 5  # This is in levels of 255. Caffe's BGR mean of ImageNet rises by about 20.


@contextmanager
def settings_of(flag: str, given: str, example: str) -> Iterator[dict[str, Any]]:
    """Yields the settings in `given`, which is a file's path or the settings in braces.

    A BadInput in the block becomes a SetupError that names the flag, the file and the line.
    """
    is_inline = given.lstrip().startswith(("{", "["))
    where, path = flag if is_inline else f"{flag} {given}", Path(given).expanduser()
    try:
        value = _parse(data := given.encode(errors="replace") if is_inline else path.read_bytes(), where)
        if not isinstance(value, dict):
            raise BadInput(f"expected settings such as `{example}`, one on each line")
        with naming_lines(b"" if is_inline else data.replace(b"\t", b" ")):
            yield value
    except OSError as error:
        raise SetupError(f"{where}: {error.strerror}") from None
    except BadInput as error:
        raise SetupError(f"{where}: {one_line(error)}") from None


def check_the_channels(settings: dict[str, Any]) -> None:
    """Refuses a mean that rises across the channels, unless `channels` is given.

    Photos hold more red than blue on average, so such a mean is most likely in BGR order.
    """
    match settings.get("mean"):
        case [first, _, last] if last - first > _LEAST_RISE and "channels" not in settings:
            raise BadInput(
                "`mean` rises as a BGR model's does, so say which it is: `channels: bgr` or `channels: rgb`"
            ).at_key("mean")


def _parse(data: bytes, where: str) -> Any:
    """Parses JSON, or else YAML. JSON goes first, since YAML refuses its tabs and misreads 1e-3."""
    try:
        value = parse_json(data)
    except BadInput:
        return parse_yaml(data, where)
    # It is parsed as YAML too, because that refuses a key that is given twice.
    parse_yaml(data.replace(b"\t", b" "), where)
    return value
