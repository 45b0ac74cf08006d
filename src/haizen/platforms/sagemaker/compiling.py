"""A compilation job's work. It runs in a process that exits."""

import dataclasses
import shutil
import tarfile
import tempfile
from pathlib import Path

from haizen.artifacts.objects import upload
from haizen.compiler.importers.neo import LABELS_FILE
from haizen.compiler.prepare import labels_file, write_bundle
from haizen.core.model_spec import CompileOrder
from haizen.host.files import sha256_of
from haizen.runtime.bundles.archive import manifest_in
from haizen.serialization.synset import as_synset


def write_artifact(order: CompileOrder) -> str:
    """Writes a .tar.gz to the address in `order.output`, and returns its digest."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, packed = Path(scratch, "model"), Path(scratch, "model.tar.gz")
        folder.mkdir()
        bundle = folder / "model.haizen"
        report = write_bundle(dataclasses.replace(order, output=str(bundle)), is_for_tensors=True)
        (folder / "report.txt").write_text(report["text"] + "\n", "utf-8")
        if labels := manifest_in(bundle, order.name).model.labels:
            (folder / LABELS_FILE).write_text(as_synset(labels))
        elif given := labels_file(order):
            # With no known pre-processing, the bundle takes tensors and holds no labels.
            shutil.copyfile(given, folder / LABELS_FILE)
        with tarfile.open(packed, "w:gz", compresslevel=1) as archive:
            for path in sorted(folder.iterdir()):
                archive.add(path, path.name)
        upload(packed, order.output)
        return f"sha256:{sha256_of(packed)}"
