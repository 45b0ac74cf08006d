"""YAML as people write it."""

from typing import Any

import yaml

from haizen.codecs.text import decode_text
from haizen.core.errors import BadInput, one_line


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys stay as they are written, so that `no` and `007` are names. None may stand twice."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise BadInput(f"line {key.start_mark.line + 1}: {key.value[:60]!r} is given twice")
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def parse_yaml(data: bytes, file_name: str) -> Any:
    try:
        return yaml.load(decode_text(data), _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(one_line(error).replace("<unicode string>", file_name)) from None
