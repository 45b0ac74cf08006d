"""Take a snapshot of a model's files, so that no later edit changes what a version answers."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from haizen.artifacts.changes import LOGS, MAX_FILES, files_under
from haizen.artifacts.kinds import is_a_path, split_python_source
from haizen.artifacts.locate import locate
from haizen.artifacts.snapshots.blobs import link_a_copy, prune_blobs, reflink
from haizen.artifacts.snapshots.guard import check_snapshot
from haizen.artifacts.snapshots.layout import MAX_ENTRIES, lay_out, with_parents
from haizen.artifacts.snapshots.manifest import Manifest, own_files
from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder
from haizen.core.settings import MB
from haizen.host.files import sync_tree
from haizen.host.log import log

# A snapshot has one of three depths. "exported" is plain files, for an image or another machine. "whole" is
# self-contained too, but shares its large files with other snapshots. Both are refused over a size limit.
# "light" is never refused: it copies what it can at a bounded cost, and links to the other originals.
Depth = Literal["exported", "whole", "light"]

_LIMIT = "HAIZEN_MAX_COPY_MB"
_MAX_MB = 4000
_LARGE_BYTES = 1 * MB
_PRIVATE_BYTES = 64 * MB  # This much is copied for each snapshot, and the model may write to it.
_LIGHT_SHARED_BYTES = 500 * MB


def snapshot_files(order: CompileOrder, folder: Path, depth: Depth) -> tuple[str, str | None]:
    """Snapshots the model into the new `folder`. Returns its source's and artifacts' relative paths."""
    with new_snapshot(folder, depth) as snapshot:
        artifacts, refresh = None, order.spec.refresh
        if order.spec.artifacts and not order.spec.artifacts.startswith("gs://"):
            artifacts = snapshot.add(order.spec.artifacts, "artifacts", refresh)[0]
        if not order.source:
            (folder / "files").mkdir()
            return "files", artifacts
        python = split_python_source(order.source)
        file, attribute = python or (order.source, "")
        source = Path(*snapshot.add(file, "files", refresh, with_neighbours=bool(python) and is_a_path(file)))
        return f"{source}{':' * bool(attribute)}{attribute}", artifacts


@contextlib.contextmanager
def new_snapshot(folder: Path, depth: Depth) -> Iterator["SnapshotWriter"]:
    """Yields a writer for a new snapshot. On failure, the folder and any unused blobs are deleted."""
    folder.mkdir(parents=True)
    try:
        yield (writer := SnapshotWriter(folder, depth))
        if depth == "light":
            writer.manifest.copies = own_files(folder)
        if writer.manifest.shared or depth == "light":
            writer.manifest.write(folder)
        if depth != "light":
            sync_tree(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        prune_blobs(at_once=True)
        raise


def within_limits(paths: Iterable[Path], what: object) -> list[Path]:
    found, size, limit = [], 0, float(os.environ.get(_LIMIT) or _MAX_MB)
    for path in paths:
        found.append(path)
        size += path.stat().st_size
        if size > limit * MB or len(found) > MAX_FILES:
            raise SetupError(
                f"a copy is kept of {what} and it holds over {limit:,g} MB ({_LIMIT}) "
                f"or {MAX_FILES:,} files; give the model a folder of its own"
            )
    return found


class SnapshotWriter:
    def __init__(self, folder: Path, depth: Depth) -> None:
        self.folder, self.depth = folder, depth
        self.manifest = Manifest(taken_ns=time.time_ns(), is_light=depth == "light")
        self._private_bytes, self._shared_bytes, self._copies = 0, 0, 0

    def add(self, source: str, place: str, refresh: bool, with_neighbours: bool = False) -> tuple[str, str]:
        """Adds a source. Returns its folder in the snapshot, and its name if it is a single file, or ""."""
        files = locate(source, refresh)
        for each in files.names:
            files.fetch(each)
        root, destination = files.root, self.folder / place
        name = "" if files.is_folder else files.names[0]
        destination.mkdir()
        check_snapshot(root)  # The source may lie in a light snapshot, as it does on its way to a Ray node.
        if name and not with_neighbours:
            self._copy(root / name, destination / name, may_link=False)
        elif self.depth == "light":
            if is_a_path(source):
                origin, destination = with_parents(root.resolve(), destination, self.folder)
                self.manifest.origins[place] = str(origin)
            self._add_lightly(root.resolve(), destination, name)
        else:
            for path in within_limits(files_under(root), f"{root}{f', which has {name},' if name else ''}"):
                (target := destination / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                self._copy(path, target, may_link=False)
        return self._name_of(destination), name

    def _add_lightly(self, root: Path, destination: Path, name: str) -> None:
        """Copies code first and then the smallest files, since those are what people edit."""
        files, linked_folders = lay_out(root, destination, self.folder)
        self.manifest.folders += map(self._name_of, linked_folders)
        files.sort(key=lambda each: (not each[1].name.endswith(".py"), each[0]))
        for _, path, target in files:
            try:
                self._copy(path, target, may_link=path != root / name)
            except (PermissionError, FileNotFoundError):
                # The model gets the same error if it reads the file.
                if path == root / name:
                    raise
                target.unlink(missing_ok=True)  # The original may have vanished while it was copied.
                target.symlink_to(path)
        if linked := [Path(each).name for each in (*self.manifest.files, *self.manifest.folders)]:
            log.info(
                f"{root} has too much to copy, so some of it is read in place, and must not change while it "
                f"is served: {', '.join(linked[:3])}{f' and {len(linked) - 3:,} more' * (len(linked) > 3)}"
            )

    def _copy(self, path: Path, target: Path, may_link: bool) -> None:
        """`may_link` lets the target be a link to the original, if a copy would cost too much."""
        status = path.stat()
        size = status.st_size
        if size >= _LARGE_BYTES and reflink(path, target):
            return
        self._copies += 1
        is_cheap = self._private_bytes + size <= _PRIVATE_BYTES
        if may_link:
            is_cheap = is_cheap and self._copies <= MAX_ENTRIES
        elif size < _LARGE_BYTES or self.depth == "exported" or path.name.endswith(LOGS):
            is_cheap = True
        if is_cheap or _is_external_data(path):
            self._private_bytes += size
            shutil.copy(path, target)
        elif path.name.endswith(LOGS) and may_link:
            target.symlink_to(path)
        elif not may_link:
            self._share(path, target)
        elif not self._shared_if_cheap(path, target, size):
            target.symlink_to(path)
            self.manifest.files[self._name_of(target)] = str(path), status.st_mtime_ns, size

    def _shared_if_cheap(self, path: Path, target: Path, size: int) -> bool:
        if size < _LARGE_BYTES or self._shared_bytes + size > _LIGHT_SHARED_BYTES:
            return False
        try:
            self._share(path, target)
        except (OSError, SetupError) as error:  # The disk is full, or another program is writing the file.
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            target.unlink(missing_ok=True)
            return False
        self._shared_bytes += size
        return True

    def _share(self, path: Path, target: Path) -> None:
        link_a_copy(path, target)
        if target.stat().st_nlink > 1:
            self.manifest.shared.append(self._name_of(target))

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder))


def _is_external_data(path: Path) -> bool:
    """Whether a file may be an ONNX graph's external weights, which ONNX refuses to read via any link."""
    return ".onnx" in path.stem.lower() or path.suffix.lower().startswith(".onnx_")
