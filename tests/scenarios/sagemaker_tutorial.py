"""The SageMaker tutorial with the SDK's version 2. Its own lines run, with only their blanks filled in."""

import json
import os
import re
import sys
from pathlib import Path

import boto3
from aws_support import pack, s3_server
from managed import managed, weights
from pictures import saved
from PIL import Image
from support import SHARED, wait_until

archive, elephant = map(Path, sys.argv[1:])
BLANKS = {
    "<bucket_name>": "models",
    "<dir_name>": "tutorial",
    "<account>": "0" * 12,
    "<sagemaker_exec_role>": "r",
}
SETTINGS = """
SchemaVersion: "1.0"
SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true, Session: {DefaultS3Bucket: models}}}}
"""
SMALL = """
    import os

    def model_fn(folder):
        return os.environ["WORD"]

    def transform_fn(word, body, kind, accept):
        return word + body.strip(), "text/csv"
"""


def from_the_tutorial(start, *statements):
    """The page has lost its line ends, so they are put back before each statement."""
    text = (SHARED / "tutorials/sagemaker-tensorflow.ja.txt").read_text()
    (code,) = [line for line in text.splitlines() if line.startswith(start)]
    for statement in statements:
        code = code.replace(f" {statement}", f"\n{statement}")
    names = {"json": json}
    exec(re.sub("<.*?>(?=[/:'])", lambda found: BLANKS[found[0]], code), names)
    return names


with s3_server() as (s3, env), managed(archive.parent / "home", env=env) as server:
    s3.upload_file(str(archive), "models", "tutorial/model.tar.gz")
    s3.upload_file(str(elephant), "models", "elephant.jpg")
    s3.put_object(Bucket="models", Key="large.jpg", Body=saved(Image.open(elephant).resize((1920, 1080))))
    key = server.api.create_key("sdk", manage=True)
    (settings := archive.with_name("settings.yaml")).write_text(SETTINGS)
    os.environ |= {
        "AWS_ACCESS_KEY_ID": key["aws_access_key_id"],
        "AWS_SECRET_ACCESS_KEY": key["key"],
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ENDPOINT_URL_S3": env["AWS_ENDPOINT_URL"],
        "SAGEMAKER_USER_CONFIG_OVERRIDE": str(settings),
    }
    boto3.DEFAULT_SESSION = None

    from_the_tutorial("from sagemaker.tensorflow", "model = ", "model.deploy(")
    result = from_the_tutorial(
        "import boto3", "sagemaker_client = ", "response = ", "result = ", "for label"
    )["result"]
    assert result["labels"][0][0] == "African elephant"
    assert (len(result["confidences"][0]), result["model_version"]) == (5, 1)
    assert "FAILED" not in server.log  # Every engine runs its middle, whichever is fastest.

    import sagemaker
    from sagemaker.tensorflow import TensorFlowPredictor

    predictor = TensorFlowPredictor("imagenet-resnet50")
    assert (
        predictor.predict({"bucket": "models", "s3_key": "large.jpg"})["labels"][0][0] == "African elephant"
    )

    s3.upload_file(
        str(pack(archive.with_name("s.tar.gz"), {"code/inference.py": SMALL})), "models", "s.tar.gz"
    )
    role = f"arn:aws:iam::{'0' * 12}:role/r"
    small = sagemaker.Model("unused", "s3://models/s.tar.gz", role, env={"WORD": "hi "}, name="small")
    small.create()
    predictor.update_endpoint(1, "ml.t2.medium", model_name="small", wait=False)
    wait_until(lambda: weights(server.api.endpoint("imagenet-resnet50")) == {2: 100}, 90)
    plain = sagemaker.Predictor("imagenet-resnet50")
    assert plain.predict("you", {"ContentType": "text/csv"}) == b"hi you"

    s3.put_object(Bucket="models", Key="in/rows.csv", Body=b"1\n2\n")
    transformer = small.transformer(1, "ml.m5.large", "SingleRecord", "Line", "s3://models/out")
    transformer.transform("s3://models/in", content_type="text/csv", split_type="Line")
    assert s3.get_object(Bucket="models", Key="out/rows.csv.out")["Body"].read() == b"hi 1\nhi 2\n"

    plain.delete_model()
    plain.delete_endpoint()
    assert server.api.endpoints() == []
    server.process.terminate()
    assert server.process.wait(25) == 0
