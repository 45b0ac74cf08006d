"""A small RTSP camera on loopback: H.264 over the control connection."""

import contextlib
import itertools
import re
import socket
import struct
import threading
import time

import av
from PIL import Image

_DESCRIPTION = (
    "v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
)


def grey_frame(shade):
    return av.VideoFrame.from_image(Image.new("RGB", (64, 48), (shade,) * 3)).reformat(format="yuv420p")


def _stream(connection, shade):
    encoder, numbers = av.CodecContext.create("libx264", "w"), itertools.count()
    encoder.width, encoder.height, encoder.pix_fmt = 64, 48, "yuv420p"
    encoder.options = {"tune": "zerolatency", "g": "5", "threads": "1"}
    for frame in itertools.count():
        for packet in encoder.encode(grey_frame(shade)):
            units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            for unit in units:
                head = struct.pack(
                    ">BBHII", 0x80, 96 | 0x80 * (unit is units[-1]), next(numbers), 3600 * frame, 1
                )
                connection.sendall(struct.pack(">cBH", b"$", 0, len(head + unit)) + head + unit)
        time.sleep(0.04)


def _serve(listener, shade, connections):
    with contextlib.suppress(OSError):
        connections.append(connection := listener.accept()[0])
        while request := connection.recv(4096).decode():
            body = _DESCRIPTION * request.startswith("DESCRIBE")
            connection.sendall(
                f"RTSP/1.0 200 OK\r\n{re.search('CSeq: [0-9]+', request)[0]}\r\nSession: 1\r\n"
                "Transport: RTP/AVP/TCP;interleaved=0-1\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            if request.startswith("PLAY"):
                _stream(connection, shade)


@contextlib.contextmanager
def rtsp_camera(port, shade):
    connections = []
    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=_serve, args=(listener, shade, connections), daemon=True).start()
        try:
            yield
        finally:
            for connection in connections:
                connection.close()
