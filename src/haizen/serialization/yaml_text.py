"""YAML as people write it."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import yaml

from haizen.core.errors import BadInput, HaizenError, KeyPath, one_line
from haizen.serialization.bounds import check_settings
from haizen.serialization.text import decode_text

_MAX_ALIASED_VALUES = 200_000
_CHARACTERS_IN_A_VALUE = 100  # A longer string counts as several values.


class BoundedLoader(yaml.SafeLoader):
    """A safe loader that limits the expansion of aliases, and raises only YAMLError on any input."""

    def get_single_data(self) -> Any:
        try:
            if (root := self.get_single_node()) is None:
                return None
            _check_aliases(root)
            return self.construct_document(root)
        except RecursionError:
            raise yaml.YAMLError("it is nested too deeply") from None
        except (ValueError, OverflowError) as error:  # An escape that names no character.
            raise yaml.YAMLError(f"line {self.line + 1}: {one_line(error)}") from None

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """Joins surrogate pairs. JSON spells an emoji as two escapes, which PyYAML leaves apart."""
        try:
            return str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise yaml.YAMLError(f"line {node.start_mark.line + 1} has half of a surrogate pair") from None

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            line, kind = node.start_mark.line + 1, node.tag.rpartition(":")[2]
            raise yaml.YAMLError(f"line {line}: this is not a valid {kind}; put text in quotes") from None


def _check_aliases(root: yaml.Node) -> None:
    """Limits aliases: thirty lines that each name the previous one twice expand to a billion values."""
    written = 0

    @functools.cache
    def expanded(node: yaml.Node) -> int:
        nonlocal written
        if isinstance(node, yaml.ScalarNode):
            written += (size := 1 + len(node.value) // _CHARACTERS_IN_A_VALUE)
            return size
        written += 1
        inner = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
        sizes: Iterator[int] = map(expanded, inner)
        return 1 + sum(sizes)

    if expanded(root) - written > _MAX_ALIASED_VALUES:
        raise yaml.YAMLError(f"its YAML aliases expand to more than {_MAX_ALIASED_VALUES:,} values")


class _Loader(BoundedLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keeps keys as strings, so that `no` and `007` are names, and refuses a repeated key."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise BadInput(f"line {key.start_mark.line + 1}: {key.value[:60]!r} is given twice")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def parse_yaml(data: bytes, file_name: str, is_a_model: bool = False) -> Any:
    try:
        return yaml.load(decode_text(data if is_a_model else check_settings(data)), _Loader)
    except yaml.YAMLError as error:
        raise BadInput(one_line(error).replace("<unicode string>", file_name)) from None


@contextlib.contextmanager
def naming_lines(data: bytes) -> Iterator[None]:
    """Adds the line number in this YAML to any error from the block that has a `key_path`."""
    try:
        yield
    except HaizenError as error:
        if error.key_path and (line := line_of(data, error.key_path)):
            error.args, error.key_path = (f"line {line}: {error}",), ()
        raise


def line_of(data: bytes, path: KeyPath) -> int | None:
    """Returns the line of the last key on that path that the file has."""
    line = None
    with contextlib.suppress(yaml.YAMLError, BadInput, RecursionError):
        loader = _Loader(decode_text(data))
        node = loader.get_single_node()
        for key in path:
            entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
            if isinstance(node, yaml.MappingNode):
                loader.flatten_mapping(node)  # A key may have come through `<<`.
                entries = {str(name.value): (name, value) for name, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                entries = {str(position): (item, item) for position, item in enumerate(node.value)}
            if str(key) not in entries:
                break
            start, node = entries[str(key)]
            line = start.start_mark.line + 1
    return line
