"""HEIC photos, as iPhones save them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pictures import heic, picture, saved, with_hole
from support import succeed

from haizen.core.errors import BadInput
from haizen.modalities.image.decode import ImageFile

UPRIGHT = picture(192, 128)
ALPHA, DEPTH, GAIN_MAP = (
    b"urn:mpeg:hevc:2015:auxid:1",
    b"urn:mpeg:hevc:2015:auxid:2",
    b"urn:example:aux:hdrgainmap",
)
SEEN = {
    "plain": (heic("plain"), UPRIGHT),
    "tiled and turned": (heic("tiled-turned"), picture(190, 126)),
    "mirrored": (heic("mirrored"), UPRIGHT),
    "10 bits in Display P3": (heic("10-bit-p3"), UPRIGHT),
    "the second is primary": (heic("second-is-primary"), UPRIGHT),
    "of the general brand": (heic("plain").replace(b"ftypheic", b"ftypmif1"), UPRIGHT),
    "transparent": (heic("transparent"), with_hole(UPRIGHT, "white")),
    "with depth": (heic("transparent").replace(ALPHA, DEPTH), with_hole(UPRIGHT, "red")),
    "with a gain map": (heic("transparent").replace(ALPHA, GAIN_MAP), with_hole(UPRIGHT, "red")),
}


def pixels(data):
    return np.asarray(ImageFile(data).upright()).astype(int)


@pytest.mark.parametrize("form", SEEN)
def test_the_model_sees_the_upright_photo(form, photo_server):
    data, seen = SEEN[form]
    assert np.abs(pixels(data) - np.asarray(seen.convert("RGB"))).mean() < 2.5
    assert photo_server.answer(data) == photo_server.answer(saved(ImageFile(data).upright(), "PNG"))


def test_a_file_that_is_cut_anywhere_never_gives_other_pixels():
    data = heic("tiled-turned")
    whole, refused = pixels(data), 0
    for length in range(24, len(data), 13):
        try:
            assert np.array_equal(pixels(data[:length]), whole), length
        except BadInput as error:
            assert "HEIC is truncated" in str(error)
            refused += 1
    assert refused > 150


def test_the_decoder_is_loaded_only_for_a_heic_and_changes_nothing_in_pillow():
    script = """if True:
        import sys
        from PIL import Image
        from haizen.modalities.image.decode import ImageFile
        assert "pi_heif" not in sys.modules
        assert ImageFile(sys.stdin.buffer.read()).upright().size == (192, 128)
        assert "HEIF" not in Image.OPEN
    """
    subprocess.run([sys.executable, "-c", script], input=heic("plain"), check=True)


def test_a_batch_job_reads_a_folder_of_them(classifier, photo_server, tmp_path):
    (folder := tmp_path / "camera").mkdir()
    (folder / "IMG_0001.HEIC").write_bytes(heic("tiled-turned"))
    succeed("batch", classifier, folder, "-o", tmp_path / "out.jsonl")
    (line,) = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert line["prediction"][0]["label"] == photo_server.answer(heic("tiled-turned"))[0]["label"]
