"""SageMaker's control plane through boto3. scenarios/sagemaker_tutorial.py uses the SDK itself."""

import gzip
import json
from collections import Counter

import boto3
import pytest
from aws_support import pack, s3_server
from botocore.exceptions import ClientError
from managed import managed, weights
from support import wait_until

HANDLER = """
    import os

    def model_fn(folder):
        return os.environ["WORD"]

    def transform_fn(word, body, kind, accept):
        if "bad" in body:
            raise ValueError("a bad record")
        return f"{word}:{'+'.join(body.split())}", "text/csv"
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server() as (client, env):
        archive = pack(tmp_path_factory.mktemp("m") / "m.tar.gz", {"code/own.py": HANDLER})
        client.upload_file(str(archive), "models", "m.tar.gz")
        # The secret that S3 takes is the server's key too, so one pair of credentials does for both.
        client.env = env | {"HAIZEN_API_KEY": "test"}
        yield client


def control_of(server):
    return boto3.client("sagemaker", endpoint_url=server.url)


def create_model(control, word, key="m.tar.gz"):
    env = {"WORD": word, "SAGEMAKER_PROGRAM": "own.py"}
    container = {"Image": "unused", "ModelDataUrl": f"s3://models/{key}", "Environment": env}
    control.create_model(ModelName=word, PrimaryContainer=container)


def create_config(control, name, **variants):
    listed = [
        {"VariantName": k.upper(), "ModelName": k, "InitialVariantWeight": w} for k, w in variants.items()
    ]
    control.create_endpoint_config(EndpointConfigName=name, ProductionVariants=listed)


def settled(control):
    def described():
        found = control.describe_endpoint(EndpointName="e")
        return found["EndpointStatus"] in ("InService", "Failed") and found

    return wait_until(described, 90)


def test_variants_updates_and_a_kill(s3, tmp_path):
    with managed(tmp_path, env=s3.env) as server:
        control = control_of(server)
        for word in "ab":
            create_model(control, word)
        create_model(control, "gone", "absent.tar.gz")
        create_config(control, "both", a=3, b=1)
        create_config(control, "broken", gone=1)
        create_config(control, "only", b=1)
        control.create_endpoint(EndpointName="e", EndpointConfigName="both")
        assert control.describe_endpoint(EndpointName="e")["EndpointStatus"] == "Creating"

    with managed(tmp_path, env=s3.env) as server:
        control, runtime = control_of(server), boto3.client("sagemaker-runtime", endpoint_url=server.url)

        def invoke(**options):
            reply = runtime.invoke_endpoint(EndpointName="e", Body=b"x", ContentType="text/csv", **options)
            return reply["InvokedProductionVariant"], reply["Body"].read()

        def variants():
            return {
                each["VariantName"]: each["CurrentWeight"] for each in settled(control)["ProductionVariants"]
            }

        assert variants() == {"A": 3, "B": 1}
        assert weights(server.api.endpoint("e")) == {1: 75, 2: 25}
        assert Counter(invoke() for _ in range(40)) == {
            ("A", b"a:x"): pytest.approx(30, abs=1),
            ("B", b"b:x"): pytest.approx(10, abs=1),
        }
        wishes = [{"VariantName": "A", "DesiredWeight": 0}]
        control.update_endpoint_weights_and_capacities(EndpointName="e", DesiredWeightsAndCapacities=wishes)
        assert {invoke() for _ in range(10)} == {("B", b"b:x")}
        assert invoke(TargetVariant="A") == ("A", b"a:x")
        server.api.traffic("e", {"A": 40, "B": 60})  # There is one copy of the state.
        assert variants() == {"A": 0.4, "B": 0.6}

        control.update_endpoint(EndpointName="e", EndpointConfigName="broken")
        found = settled(control)
        assert (found["EndpointStatus"], found["EndpointConfigName"]) == ("InService", "both")
        assert "no such object" in found["FailureReason"]
        control.update_endpoint(EndpointName="e", EndpointConfigName="only")
        assert (variants(), invoke()) == ({"B": 1}, ("B", b"b:x"))

        for call, message in (
            (lambda: create_model(control, "a"), "Cannot create already existing model"),
            (lambda: create_config(control, "c", absent=1), 'Could not find model "absent"'),
            (lambda: create_config(control, "c", a=0), "weights are all 0"),
            (
                lambda: control.create_endpoint(EndpointName="e", EndpointConfigName="only"),
                "already existing endpoint",
            ),
            (
                lambda: control.update_endpoint_weights_and_capacities(
                    EndpointName="e", DesiredWeightsAndCapacities=wishes
                ),
                "Variant A not found",
            ),
            (lambda: control.describe_model(ModelName="../x"), "cannot name"),
            (control.list_training_jobs, "UnknownOperationException"),
        ):
            with pytest.raises(ClientError, match=message):
                call()
        assert [each["ModelName"] for each in control.list_models(NameContains="on")["Models"]] == ["gone"]
        control.delete_endpoint_config(EndpointConfigName="only")
        control.delete_endpoint(EndpointName="e")
        control.get_waiter("endpoint_deleted").wait(EndpointName="e")
        assert server.api.endpoints() == []


def test_batch_transform(s3, tmp_path):
    files = {
        "in/a.csv": b"1\n2\r\n\n3",
        "in/deep/b.csv": b"4\n",
        "worse/a.csv": b"5\n",
        "worse/b.csv": b"6\nbad\n",
    }
    files |= {
        "zipped/a.gz": gzip.compress(b"7\n8\n"),
        "list": json.dumps([{"prefix": "s3://models/zipped/"}, "a.gz"]),
    }
    for key, body in files.items():
        s3.put_object(Bucket="models", Key=key, Body=body)
    with managed(tmp_path, env=s3.env) as server:
        server.expects_tracebacks = True
        create_model(control := control_of(server), "a")

        def transform(name, key, kind="S3Prefix", given=None, **options):
            source = {"S3DataSource": {"S3DataType": kind, "S3Uri": f"s3://models/{key}"}}
            control.create_transform_job(
                TransformJobName=name,
                ModelName="a",
                TransformInput={
                    "DataSource": source,
                    "ContentType": "text/csv",
                    "SplitType": "Line",
                    **(given or {}),
                },
                TransformOutput={"S3OutputPath": f"s3://models/out/{name}", "AssembleWith": "Line"},
                TransformResources={"InstanceType": "ml.m5.large", "InstanceCount": 1},
                **options,
            )
            server.api.wait_for_job(name)
            found = s3.list_objects_v2(Bucket="models", Prefix=f"out/{name}/").get("Contents", ())
            written = {
                e["Key"].split("/", 2)[2]: s3.get_object(Bucket="models", Key=e["Key"])["Body"].read()
                for e in found
            }
            return control.describe_transform_job(TransformJobName=name), written

        job, written = transform("single", "in", BatchStrategy="SingleRecord", Environment={"WORD": "w"})
        assert (job["TransformJobStatus"], written) == (
            "Completed",
            {"a.csv.out": b"w:1\nw:2\nw:3\n", "deep/b.csv.out": b"w:4\n"},
        )
        assert transform("listed", "list", "ManifestFile", {"CompressionType": "Gzip"})[1] == {
            "a.gz.out": b"a:7+8\n"
        }
        job, written = transform("failing", "worse/")
        assert (job["TransformJobStatus"], written) == ("Failed", {"a.csv.out": b"a:5\n"})
        assert "b.csv" in job["FailureReason"]
        assert "a bad record" in job["FailureReason"]
        with pytest.raises(ClientError, match="Invalid enum value 'RecordIO'"):
            transform("other", "in", given={"SplitType": "RecordIO"})
        with pytest.raises(ClientError, match="ResourceNotFound"):
            control.describe_transform_job(TransformJobName="other")
