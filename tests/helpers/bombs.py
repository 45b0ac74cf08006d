"""Small files that claim, or grow to, far more than they are."""

import bz2
import gzip
import io
import struct
import tarfile
import zipfile
import zlib

import numpy as np

MIB = 1 << 20
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def deflated_zeros(mebibytes, start=b""):
    """Blocks that refer to nothing before them can be repeated, which takes no time."""
    deflater = zlib.compressobj(wbits=-15)
    first, block = (
        deflater.compress(each) + deflater.flush(zlib.Z_FULL_FLUSH) for each in (start, bytes(MIB))
    )
    return first + block * mebibytes + deflater.flush()


def gzipped_zeros(mebibytes, start=b""):
    """It has no checksum, since no reader may get that far."""
    return gzip.compress(b"", mtime=0)[:10] + deflated_zeros(mebibytes, start)


def zip_declaring(name, size, stored=b"", method=zipfile.ZIP_DEFLATED, times=1):
    """One member, which its directory lists `times` times."""
    name = name.encode()
    fields = struct.pack("<5H3I2H", 20, 0, method, 0, 33, 0, len(stored), size, len(name), 0)
    member, directory = (
        b"PK\3\4" + fields + name + stored,
        (b"PK\1\2\24\0" + fields + bytes(14) + name) * times,
    )
    count = min(times, 0xFFFF)
    return (
        member
        + directory
        + b"PK\5\6"
        + struct.pack("<4H2IH", 0, 0, count, count, len(directory), len(member), 0)
    )


def bzip2_member(name):
    return zip_declaring(name, 10, bz2.compress(bytes(MIB)), zipfile.ZIP_BZIP2)


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def tar_declaring(kind, mebibytes):
    info = tarfile.TarInfo("a")
    info.type, info.size = kind, mebibytes * MIB
    return gzipped_zeros(mebibytes, info.tobuf(tarfile.GNU_FORMAT))


def npy_header(*shape):
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()
