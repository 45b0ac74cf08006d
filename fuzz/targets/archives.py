"""Zip and tar files: unpacked, recognised, and read as bundles."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import dl4j_networks as dl4j
from models import doubler
from readers import Reader, from_a_file
from support import succeed

from haizen.artifacts.kinds import is_bundle
from haizen.compiler.importers.dl4j.archive import read_archive
from haizen.compiler.importers.neo import is_an_archive
from haizen.platforms.torchserve.archive import open_archive
from haizen.runtime.bundles.archive import manifest_in, unpack_archive
from haizen.runtime.bundles.manifest import parse_manifest

os.environ["HAIZEN_MAX_UNPACKED_MB"] = "2"
_FILES = {"m/MAR-INF/MANIFEST.json": b'{"model": {"configFile": "c.yaml"}}', "m/c.yaml": b"batchSize: 2"}


def _zipped(method: int) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, data in _FILES.items():
            archive.writestr(name, data)
        link = zipfile.ZipInfo("m/é")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, "c.yaml")
    return stream.getvalue()


def _tarred(format: int) -> bytes:
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in _FILES.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        for kind, name, target in ((tarfile.SYMTYPE, "é" * 60, "c.yaml"), (tarfile.LNKTYPE, "h", "m/c.yaml")):
            info = tarfile.TarInfo(f"m/{name}")
            info.type, info.linkname = kind, target
            archive.addfile(info)
    return stream.getvalue().rstrip(b"\0").ljust(4096, b"\0")


def _with_checksums(data: bytes) -> bytes:
    """Or no change to a tar header would get past its checksum."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    return b"".join(
        b"%s%06o\0 %s" % (block[:148], sum(block[:148] + block[156:]) + 256, block[156:])
        if block[257:262] == b"ustar"
        else block
        for block in blocks
    )


def _unpack(path: Path) -> None:
    outer = Path.cwd() / "outer"
    shutil.rmtree(outer, ignore_errors=True)
    try:
        open_archive(path, outer / "unpacked", path.name)
    finally:
        assert os.listdir(outer) == ["unpacked"]  # noqa: PTH208
        assert all(Path(os.path.realpath(each)).is_relative_to(outer) for each in outer.rglob("*"))


def _unpack_a_tar(data: bytes) -> None:
    (path := Path("model.tar.gz")).write_bytes(gzip.compress(_with_checksums(data), 1))
    _unpack(path)


def _bundle(path: Path) -> None:
    if is_bundle(path):
        manifest_in(path, path.name)
        shutil.rmtree(unpack_archive(path, path.name))


succeed("compile", doubler(Path("double.onnx")), "-o", "double.haizen", env={"HAIZEN_QUICK_TIMING": "1"})
_ZIPS = [_zipped(zipfile.ZIP_STORED), _zipped(zipfile.ZIP_DEFLATED)]
_TARS = [_tarred(tarfile.GNU_FORMAT), _tarred(tarfile.PAX_FORMAT)]
READERS = [
    from_a_file("model.mar", _unpack, *_ZIPS, gzip.compress(_TARS[0], mtime=0)),
    Reader("tar", _unpack_a_tar, _TARS),
    from_a_file("model.zip", lambda path: (is_an_archive(path), is_bundle(path)), *_ZIPS),
    from_a_file("model.haizen", _bundle, Path("double.haizen").read_bytes()),
    Reader(
        "a bundle's manifest",
        lambda data: parse_manifest(data, "the bundle").plan.chosen,
        [zipfile.Path("double.haizen", "manifest.json").read_bytes()],
    ),
    from_a_file(
        "network.zip",
        read_archive,
        dl4j.save(Path("seed.zip"), *dl4j.sequential([dl4j.dense(2, 2)])).read_bytes(),
    ),
]
