"""Reads frames from each kind of camera.

A frame is a function that returns a JPEG, because most frames are dropped and need no encoding.
"""

import contextlib
import functools
import importlib.util
import io
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from haizen.core.errors import MissingExtra, SetupError
from haizen.core.redaction import without_secrets
from haizen.deploy.edge.group import Camera
from haizen.server.jobs.batch.video import ONLY_A_VIDEO

Frame = Callable[[], bytes]

_PI_PROGRAMS = ("rpicam-vid", "libcamera-vid")
_PHOTO = re.compile(r"[^.].*\.(jpe?g|png|bmp|webp|gif|tiff?|avif|hei[cf])", re.IGNORECASE)
_LOOK_SECONDS = 0.1
_SILENCE_SECONDS = 10.0
_JPEG_QUALITY = 95
_RTSP = {"rtsp_transport": "tcp", "protocol_whitelist": "rtsp,rtsps,rtp,tcp,tls"}


def frames_of(camera: Camera) -> Iterator[Frame | None]:
    """Yields frames, or None while a working camera has nothing new. Only a video file ever ends."""
    source = camera.source
    if source == "pi":
        return _from_a_pi(camera)
    if source.startswith(("rtsp://", "rtsps://")):
        return _from_a_stream(source, without_secrets(source), "rtsp", _RTSP)
    if "://" in source:
        raise SetupError("a camera is /dev/videoN, pi, rtsp://..., a video file or a folder")
    path = Path(source)
    if path.is_dir():
        return _from_a_folder(path)
    if path.is_char_device():
        size = {"video_size": "{}x{}".format(*camera.size)} if camera.size else {}
        return _from_a_stream(source, source, "v4l2", size)
    if not path.exists():
        raise SetupError(f"there is no camera, video or folder at {source}")
    return _from_a_video(source, camera.loop)


@contextlib.contextmanager
def _decoded(source: str, shown: str, form: str | None, options: dict[str, str]) -> Iterator[Iterator[Any]]:
    if not importlib.util.find_spec("av"):
        raise MissingExtra(f"the camera {shown}", "video")
    import av

    try:
        with av.open(source, format=form, container_options=options, timeout=_SILENCE_SECONDS) as container:
            if not container.streams.video:
                raise SetupError(f"the camera {shown} has no video stream")
            yield container.demux(video=0)
    except av.FFmpegError as error:
        raise SetupError(f"cannot read the camera {shown}: {error.strerror}") from None


def _as_jpeg(frame: Any) -> bytes:
    picture, stream = frame.to_image(), io.BytesIO()
    upright = picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
    upright.save(stream, "JPEG", quality=_JPEG_QUALITY)
    return stream.getvalue()


def _from_a_stream(source: str, shown: str, form: str, options: dict[str, str]) -> Iterator[Frame]:
    with _decoded(source, shown, form, options) as packets:
        import av

        for packet in packets:
            with contextlib.suppress(av.InvalidDataError):  # We may join between key frames.
                for frame in packet.decode():
                    yield functools.partial(_as_jpeg, frame)
    raise SetupError(f"the camera {shown} stopped sending")


def _from_a_video(path: str, loops: bool) -> Iterator[Frame]:
    """Yields a video file's frames in real time, as a camera would."""
    while True:
        zero = None
        with _decoded(f"file:{path}", path, None, ONLY_A_VIDEO) as packets:
            for number, frame in enumerate(frame for packet in packets for frame in packet.decode()):
                seconds = number / 25 if frame.time is None else frame.time
                zero = time.monotonic() - seconds if zero is None else zero
                time.sleep(max(0, zero + seconds - time.monotonic()))
                yield functools.partial(_as_jpeg, frame)
        if zero is None:
            raise SetupError(f"the video {path} has no frame")
        if not loops:
            return


def _from_a_folder(folder: Path) -> Iterator[Frame | None]:
    """Yields the newest photo that arrives in a folder, once its file has stopped changing."""
    before, taken = _photos_in(folder), set[tuple[int, int, str]]()
    while True:
        time.sleep(_LOOK_SECONDS)
        now = _photos_in(folder)
        new, frame = (now & before) - taken, None
        with contextlib.suppress(FileNotFoundError):
            if new:
                frame = functools.partial(bytes, (folder / max(new)[2]).read_bytes())
        before, taken = now, (taken & now) | new
        yield frame


def _photos_in(folder: Path) -> set[tuple[int, int, str]]:
    found = set()
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if _PHOTO.fullmatch(entry.name) and entry.is_file() and (status := entry.stat()).st_size:
                    found.add((status.st_mtime_ns, status.st_size, entry.name))
    return found


def _from_a_pi(camera: Camera) -> Iterator[Frame]:
    """Reads a Raspberry Pi's camera through libcamera, which alone can process the sensor's raw pixels."""
    program = next(filter(None, map(shutil.which, _PI_PROGRAMS)), None)
    if not program:
        raise SetupError(f"the Pi's camera needs {_PI_PROGRAMS[0]}: sudo apt install rpicam-apps-lite")
    width, height = map(str, camera.size or (640, 480))
    command = [program, "--timeout", "0", "--nopreview", "--codec", "mjpeg", "--quality", str(_JPEG_QUALITY)]
    command += ["--width", width, "--height", height, "--flush", "--verbose", "0", "--output", "-"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        assert child.stdout
        held = b""
        while chunk := os.read(child.stdout.fileno(), 1 << 20):
            *whole, held = (held + chunk).split(b"\xff\xd9")  # A JPEG's last two bytes.
            if whole:
                yield functools.partial(bytes, whole[-1] + b"\xff\xd9")
        child.wait()
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
    raise SetupError(f"the Pi's camera gives no picture: {lines[-1][:200] if lines else f'{program} ended'}")
