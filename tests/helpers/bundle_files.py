"""Bundles with one thing changed, and engines that go wrong, for tests of what a compile leaves behind."""

import json
import zipfile
from pathlib import Path

import msgspec
from support import HELPERS

from haizen.runtime.bundles.manifest import Build


def with_engines(folder, *names):
    """The environment in which these classes of odd_engines.py are installed."""
    metadata = folder / "odd-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: odd\nVersion: 1\n")
    points = "".join(f"{name.lower()} = odd_engines:{name}\n" for name in names)
    (metadata / "entry_points.txt").write_text(f"[haizen.engines]\n{points}")
    return {"PYTHONPATH": f"{folder}:{HELPERS}"}


def manifest_of(bundle):
    return json.loads(zipfile.ZipFile(bundle).read("manifest.json"))


def rewritten(bundle, change):
    """A copy of a bundle after `change` has edited its members, which include the parsed manifest."""
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members := members | {"manifest.json": manifest_of(bundle)})
    with zipfile.ZipFile(changed := Path(bundle).with_name("changed.haizen"), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, json.dumps(content) if isinstance(content, dict) else content)
    return changed


def with_the_build(bundle, name, **layout):
    """A copy in which that build was chosen."""

    def choose(members):
        for each in members["manifest.json"]["plan"]["candidates"]:
            if msgspec.convert(each["build"], Build).name == name:
                each.update(outcome="chosen", layout=each["layout"] | layout)
            elif each["outcome"] == "chosen":
                each["outcome"] = "passed"

    return rewritten(bundle, choose)
