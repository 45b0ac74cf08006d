"""A video's frames as records, and a video made of their answers."""

import functools
import importlib.util
import io
import itertools
import json
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from haizen.artifacts.objects import Entry, check_unchanged
from haizen.core.errors import MissingExtra, SetupError, one_line
from haizen.core.messages import Request
from haizen.server.jobs.batch.answers import Asker
from haizen.server.jobs.batch.layout import Record

# FFmpeg would follow a playlist to other files and hosts, whatever the file is called.
ONLY_A_VIDEO = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}
_TIME_BASE = Fraction(1, 90_000)


class Video:
    def __init__(self, file: Entry, name: str) -> None:
        if not importlib.util.find_spec("av"):
            raise MissingExtra(f"{name}, a video,", "video")
        import av

        self._av, self._file, self._name = av, file, name
        with self._open() as container:
            if not container.streams.video:
                raise SetupError(f"{name} has no video stream")
            stream = container.streams.video[0]
            self.total: int | None = stream.frames or None
            self._rate = stream.average_rate or stream.guessed_rate or Fraction(25)

    def _open(self) -> Any:
        try:
            return self._av.open(f"file:{self._file.address}", container_options=ONLY_A_VIDEO)
        except self._av.FFmpegError as error:
            raise SetupError(f"{self._name} is not a video that can be read: {error.strerror}") from None

    def records(self, asker: Asker, skip: int) -> Iterator[Record]:
        for number, frame in itertools.islice(enumerate(self._frames()), skip, None):
            seconds = float(number / self._rate) if frame.time is None else frame.time
            name = {"video": self._name, "frame": number, "seconds": round(seconds, 6)}
            ask = functools.partial(_request, asker, frame)
            yield Record(name, ask, is_wrapped=asker.wraps_files, file_name=f"{number:06}")

    def _frames(self) -> Iterator[Any]:
        with self._open() as container:
            try:
                for frame in container.decode(video=0):
                    check_unchanged(self._file)
                    yield frame
            except self._av.FFmpegError as error:
                check_unchanged(self._file)
                raise SetupError(f"{self._name} is cut short or corrupt: {error.strerror}") from None
        check_unchanged(self._file)

    def write(self, journal: Path, frames: Path, path: Path, suffix: str) -> None:
        """Each frame keeps its time, so the sound stays in step even where one has failed."""
        av, codec = self._av, "libvpx-vp9" if suffix == ".webm" else "libx264"
        pictures = _pictures(journal, frames)
        if (first := next(pictures, None)) is None:
            raise SetupError(f"no frame of {self._name} gave a picture; {journal} has the errors")
        form = {".mkv": "matroska", ".m4v": "mp4"}.get(suffix, suffix[1:])
        try:
            with self._open() as source, av.open(str(path), "w", format=form) as output:
                stream = output.add_stream(codec, rate=self._rate, options={"crf": "18"})
                # The usual pixel format has half the colour resolution, and so needs even sides.
                stream.width, stream.height = (side + side % 2 for side in first[1].size)
                stream.pix_fmt = "yuv420p"
                base = 1 / Fraction(self._rate) if suffix == ".avi" else _TIME_BASE
                stream.codec_context.time_base = base
                sounds = {each.index: self._sound(output, each) for each in source.streams.audio}
                for seconds, picture in itertools.chain([first], pictures):
                    frame = av.VideoFrame.from_image(picture).reformat(stream.width, stream.height)
                    frame.pts, frame.time_base = round(seconds / base), base
                    output.mux(stream.encode(frame))
                output.mux(stream.encode(None))
                for packet in source.demux(*source.streams.audio) if sounds else ():
                    if packet.dts is not None:
                        packet.stream = sounds[packet.stream.index]
                        output.mux(packet)
        except av.FFmpegError as error:
            raise SetupError(f"cannot write the video: {one_line(error)}") from None
        check_unchanged(self._file)  # The sound was read from the file only now.

    def _sound(self, output: Any, stream: Any) -> Any:
        try:
            return output.add_stream_from_template(stream)
        except ValueError as error:
            raise SetupError(
                f"cannot keep the sound of {self._name}: {one_line(error)}; write a .mkv"
            ) from None


def _request(asker: Asker, frame: Any) -> Request:
    picture, stream = frame.to_image(), io.BytesIO()
    (picture.rotate(frame.rotation, expand=True) if frame.rotation else picture).save(stream, "BMP")
    return asker.for_file(stream.getvalue(), "frame.bmp")


def _pictures(journal: Path, frames: Path) -> Iterator[tuple[float, Image.Image]]:
    with journal.open("rb") as lines:
        for line in map(json.loads, lines):
            if "prediction" in line:
                with Image.open(frames / f"{line['input']['frame']:06}") as picture:
                    yield line["input"]["seconds"], picture.convert("RGB")
