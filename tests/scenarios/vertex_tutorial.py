"""The AnimeGANv2 tutorial with Google's high-level client: its Flask app, then the compiled generator."""

import base64
import io
import json
import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from google.cloud import aiplatform
from google.oauth2.credentials import Credentials
from google_support import gcs_server
from managed import managed
from PIL import Image
from support import FILES, succeed

folder, photo = map(Path, sys.argv[1:])
generator = runpy.run_path(FILES / "vertex/generator.py", run_name="generator")["Generator"]().eval()
torch.jit.trace(generator, torch.zeros(1, 3, 64, 64)).save(folder / "generator.pt")
succeed("compile", folder / "generator.pt", "--task", "image-to-image", "-o", folder / "anime.haizen")
shutil.copy(FILES / "vertex/app.py", folder)


def check(prediction, data):
    """Against PyTorch itself. A JPEG comes back as one, and has then lost a little."""
    given = torch.from_numpy(np.array(Image.open(io.BytesIO(data)).convert("RGB"))).permute(2, 0, 1)[None]
    with torch.no_grad():
        expected = ((generator(given / 127.5 - 1)[0].permute(1, 2, 0) + 1) * 127.5).numpy()
    painted = Image.open(io.BytesIO(base64.b64decode(prediction["b64"])))
    error = np.abs(np.array(painted) - expected)
    assert expected.std() > 10
    assert error.mean() < 2 if painted.format == "JPEG" else error.max() < 1.5, error.mean()


def instance(data):
    return {"b64": base64.b64encode(data).decode()}


Image.open(photo).resize((151, 97)).save(odd := io.BytesIO(), "PNG")
pictures = [photo.read_bytes(), odd.getvalue()]

with gcs_server() as (bucket, env), managed(folder / "home", env=env) as server:
    for name, key in (("app.py", "app/"), ("generator.pt", "app/"), ("anime.haizen", "compiled/")):
        bucket.blob(key + name).upload_from_filename(folder / name)
    credentials = Credentials(server.api.create_key("sdk", manage=True)["key"])
    aiplatform.init(
        project="test",
        location="us-central1",
        credentials=credentials,
        api_endpoint=server.url,
        api_transport="rest",
    )
    app = aiplatform.Model.upload(
        display_name="animegan",
        artifact_uri="gs://models/app",
        serving_container_image_uri="gcr.io/test/animegan",
        serving_container_command=["python3", "app.py"],
        serving_container_predict_route="/predict",
        serving_container_health_route="/healthcheck",
    )
    endpoint = aiplatform.Endpoint.create(display_name="animegan")
    app.deploy(endpoint, machine_type="n1-standard-2")
    answer = endpoint.predict(list(map(instance, pictures)))
    assert (answer.deployed_model_id, answer.model_resource_name) == ("1", app.resource_name)
    for prediction, data in zip(answer.predictions, pictures, strict=True):
        check(prediction, data)

    compiled = aiplatform.Model.upload("haizen", display_name="compiled", artifact_uri="gs://models/compiled")
    compiled.deploy(endpoint, machine_type="n1-standard-2", traffic_percentage=30)
    assert endpoint.traffic_split == {"1": 70, "2": 30}
    counts = Counter(endpoint.predict([instance(pictures[1])]).deployed_model_id for _ in range(20))
    assert 5 <= counts["2"] <= 7
    endpoint.update(traffic_split={"1": 0, "2": 100})
    for prediction, data in zip(
        endpoint.predict(list(map(instance, pictures))).predictions, pictures, strict=True
    ):
        check(prediction, data)

    lines = [json.dumps(instance(data)) for data in (*pictures, b"no picture")]
    bucket.blob("in.jsonl").upload_from_string("\n".join(lines))
    job = compiled.batch_predict("frames", "gs://models/in.jsonl", gcs_destination_prefix="gs://models/out")
    assert (job.completion_stats.successful_count, job.completion_stats.failed_count) == (2, 1)
    prefix = job.output_info.gcs_output_directory.removeprefix("gs://models/")
    results = bucket.blob(f"{prefix}/prediction.results-00000-of-00001").download_as_bytes().splitlines()
    for line, data in zip(map(json.loads, results), pictures, strict=True):
        assert line["instance"] == instance(data)
        check(line["prediction"], data)
    assert (
        b"not an image" in bucket.blob(f"{prefix}/prediction.errors_stats-00000-of-00001").download_as_bytes()
    )

    job.delete()
    endpoint.delete(force=True)
    for model in aiplatform.Model.list():
        model.delete()
    assert (
        aiplatform.Model.list()
        == aiplatform.Endpoint.list()
        == server.api.endpoints()
        == server.api.jobs()
        == []
    )
    assert not server.children()
