"""Race haizen against its peers, on loopback. docs/reference/benchmarks.md explains the method."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import against_tuned
import batch_job
import earlier_release
import edge
import faces
import first_answer
import forest
import guarded
import many_models
import on_ray
import overload
import pipelines
import resnet
import same_archive
import soak
import tensors
from load import HERE, MODELS, WORK
from results import FLOAT32, INT8, LITSERVE, MOSEC, TORCHSERVE, machine
from transformer_cases import CASES

from haizen.host import cpu
from haizen.host.quiet import disable_telemetry

# Each part returns its tables. "first" leads, because the parts after it reuse the models that it compiles.
PARTS: dict[str, Callable[[Namespace], str]] = {
    "first": first_answer.compare,
    **{model: functools.partial(against_tuned.compare, model) for model in CASES},
    "guard": guarded.compare,
    "archive": same_archive.compare,
    "resnet": resnet.compare,
    "echo": resnet.compare_echo,
    "tensors": lambda given: tensors.compare(given.rounds, given.seconds),
    "batch": lambda given: batch_job.compare(given.photos, given.rounds),
    "edge": lambda given: edge.compare(given.photos, given.rounds),
    "ray": lambda given: on_ray.compare(given.photos, given.rounds, given.seconds),
    "pipelines": lambda given: pipelines.compare(given.rounds, given.seconds),
    "faces": lambda given: faces.compare(given.rounds, given.seconds),
    "forest": lambda given: forest.compare(given.rounds, given.seconds),
}
# They have no peer and take long, so they run only when named, and alone. Each has flags of its own.
RELIABILITY = {"soak": soak, "overload": overload, "models": many_models}
_NEED_RESNET = {"guard", "archive", "resnet", "echo", "tensors", "batch", "edge", "ray"}
_NEED_PHOTOS = {"first", "vit", *_NEED_RESNET}
_OPTIONAL = (
    *(TORCHSERVE, MOSEC, LITSERVE, FLOAT32, INT8, *against_tuned.TUNED.values(), *against_tuned.INFINITY),
    *("queries", "documents"),
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, not {text}")
    return int(text)


def parse() -> Namespace:
    data = HERE.parents[1] / "shared" / "data"
    parser = argparse.ArgumentParser(description=__doc__)
    add, several = parser.add_argument, {"nargs": "+", "action": "extend"}
    add("--only", **several, choices=(*PARTS, *RELIABILITY), metavar="PART", help="of %(choices)s")
    add("--prepare", action="store_true", help="download, export and tune the peers, and race nothing")
    add("--against", metavar="COMMIT", help="race that commit of haizen, and no peer")
    add("--photos", type=Path, default=data / "photos", help="a folder of 300 or more JPEG photos")
    add("--texts", type=Path, default=data / "text" / "xquad.en.json", help="a file in SQuAD's format")
    add = parser.add_argument_group("for a shorter run").add_argument
    add("--rounds", type=positive, default=5)
    add("--seconds", type=positive, default=4, help="length of each turn")
    add(
        "--starts", type=positive, default=3, help="rounds of `first` and `archive`, which start from nothing"
    )
    add("--answers", type=positive, help="check only this many of a transformer's answers")
    add("--archive", **several, choices=same_archive.ARCHIVES, help="only this .mar")
    add("--windows", type=positive, default=15, help="windows of 20 s in an archive's curve with --optimize")
    add("--plain-windows", type=positive, default=15, help="the same without --optimize")
    add("--keep-builds", action="store_true", help="do not compile haizen's models anew")
    add("--without", **several, default=[], choices=_OPTIONAL, metavar="NAME", help="of %(choices)s")
    options = parser.parse_args()
    if RELIABILITY.keys() & set(options.only or ()):
        parser.error(f"each of {', '.join(RELIABILITY)} runs alone")
    options.only = (
        ["resnet"] if options.against else [each for each in PARTS if each in (options.only or PARTS)]
    )
    folder, options.photos = options.photos, sorted(options.photos.resolve().glob("*.jpg"))
    if _NEED_PHOTOS & set(options.only) and len(options.photos) < 300:
        parser.error(f"{folder} has {len(options.photos)} JPEG photos, and 300 are needed; see --photos")
    if (CASES.keys() - {"vit"}) & set(options.only) and not options.texts.is_file():
        parser.error(f"{options.texts} is not a file; see --texts")
    cores = cpu.cores()
    options.workers = sorted({1, max(1, cores // 2), cores})
    return options


def prepare(options: Namespace) -> None:
    """Does all that does not depend on haizen's code. Whatever is already under .work is kept."""
    if _NEED_RESNET & set(options.only) and not (MODELS / "int8.xml").exists():
        command = [sys.executable, HERE / "prepare.py", options.photos[0].parent, MODELS]
        subprocess.run(command, stdout=sys.stderr, check=True)
    for part in options.only:
        if part in CASES:
            against_tuned.prepare(part, options)
        elif module := {"first": first_answer, "guard": guarded, "archive": same_archive}.get(part):
            module.prepare(options)


def main() -> None:
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--only")
    named, others = first.parse_known_args()
    if named.only in RELIABILITY:
        sys.exit(RELIABILITY[named.only].main(others))
    options = parse()
    disable_telemetry()
    os.environ["HAIZEN_HOME"] = str(WORK / "home")
    shutil.rmtree(WORK / "run", ignore_errors=True)
    prepare(options)
    if options.prepare:
        return
    if not options.keep_builds:
        shutil.rmtree(WORK / "home" / "cache" / "builds", ignore_errors=True)
    print(machine(), flush=True)
    if options.against:
        arguments = options.photos, cpu.cores(), options.rounds, options.seconds
        print(f"\n{earlier_release.compare(options.against, *arguments)}")
        return
    failed = []
    for part in options.only:
        started = time.monotonic()
        try:
            print(f"\n## {part}\n\n{PARTS[part](options)}", flush=True)
        except Exception:  # The parts are long and independent, so the others still run.
            traceback.print_exc()
            failed.append(part)
        print(f"{part} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
