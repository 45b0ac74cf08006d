"""Compiling for another machine, from the files that SageMaker Neo takes."""

import io
import json
import tarfile
import zipfile

import boto3
import numpy as np
import pytest
from aws_support import pack, s3_server
from botocore.exceptions import ClientError
from managed import managed
from models import LABELS
from mxnet_files import Symbol, params, resnet
from pictures import picture, saved
from PIL import Image
from safetensors.numpy import load_file
from support import compile_report, error_line, library, predictions, succeed, wait_until

import haizen
from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.compiler.importers.labelled import with_labels
from haizen.compiler.importers.labels import Labels
from haizen.compiler.importers.mxnet_params import read_params
from haizen.core.errors import HaizenError
from haizen.core.targets import TARGETS, target_named
from haizen.platforms.greengrass.worker.dlr import DLRModel
from haizen.serialization.synset import as_synset, read_synset
from haizen.tasks.common.images.preprocessing import read_preprocessing

SHAPES = '[{"name": "data", "shape": [1, 3, 64, 64]}, {"name": "softmax_label", "shape": [1]}]'


@pytest.fixture(scope="module")
def archive(classifier, tmp_path_factory):
    files = resnet(load_file(classifier / "model.safetensors")).files()
    files |= {"synset.txt": repr(dict(enumerate(LABELS))), "model-shapes.json": SHAPES}
    return pack(tmp_path_factory.mktemp("neo") / "model.tar.gz", files)


def imported(folder, files, shape=(1, 3, 9, 9)):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_recipe(locate(str(folder))).convert([{"data": shape}])


def answer_of(model, data):
    session = library("onnxruntime").InferenceSession(model.graph.SerializeToString())
    return session.run(None, {"data": data.astype(np.float32)})[0]


def test_a_bundle_for_a_pi_holds_only_onnx_runtime_and_is_checked_again_there(archive, classifier, tmp_path):
    (samples := tmp_path / "samples").mkdir()
    for seed in range(110):
        (samples / f"{seed}.jpg").write_bytes(saved(picture(96, 80, seed)))
    bundle, flags = tmp_path / "r.haizen", ("--samples", samples, "--min-agreement", 0.8)
    flags += ("--preprocess", "imagenet", "--keep-samples")
    builds, report = compile_report(archive, "--target", "rasp3b", "-o", bundle, *flags)
    assert builds.keys() == {"onnxruntime float32", "onnxruntime int8"}
    assert builds["onnxruntime int8"]["outcome"] in ("chosen", "passed")
    notes = " ".join(report["notes"])
    assert "Nothing was timed on rasp3b" in notes
    assert "64-bit" in notes
    assert "cropped to 64x64, as RGB, less 123.675, 116.28, 103.53" in notes
    with zipfile.ZipFile(bundle) as files:
        assert {name.split("/")[1] for name in files.namelist() if "/" in name} == {"onnxruntime-int8"}

    on_the_device = {"HAIZEN_HOME": str(tmp_path / "device"), "DNNL_MAX_CPU_ISA": "AVX2"}  # Another CPU.
    first, second = (succeed("predict", bundle, samples / "0.jpg", env=on_the_device) for _ in range(2))
    assert "checking and timing onnxruntime int8" in first.stderr
    assert "openvino" not in first.stderr
    assert "checking" not in second.stderr
    assert json.loads(first.stdout)[0]["label"] == predictions(classifier, samples / "0.jpg")[0][0]["label"]

    data = np.random.default_rng(0).standard_normal((2, 3, 64, 64)).astype(np.float32)
    (found,) = haizen.load(bundle)(data, signature="graph").values()
    scores = np.exp(haizen.load(classifier)(data, signature="graph")["logits"])
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), atol=1e-5)


def test_every_name_of_neos_is_served_or_refused_with_a_reason(archive):
    output = boto3.client("sagemaker").meta.service_model.shape_for("OutputConfig")
    for name in set(output.members["TargetDevice"].enum) - TARGETS.keys():
        with pytest.raises(HaizenError, match=f"the target {name} cannot be served: ."):
            target_named(name)
    assert [target_named(name).architecture for name in ("jetson_nano", "ml_c5")] == ["aarch64", "x86_64"]
    assert "did you mean 'rasp4b'" in error_line("compile", archive, "--target", "raspi4b")


@pytest.mark.parametrize(
    "names",
    [("compiled.so", "compiled.params", "compiled_model.json", "libdlr.so"), ("code.ro", "compiled.so")],
)
def test_neos_output_is_refused(tmp_path, names):
    line = error_line("compile", pack(tmp_path / "model-rasp3b.tar.gz", dict.fromkeys(names, b"\x7fELF")))
    assert "compiled.so is machine code" in line
    assert "needs the original model" in line


