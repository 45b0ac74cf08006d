"""Tables of the parts that plug in, such as codecs, engines and predictors.

A lower layer declares a typed `Registry` beside the interface that its parts implement, and looks them up
by name. It never knows where they are: `app.registry` says that, and an installed package may add more under
the entry point group `haizen.TABLE`. A part is imported only by the process that asks for it.
"""

import pkgutil
from collections.abc import Mapping
from typing import ClassVar, Generic, TypeVar

from haizen.core.errors import SetupError

T = TypeVar("T")

# This maps each table's name to its parts, each as "module:name".
BUILT_IN: dict[str, Mapping[str, str]] = {}


class Registry(Generic[T]):
    declared: ClassVar[set[str]] = set()

    def __init__(self, table: str) -> None:
        self.table = table
        self._installed: dict[str, str] | None = None
        self._versions: dict[str, str] = {}
        self.declared.add(table)

    def __getitem__(self, name: str) -> T:
        part: T = pkgutil.resolve_name(self.reference(name))
        return part

    def names(self) -> list[str]:
        return list({**BUILT_IN[self.table], **self._from_other_packages()})

    def reference(self, name: str) -> str:
        """The part's "module:name", for another process to import."""
        if found := BUILT_IN[self.table].get(name) or self._from_other_packages().get(name):
            return found
        raise SetupError(f"{name!r} is not among the installed {self.table}: {', '.join(self.names())}")

    def package_versions(self) -> dict[str, str]:
        """Returns the version of the package behind each part that is not built in."""
        self._from_other_packages()
        return self._versions

    def _from_other_packages(self) -> dict[str, str]:
        if self._installed is None:
            # The import is late because few processes need to read every package's metadata.
            from importlib import metadata

            points = metadata.entry_points(group=f"haizen.{self.table}")
            self._versions = {point.name: point.dist.version for point in points if point.dist}
            self._installed = {point.name: point.value for point in points}
        return self._installed
