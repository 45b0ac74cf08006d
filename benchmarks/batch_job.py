"""`haizen batch` against the engine and decoder with nothing around them, and its memory at two sizes."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import servers
from load import MODELS, WORK
from results import markdown

BUNDLE = MODELS / "resnet50.haizen"
_ENVIRONMENT = os.environ | {"HAIZEN_HOME": str(WORK / "home")}
_HAIZEN = servers.BIN / "haizen"
_TARGET, _SAME_MEMORY = 0.9, 1.05


def folder_of(photos: list[Path], count: int) -> Path:
    folder = WORK / "run" / f"photos-{count}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, photo in enumerate(itertools.islice(itertools.cycle(photos), count)):
        (folder / f"{number:05}.jpg").symlink_to(photo)
    return folder


def job(folder: Path, memory: list[float] | None = None) -> float:
    """Photos a second, from the model being loaded to the output being whole."""
    command = [_HAIZEN, "batch", BUNDLE, folder, "-o", f"{folder}.jsonl", "--overwrite", "--json"]
    process = subprocess.Popen(command, env=_ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while memory is not None and process.poll() is None:
        with contextlib.suppress(psutil.Error):
            every = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            memory.append(sum(each.memory_full_info().pss for each in every) / 1e6)
        time.sleep(1)
    figures = json.loads(process.communicate()[0])
    if figures["failed"]:
        raise RuntimeError(f"the job failed {figures['failed']} photos")
    return figures["done"] / figures["seconds"]


def bare(folder: Path) -> float:
    command = [sys.executable, servers.PEERS / "bare_bundle.py", BUNDLE, folder]
    return float(subprocess.check_output(command, env=_ENVIRONMENT))


def compare(photos: list[Path], rounds: int) -> str:
    command = [_HAIZEN, "compile", servers.MODEL, "--samples", MODELS / "samples", "-o", BUNDLE]
    subprocess.run(command, env=_ENVIRONMENT, check=True, stdout=sys.stderr)
    small = folder_of(photos, 1000)
    rates: dict = {job: [], bare: []}
    for turn in range(rounds):
        for run in list(rates)[:: -1 if turn % 2 else 1]:
            rates[run].append(run(small))
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    peaks = []
    for folder in (small, folder_of(photos, 10_000)):
        job(folder, memory := [])
        peaks.append(max(memory))
    ratio, growth = statistics.median(ratios), peaks[1] / peaks[0]
    return markdown(
        [
            ["measure", "figures", "ratio", "range over rounds", "target", "met"],
            [
                "photos/s: the job / engine and decoding alone",
                " / ".join(f"{statistics.median(each):.1f}" for each in rates.values()),
                f"{ratio:.2f}x",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{_TARGET}x",
                "yes" if ratio >= _TARGET else "NO",
            ],
            [
                "peak MB (PSS): 10,000 photos / 1,000",
                f"{peaks[1]:.0f} / {peaks[0]:.0f}",
                f"{growth:.2f}x",
                "-",
                f"at most {_SAME_MEMORY}x",
                "yes" if growth <= _SAME_MEMORY else "NO",
            ],
        ]
    )