def test_mxnets_defaults_hold_where_a_file_is_silent(tmp_path):
    net, mean = Symbol(), np.array([120.0, 110, 100])
    statistics = {"gamma": [7.0] * 3, "beta": [0.5] * 3, "moving_mean": mean, "moving_var": [0.003] * 3}
    x = net.layer("BatchNorm", net.data, weights=statistics)
    x = net.layer("Pooling", x, kernel=(2, 2), stride=(2, 2), pooling_convention="full")
    net.layer("Pooling", x, kernel=(5, 5), stride=(9, 9), pad=(2, 2), pool_type="avg")
    for node in net.nodes:  # As MXNet 0.8 wrote them.
        node["param"], node["inputs"] = node.pop("attrs", {}), [each[:2] for each in node["inputs"][:3]]
    model = imported(tmp_path, net.files(layout=0))
    data = np.random.default_rng(0).uniform(0, 255, (1, 3, 9, 9))
    normalised = (data - mean[:, None, None]) / np.sqrt(0.003 + 0.001) + 0.5
    corner = normalised[:, :, :6, :6].reshape(1, 3, 3, 2, 3, 2).max((3, 5))
    np.testing.assert_allclose(answer_of(model, data).ravel(), corner.sum((2, 3)).ravel() / 25, rtol=1e-4)

    (tmp_path / "synset.txt").write_text("a\nb\nc\n")
    raw, scaled = (
        with_labels(model, Labels.read(tmp_path / "synset.txt", "synset"), [], each).task.image
        for each in (None, read_preprocessing(None, (-1, 1)))
    )
    assert (raw.mean, raw.std) == ((0, 0, 0), (1, 1, 1))
    assert (scaled.mean, scaled.std) == ((127.5,) * 3, (127.5,) * 3)


@pytest.mark.parametrize("layout", range(4))
def test_each_layout_of_params_reads_whole_or_not_at_all(layout):
    arrays = {"w": np.arange(6.0).reshape(2, 3), "bn_moving_var": np.ones(2)}
    data = params(arrays, layout)
    np.testing.assert_equal(read_params(data), arrays)
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            read_params(data[:length])


