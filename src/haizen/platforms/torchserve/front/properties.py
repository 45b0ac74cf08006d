"""Java's .properties files."""

import os
import re
from pathlib import Path

import javaproperties

from haizen.core.errors import BadInput, SetupError
from haizen.serialization.bounds import read_settings
from haizen.serialization.text import decode_text

_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")
_VARIABLE = re.compile(r"\$\$([^$]+)\$\$")


def read_properties(path: Path) -> dict[str, str]:
    try:
        data = read_settings(path)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except BadInput as error:
        raise SetupError(f"{path}: {error}") from None
    # Java reads these files as Latin-1 and people save them as UTF-8, so only comments may be either.
    try:
        text = decode_text(data, errors="surrogateescape")
    except BadInput as error:
        raise SetupError(f"{path}: {error}") from None
    try:
        # Spaces after a backslash are invisible, and would end a value that is meant to continue.
        properties = javaproperties.loads(re.sub(r"\\[ \t]+(?=[\r\n])", r"\\", text))
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None
    for key, value in properties.items():
        if _HALF_A_CHARACTER.search(key + value):
            raise SetupError(
                f"{path}: {key[:60]!a} has half of a surrogate pair, or is not UTF-8; save the file as UTF-8"
            )
    return {key: value.strip() for key, value in properties.items()}


def expand(value: str, where: str) -> str:
    def look_up(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise SetupError(f"{where} uses the environment variable {found[1]}, which is not set")
        return os.environ[found[1]]

    return _VARIABLE.sub(look_up, value)


def format_properties(properties: dict[str, str]) -> str:
    return javaproperties.dumps(properties, timestamp=False)
