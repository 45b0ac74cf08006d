"""The tutorial's Flask app is shown only in part, so this one makes the same calls."""

import base64
import io
import os

import numpy as np
import torch
from flask import Flask, Response, jsonify, request
from PIL import Image

app = Flask(__name__)
model = torch.jit.load("generator.pt").eval()


def paint(jpeg):
    pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(jpeg)).convert("RGB")))
    with torch.no_grad():
        painted = model(pixels.permute(2, 0, 1)[None] / 127.5 - 1)[0].permute(1, 2, 0)
    stream = io.BytesIO()
    Image.fromarray(((painted + 1) * 127.5).round().byte().numpy()).save(stream, "PNG")
    return stream.getvalue()


@app.route("/predict", methods=["POST"])
def predict():
    pictures = [paint(base64.b64decode(each["b64"])) for each in request.get_json()["instances"]]
    return jsonify(predictions=[{"b64": base64.b64encode(each).decode()} for each in pictures])


@app.route("/healthcheck")
def healthcheck():
    return Response(status=200)


if __name__ == "__main__":
    app.run("127.0.0.1", int(os.environ["AIP_HTTP_PORT"]))