@pytest.mark.parametrize(
    ("op", "settings", "cause"),
    [
        ("Deconvolution", {}, "does not read MXNet's Deconvolution"),
        ("Pooling", {"pool_type": "lp"}, "Pooling with pool_type=lp"),
        ("Convolution", {"layout": "NHWC", "weights": {"weight": None}}, "layout=NHWC"),
        ("FullyConnected", {"weights": {"weight": None}, "no_bias": True}, "has no 'fullyconnected1_weight'"),
        ("FullyConnected", {"weights": {"weight": np.ones((2, 5))}, "no_bias": True}, "do not fit"),
        ("Pooling", {"kernel": "__import__('os')"}, "corrupt"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, op, settings, cause):
    net = Symbol()
    net.layer(op, net.data, **settings)
    with pytest.raises(HaizenError, match=cause):
        imported(tmp_path, net.files())


def test_probabilities_do_not_go_through_a_second_softmax(tmp_path):
    net = Symbol()
    x = net.layer("Pooling", net.data, global_pool=True)
    for op in ("softmax", "Flatten", "Reshape"):
        x = net.layer(op, x, axis=1, shape=(0, -1))
    source = pack(tmp_path / "m.tar.gz", net.files() | {"synset.txt": "a\nb\nc", "model-shapes.json": SHAPES})
    best = haizen.load(source, preprocess="0-1")(Image.new("RGB", (80, 80), "red"))[0]
    assert (best["label"], best["score"]) == ("a", pytest.approx(np.e / (np.e + 2), abs=1e-4))


def test_synsets_in_every_form_and_never_as_code(tmp_path):
    labels = ("tench, Tinca tinca", "café")
    for text in (
        "{0: 'tench, Tinca tinca',\r\n 1: u'café'}",
        '\ufeff{"1": "café", "0": "tench, Tinca tinca"}',
        '{"0": ["n01440764", "tench, Tinca tinca"], "1": ["n01443537", "café"]}',
        "n01440764 tench, Tinca tinca\nn01443537 café\n\n",
        "tench, Tinca tinca\r\ncafé",
        json.dumps(labels),
        as_synset(labels),
    ):
        assert read_synset(text.encode()) == labels
    for text, cause in (
        (f"{{0: open({str(tmp_path / 'ran')!r}, 'w')}}", "never run as code"),
        ("{1: 'a', 2: 'b'}", "has no 0"),
        ("a\n\nb", "line 2 is empty"),
        ("{0: 'a',", "line 1"),
    ):
        with pytest.raises(HaizenError, match=cause):
            read_synset(text.encode())
    assert not (tmp_path / "ran").exists()


def test_compilation_jobs(archive, classifier, tmp_path):
    with s3_server() as (s3, env), managed(tmp_path / "home", env=env) as server:
        key = server.json("keys", "create", "ci", "--manage")
        neo = boto3.client(
            "sagemaker",
            endpoint_url=server.url,
            aws_access_key_id=key["aws_access_key_id"],
            aws_secret_access_key=key["key"],
        )
        s3.upload_file(str(archive), "models", "in/resnet.tar.gz")

        def create(name, shapes="{'data':[1,3,64,64]}", framework="MXNET", **output):
            neo.create_compilation_job(
                CompilationJobName=name,
                RoleArn="arn:aws:iam::000000000000:role/unused",
                InputConfig={
                    "S3Uri": "s3://models/in/resnet.tar.gz",
                    "DataInputConfig": shapes,
                    "Framework": framework,
                },
                OutputConfig={"S3OutputLocation": "s3://models/out/"}
                | (output or {"TargetDevice": "rasp3b"}),
                StoppingCondition={"MaxRuntimeInSeconds": 300},
            )

        def ended(name):
            job = neo.describe_compilation_job(CompilationJobName=name)
            return job["CompilationJobStatus"] != "INPROGRESS" and job

        create("good")
        create("bad", '{"image": [1, 3, 64, 64]}', TargetPlatform={"Os": "LINUX", "Arch": "ARM64"})
        create("stopped")
        neo.stop_compilation_job(CompilationJobName="stopped")
        for cause, settings in (
            ("ResourceInUse", {}),
            ("coreml cannot be served", {"TargetDevice": "coreml"}),
            ("32-bit", {"TargetPlatform": {"Os": "LINUX", "Arch": "ARM_EABIHF"}}),
            ("DARKNET is not one of", {"framework": "DARKNET"}),
            ("must be JSON", {"shapes": "/etc/passwd"}),
        ):
            with pytest.raises(ClientError, match=cause):
                create("good", **settings)
        assert "but the model takes 'data'" in wait_until(lambda: ended("bad"), 200)["FailureReason"]
        assert ended("good")["ModelArtifacts"] == {"S3ModelArtifacts": "s3://models/out/resnet-rasp3b.tar.gz"}
        jobs = neo.list_compilation_jobs()["CompilationJobSummaries"]
        assert [job["CompilationJobStatus"] for job in jobs] == ["STOPPED", "FAILED", "COMPLETED"]
        neo.delete_compilation_job(CompilationJobName="stopped")
        with pytest.raises(neo.exceptions.ResourceNotFound):
            ended("stopped")
        artifact = s3.get_object(Bucket="models", Key="out/resnet-rasp3b.tar.gz")["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(artifact)) as packed:
        assert packed.getnames() == ["model.haizen", "report.txt", "synset.txt"]
    (tmp_path / "out.tar.gz").write_bytes(artifact)
    (photo := tmp_path / "a.jpg").write_bytes(saved(picture()))
    # Neo's job cannot say how photos are prepared, so its bundle takes tensors until a flag does.
    assert haizen.load(tmp_path / "out.tar.gz")(np.zeros((1, 3, 64, 64), np.float32)).popitem()[1].shape == (
        1,
        8,
    )
    assert (
        predictions(tmp_path / "out.tar.gz", photo, "--preprocess", "imagenet")[0][0]["label"]
        == predictions(classifier, photo)[0][0]["label"]
    )


@pytest.mark.slow
def test_pytorchs_form_of_shapes_and_an_archive_with_code(tmp_path):
    torch = library("torch")
    module, data = torch.nn.Conv2d(3, 2, 3).eval(), torch.rand(1, 3, 8, 8)
    torch.jit.trace(module, data).save(tmp_path / "model.pth")
    source = pack(tmp_path / "m.tar.gz", {"model.pth": tmp_path / "model.pth", "code/inference.py": "x = 1"})
    assert "served but not compiled" in error_line("compile", source, cwd=tmp_path)
    finished = succeed("compile", source, "--target", "ml_c5", "--input-shapes", "[[1,3,8,8]]", cwd=tmp_path)
    assert "and not code/inference.py" in finished.stderr
    found = haizen.load(tmp_path / "m.haizen")({"input0": data.numpy()})["output"]
    np.testing.assert_allclose(found, module(data).detach(), atol=1e-5)


@pytest.mark.slow
def test_keras_and_tflite_become_onnx_and_keras_takes_planes_as_with_neo(tmp_path):
    keras, tf = library("keras"), library("tensorflow")
    model = keras.Sequential([keras.Input((6, 5, 3), name="input_1"), keras.layers.Conv2D(2, 3)])
    (folder := tmp_path / "keras").mkdir()
    model.save(folder / "m.h5")
    (tmp_path / "lite.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    data = np.random.default_rng(0).random((1, 6, 5, 3), np.float32)
    planes, target = data.transpose(0, 3, 1, 2), ("--target", "linux-arm64")

    source, shapes = pack(tmp_path / "m.tar.gz", {"m.h5": folder / "m.h5"}), '{"input_1": [1, 3, 6, 5]}'
    builds, report = compile_report(source, *target, "--input-shapes", shapes, cwd=tmp_path)
    assert builds.keys() == {"onnxruntime float32"}
    assert any("matches TensorFlow" in note for note in report["notes"])
    succeed("compile", "lite.tflite", *target, cwd=tmp_path)
    original = DLRModel(folder)
    for found in (
        *haizen.load(tmp_path / "m.haizen")(planes).values(),
        *haizen.load(tmp_path / "lite.haizen")(data).values(),
        *(original.run(each)[0] for each in (planes, planes.flatten(), data)),
    ):
        np.testing.assert_allclose(found, model(data), atol=1e-5)
