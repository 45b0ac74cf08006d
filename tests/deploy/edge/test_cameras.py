"""Each kind of camera, in front of a model that says how bright a frame is."""

import json
import os
import sys

import av
import pytest
from edge_support import Agent, Listener, Mosquitto, error_in, write_group
from PIL import Image
from rtsp_camera import grey_frame, rtsp_camera
from support import error_line, free_port, wait_until

BRIGHTNESS = """
    import os, time
    from PIL import Image
    def predict(photo: Image.Image):
        while os.path.exists(os.environ["GATE"]):
            open(os.environ["GATE"] + "-reached", "w").close()
            time.sleep(0.01)
        time.sleep(0.1)
        return photo.convert("L").getpixel((5, 5))
"""
# What rpicam-vid writes with --codec mjpeg: one JPEG after another, in pieces of any size.
RPICAM = f"""#!{sys.executable}
import io, sys, time
from PIL import Image
Image.new("L", (int(sys.argv[sys.argv.index("--width") + 1]), 40), 77).save(frame := io.BytesIO(), "JPEG")
while True:
    for piece in (frame.getvalue()[:100], frame.getvalue()[100:]):
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
        time.sleep(0.02)
"""


def watching(folder, broker, models=("seen",), **cameras):
    """Each model answers on topics that start with its name."""
    return write_group(
        folder,
        broker.url,
        {"model.py": BRIGHTNESS},
        models={name: {"source": "model.py", "env": {"GATE": folder / f"{name}-gate"}} for name in models},
        cameras={name: {"source": source} for name, source in cameras.items()},
        subscriptions=[
            {"from": name, "to": to, "reply": f"{to}/{{topic}}"} for name in cameras for to in models
        ],
    )


def shades(client, camera):
    return [each for each in map(json.loads, client.on(f"seen/{camera}")) if isinstance(each, int)]


def test_a_slow_model_gets_the_newest_frame(tmp_path):
    (frames := tmp_path / "frames").mkdir()
    with av.open(str(tmp_path / "clip.mp4"), "w") as video:
        stream = video.add_stream("libx264", rate=50, width=64, height=48)
        for shade in [*range(20, 220, 2), None]:
            video.mux(stream.encode(shade and grey_frame(shade)))
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        group = watching(tmp_path / "a", broker, ("seen", "witness"), clip="../clip.mp4", door="../frames")
        with Agent(group).says("the video has ended"):
            wait_until(lambda: max(shades(client, "clip"), default=0) > 214)
            assert shades(client, "clip") == sorted(shades(client, "clip"))
            assert len(shades(client, "clip")) < 50

            (gate := group.with_name("seen-gate")).touch()
            Image.new("L", (9, 9), 1).save(frames / "z.png")
            wait_until(group.with_name("seen-gate-reached").exists)
            for shade in (2, 3, 4):
                Image.new("L", (9, 9), shade).save(frames / f"{shade}.png")
            (frames / "notes.txt").write_text("not a frame")
            wait_until(lambda: b"4" in map(bytes.strip, client.on("witness/door")))
            gate.unlink()
            wait_until(lambda: 4 in shades(client, "door"))
            assert shades(client, "door") == [1, 4]


def test_live_cameras_and_those_that_are_missing(tmp_path):
    (program := tmp_path / "rpicam-vid").write_text(RPICAM)
    program.chmod(0o755)
    port = free_port()
    sources = {
        "pi": "pi",
        "usb": "/dev/video99",
        "odd": "/dev/null",
        "gate": f"rtsp://me:s3cret@127.0.0.1:{port}/a",
    }
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        group = watching(tmp_path / "a", broker, **sources)
        assert "there is no camera, video or folder at /dev/" in error_line("edge", group, "--check")
        with Agent(group, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).ready() as agent:
            for name, cause in (
                ("usb", "there is no camera, video or folder at /dev/video99"),
                ("odd", "cannot read the camera /dev/null"),
                ("gate", f"cannot read the camera rtsp://127.0.0.1:{port}/a: Connection refused"),
            ):
                assert cause in error_in(json.loads(client.wait_for(f"seen/{name}")[0]))
                assert cause in agent.log
            assert wait_until(lambda: shades(client, "pi"))[0] == 77
            for shade in (60, 180):  # It is unplugged in between.
                with rtsp_camera(port, shade):
                    wait_until(lambda shade=shade: pytest.approx(shade, abs=3) in shades(client, "gate"), 120)
            assert "s3cret" not in agent.log
