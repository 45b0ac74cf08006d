"""Manifests as YAML, and what must exist before they are applied."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from haizen.deploy.kubernetes.pods import Json

# Kubernetes' reader takes y and n for booleans, and 1e3 and 0o7 for numbers. PyYAML would not quote those.
_PLAIN = re.compile(r"(?![yYnN]$)(--)?[A-Za-z/][\w./:=-]*", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(manifests: Sequence[Json]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=1 << 20)


def secret_keys_in(value: object) -> Iterator[str]:
    if isinstance(value, dict) and "secretKeyRef" in value:
        yield value["secretKeyRef"]["key"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from secret_keys_in(each)
