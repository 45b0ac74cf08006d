"""The SageMaker tutorial: a ResNet's SavedModel behind a gRPC handler, deployed by the SDK.

The tutorial's handler has lost its indentation, so files/sagemaker/inference.py makes the same calls.
Its network is a ResNet-50. A ResNet-18 takes the same steps in a third of the time.
"""

import importlib.util
import subprocess
import sys
import zipfile

import pytest
from aws_support import pack
from managed import with_only_loopback
from support import FILES, HELPERS, need, serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def protos_of_2020(tmp_path_factory, saved_models):
    """The generated modules that the tutorial vendors, out of that TensorFlow release's own wheel."""
    folder = tmp_path_factory.mktemp("protos")
    wheel = ["--python-version", "3.8", "--platform", "manylinux2010_x86_64", "tensorflow-cpu==2.3.1"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *wheel], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        parts = tuple(f"tensorflow/core/{each}/" for each in ("framework", "example", "protobuf", "lib/core"))
        names = [name for name in archive.namelist() if name.startswith(parts) and name.endswith("_pb2.py")]
        return {f"code/{name}": archive.read(name) for name in names}


def test_the_tutorial(tmp_path, photos, protos_of_2020):
    model = tmp_path / "imagenet-resnet50"
    subprocess.run([sys.executable, HELPERS / "tensorflow_models.py", "resnet18", model / "1"], check=True)
    code = {
        "code/inference.py": FILES / "sagemaker/inference.py",
        "code/requirements.txt": "numpy\nPillow\n",
    }
    archive = pack(tmp_path / "model.tar.gz", {model.name: model, **code, **protos_of_2020})
    elephant = next(photo for photo in photos if "elephant" in photo.name)
    need(importlib.util.find_spec("sagemaker"), "sagemaker is not installed")
    with_only_loopback("sagemaker_tutorial.py", archive, elephant)


OLD_MODULES = """
    import sys
    from tensorflow.core.example import example_pb2
    from tensorflow.core.framework import tensor_pb2, types_pb2

    def model_fn(folder):
        assert "tensorflow.python" not in sys.modules

    def transform_fn(model, body, kind, accept):
        example = example_pb2.Example()
        example.features.feature["x"].float_list.value.append(2)
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_FLOAT, float_val=[1.5])
        return example.SerializeToString() + tensor.SerializeToString(), "a/b"
"""


def test_old_generated_modules_are_rebuilt_when_they_are_the_ones_imported(tmp_path, protos_of_2020):
    members = {"code/inference.py": OLD_MODULES, "code/tensorflow/__init__.py": "", **protos_of_2020}
    with serve(pack(tmp_path / "m.tar.gz", members)) as server:
        example, tensor = "0a0f0a0d0a0178120812060a0400000040", "08012a040000c03f"
        assert server.post("1", "/invocations").content.hex() == example + tensor
