"""ResNet-50 at a --min-agreement that plain int8 misses, against haizen's own float32."""

import contextlib
import json
import shutil
import statistics
import sys
import time
from argparse import Namespace

import servers
from load import MODELS, WORK, Workload, answers_of, steady_rate, turns
from PIL import Image, ImageOps
from results import FLOAT32, TARGET_COLUMNS, has_vnni, markdown, ratio_row, share_row

GUARDED, AGREEMENT = "haizen-guarded", 0.995
_HEARTBEAT_SECONDS = 1.5
_SAMPLES, _UNSEEN = MODELS / "guard-samples", MODELS / "guard-unseen"


def prepare(options: Namespace) -> None:
    """Each unseen photo also comes mirrored and cropped, since 150 inputs could not show one miss in 200."""
    servers.download(servers.MODEL)
    for folder in (_SAMPLES, _UNSEEN):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    for photo in options.photos[::2]:
        shutil.copyfile(photo, _SAMPLES / photo.name)
    for photo in options.photos[1::2]:
        shutil.copyfile(photo, _UNSEEN / photo.name)
        pixels = Image.open(photo).convert("RGB")
        ImageOps.mirror(pixels).save(_UNSEEN / f"{photo.stem}-mirrored.jpg", quality=90)
        ImageOps.crop(pixels, min(pixels.size) // 8).save(_UNSEEN / f"{photo.stem}-cropped.jpg", quality=90)


def _reruns(server: servers.Server) -> int:
    time.sleep(_HEARTBEAT_SECONDS)  # A worker sends its count with its heartbeat.
    return round(
        sum(each.value for each in servers.samples_of(server.get("/metrics"), "haizen_build_reruns_total"))
    )


def compare(options: Namespace) -> str:
    flags = "--samples", str(_SAMPLES), "--min-agreement", str(AGREEMENT)
    pair = servers.haizen(GUARDED, WORK, servers.MODEL, *flags), servers.haizen(FLOAT32, WORK, servers.MODEL)
    unseen, load = (
        Workload("unseen", 8, sorted(_UNSEEN.iterdir())),
        Workload("small", 8, options.photos[1::2]),
    )
    rates: dict[str, list[float]] = {server.name: [] for server in pair}
    classes, builds, reruns = {}, {}, {}
    with contextlib.ExitStack() as started:
        for server in pair:
            print(f"starting {server.name}", file=sys.stderr)
            started.callback(server.stop)
            server.start(load.files[0], load.content_type)
            best = (reply[0]["index"] for reply in answers_of(server, unseen))
            classes[server.name] = dict(zip((file.name for file in unseen.files), best, strict=True))
            reruns[server.name] = _reruns(server)
            builds[server.name] = servers.build_of(server)
            server.pause()
        for server in turns(pair, options.rounds, "guard"):
            server.resume()
            rates[server.name].append(steady_rate(server, load, options.seconds))
            server.pause()
    timm, photos = json.loads((MODELS / "timm.json").read_text()), [file.name for file in load.files]
    table = [["server", "build", "req/s", "agrees with timm"]]
    for name, own in classes.items():
        agreement = f"{sum(own[each] == timm[each] for each in photos)} of {len(photos)}"
        table.append([name, builds[name], f"{statistics.median(rates[name]):.1f}", agreement])
    same = sum(index == classes[FLOAT32][name] for name, index in classes[GUARDED].items())
    targets = [
        TARGET_COLUMNS,
        ratio_row(f"req/s: {GUARDED} / {FLOAT32}", *rates.values(), 2.2 if has_vnni() else 1.6),
        share_row("float32's top class, on views of unseen photos", same, len(unseen.files), AGREEMENT),
        # The count includes the one request that showed the server to have started.
        share_row("run again in float32", reruns[GUARDED], len(unseen.files) + 1, None),
    ]
    return f"{markdown(table)}\n\n{markdown(targets)}"
