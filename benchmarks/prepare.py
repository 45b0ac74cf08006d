"""Make the peers' models, the request bodies and timm's own answers. Arguments: photos, output folder."""

import json
import random
import sys
from pathlib import Path

from archiver import PEERS, archive

from haizen.host.quiet import disable_telemetry

disable_telemetry()

import nncf  # noqa: E402
import onnx  # noqa: E402
import openvino  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402


def make_models(photos: list[Path], samples: list[Path], out: Path) -> None:
    model = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    inputs = {photo.name: transform(Image.open(photo).convert("RGB"))[None] for photo in photos}
    with torch.inference_mode():
        answers = {name: int(model(pixels).argmax()) for name, pixels in inputs.items()}
    (out / "timm.json").write_text(json.dumps(answers))

    example = torch.zeros(1, 3, 224, 224)
    torch.jit.trace(model, example).save(out / "resnet50.pt")
    archive("resnet50", out, "--serialized-file", str(out / "resnet50.pt"), "--handler", "image_classifier")
    torch.onnx.export(model, (example,), out / "resnet50.onnx", dynamo=False, input_names=["x"])
    calibration = nncf.Dataset([inputs[photo.name].numpy() for photo in samples])
    quantized = nncf.quantize(openvino.Core().read_model(out / "resnet50.onnx"), calibration)
    openvino.save_model(quantized, out / "int8.xml", compress_to_fp16=False)


def make_echo(out: Path) -> None:
    archive("echo", out, "--handler", str(PEERS / "torchserve_echo.py"))
    text = (
        '<ir_version: 8, opset_import: ["" : 17]> echo (float[N, 4] x) => (float[N, 4] y) { y = Identity(x) }'
    )
    onnx.save(onnx.parser.parse_model(text), out / "echo.onnx")
    (out / "echo.json").write_text('{"inputs": {"x": [[1.0, 2.0, 3.0, 4.0]]}}')


def make_large_photos(photos: list[Path], out: Path) -> None:
    """Smooth enlargements, and mosaics, which have a real photo's detail and file size."""
    shuffle = random.Random(0)
    (out / "large").mkdir(exist_ok=True)
    (out / "enlarged").mkdir(exist_ok=True)
    for number in range(8):
        enlarged = Image.open(photos[number * 37]).convert("RGB").resize((4000, 3000))
        enlarged.save(out / "enlarged" / f"enlarged{number}.jpg", quality=90)
        mosaic = Image.new("RGB", (4000, 3000))
        for place, photo in enumerate(shuffle.sample(photos, 64)):
            mosaic.paste(
                Image.open(photo).convert("RGB").resize((500, 375)), (place % 8 * 500, place // 8 * 375)
            )
        mosaic.save(out / "large" / f"{number}.jpg", quality=90)


def make_multipart(photos: list[Path], folder: Path) -> None:
    """LitServe takes files only as form data."""
    folder.mkdir(exist_ok=True)
    head = b'--haizenbenchmark\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
    for photo in photos:
        (folder / photo.name).write_bytes(head + photo.read_bytes() + b"\r\n--haizenbenchmark--\r\n")


def main() -> None:
    photos, out = sorted(Path(sys.argv[1]).glob("*.jpg")), Path(sys.argv[2])
    samples = photos[::3]
    (out / "samples").mkdir(parents=True, exist_ok=True)
    for photo in samples:
        (out / "samples" / photo.name).write_bytes(photo.read_bytes())
    make_large_photos(photos, out)
    make_multipart([*photos, *out.glob("*large*/*.jpg")], out / "multipart")
    make_echo(out)
    make_models(photos, samples, out)


main()
