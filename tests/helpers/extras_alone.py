"""Install each extra alone and run its page's first example, with a tiny model. See `scripts/extras`.

The test environment has every extra, so it hides a package that one extra needs and only another brings.
Here the test environment plays the client and the services, and haizen runs in the new one.
"""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import environment  # noqa: F401
import numpy as np
from models import LABELS, doubler, inverter, tiny_resnet
from PIL import Image
from support import ROOT, serve, succeed, wait_until
from uv import find_uv_bin

NOT_FOR_USERS = {"all", "test", "test-slow", "fuzz", "lint"}
PAIR = {"instances": [[1, 2]]}
HALF_PLUS_TWO = """
    import tensorflow as tf

    module = tf.Module()
    module.f = tf.function(lambda x: {"y": x / 2 + 2}, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, "half_plus_two/1", module.f)
"""


class Alone:
    """An environment with one extra. The working folder is empty."""

    def __init__(self, folder):
        self.haizen, self._python = folder / "bin" / "haizen", folder / "bin" / "python"

    def serve(self, *arguments, **options):
        return serve(*arguments, program=self.haizen, **options)

    def python(self, code):
        return subprocess.check_output([self._python, "-c", textwrap.dedent(code)], text=True)

    def doubles(self, source, *flags, **options):
        with self.serve(f"double={source}", *flags, **options) as server:
            assert server.answer(json=PAIR, path="/v1/models/double:predict") == {"predictions": [[2, 4]]}


def write(name, text):
    Path(name).write_text(textwrap.dedent(text))
    return Path(name)


def photo():
    Image.new("RGB", (320, 240), "orange").save("photo.jpg")
    return Path("photo.jpg").read_bytes()


def base(alone):
    with alone.serve(tiny_resnet(Path("tiny"))) as server:
        assert server.answer(photo())[0]["label"] in LABELS


def torch(alone):
    from torchserve_support import FILES, TorchServe, archive

    alone.python(f"""
        import runpy, torch

        net = runpy.run_path("{FILES / "tiny_net.py"}", run_name="net")["TinyNet"]().eval()
        torch.jit.trace(net, torch.zeros(1, 3, 224, 224)).save("net.pt")
    """)
    torchserve = TorchServe(Path.cwd(), command=(alone.haizen, "torchserve"))
    archive(torchserve.store, "net", "image_classifier", "--serialized-file", "net.pt")
    with torchserve.started("--models", "net.mar"):
        assert len(torchserve.inference.post("/predictions/net", content=photo()).json()) == 5
    shapes = '{"pixels": [1, 3, 224, 224]}'
    succeed("compile", "net.pt", "--input-shapes", shapes, "-o", "net.haizen", program=alone.haizen)


def tensorflow(alone):
    alone.python(HALF_PLUS_TWO)
    with alone.serve("half_plus_two") as server:
        answer = server.answer(json={"instances": [1, 2, 5]}, path="/v1/models/half_plus_two:predict")
    assert answer == {"predictions": [2.5, 3, 4.5]}


def grpc(alone):
    import tritonclient.grpc as triton

    x = triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(np.float32([[1, 2]]))
    with alone.serve(doubler(Path("double.onnx")), grpc=True) as server:
        answer = triton.InferenceServerClient(server.grpc_address).infer("double", [x])
    assert answer.as_numpy("y").tolist() == [[2, 4]]


def aws(alone):
    from aws_support import s3_server

    with s3_server() as (client, env):
        client.upload_file(str(doubler(Path("double.onnx"))), "models", "double.onnx")
        alone.doubles("s3://models/double.onnx", env=env)


def gcs(alone):
    from google_support import gcs_server

    with gcs_server() as (bucket, env):
        bucket.blob("double.onnx").upload_from_filename(doubler(Path("double.onnx")))
        alone.doubles("gs://models/double.onnx", env=env)


def sagemaker(alone):
    from aws_support import pack, runtime, s3_server

    handler = """
        import requests, sklearn
        from tensorflow_serving.apis import prediction_service_pb2_grpc

        def handler(data, context):
            return requests.post(context.rest_uri, data=data.read()).content, "application/json"
    """
    alone.python(HALF_PLUS_TWO)
    packed = pack(Path("model.tar.gz"), {"half": Path("half_plus_two"), "code/inference.py": handler})
    with s3_server() as (client, env):
        client.upload_file(str(packed), "models", "model.tar.gz")
        with alone.serve("half=s3://models/model.tar.gz", env=env) as server:
            reply = runtime(server).invoke_endpoint(
                EndpointName="half", Body=b'{"instances": [1]}', ContentType="application/json"
            )
            assert json.load(reply["Body"]) == {"predictions": [2.5]}


def vertex(alone):
    from google_support import gcs_server

    routine = """
        from google.cloud.aiplatform.prediction.predictor import Predictor

        class Mine(Predictor):
            def load(self, artifacts_uri):
                pass

            def predict(self, instances):
                return {"predictions": [[2 * each for each in row] for row in instances["instances"]]}
    """
    Path("code").mkdir()
    with alone.serve(write("code/predictor.py", routine), "--artifacts", "code") as server:
        assert server.answer(json=PAIR) == {"predictions": [[2, 4]]}
    key = succeed("keys", "create", "sdk", "--manage", program=alone.haizen).stdout.strip()
    with gcs_server() as (bucket, env), alone.serve(env=env) as server:
        bucket.blob("model/model.onnx").upload_from_filename(doubler(Path("double.onnx")))
        printed = alone.python(f"""
            from google.cloud import aiplatform
            from google.oauth2.credentials import Credentials

            aiplatform.init(
                project="any",
                location="us-central1",
                credentials=Credentials("{key}"),
                api_endpoint="{server.url}",
                api_transport="rest",
            )
            model = aiplatform.Model.upload("unused", display_name="double", artifact_uri="gs://models/model")
            print(model.deploy(machine_type="n1-standard-2").predict([[1, 2]]).predictions)
        """)
    assert printed.splitlines()[-1] == "[[2.0, 4.0]]"


def video(alone):
    import av

    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48)
        frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), "black"))
        container.mux([*stream.encode(frame), *stream.encode(None)])
    flags = "--task", "image-to-image", "--pixel-range=-1,1", "-o", "negative.haizen"
    succeed("compile", inverter(Path("negative.onnx")), *flags, program=alone.haizen)
    succeed("batch", "negative.haizen", "clip.mp4", "-o", "out.mp4", program=alone.haizen)
    with av.open("out.mp4") as container:
        assert [each.to_ndarray(format="rgb24").mean() > 250 for each in container.decode(video=0)] == [True]


def konduit(alone):
    steps = """
        serving: {http_port: 8765, input_data_format: ARROW, output_data_format: ARROW}
        steps:
          double: {type: PYTHON, python_code: b = a * 2, python_inputs: {a: INT}, python_outputs: {b: INT}}
    """
    program = """
        import pandas
        from konduit.load import client_from_file, server_from_file

        server = server_from_file("konduit.yaml")
        server.start()
        client = client_from_file("konduit.yaml")
        print(client.predict({"default": pandas.DataFrame({"a": [1, 2]})}).b.tolist())
        server.stop()
    """
    write("konduit.yaml", steps)
    assert "[2, 4]" in succeed("run", write("run_konduit.py", program), program=alone.haizen).stdout


def edge(alone):
    from edge_support import Agent, Listener, Mosquitto, write_group

    succeed("compile", tiny_resnet(Path("tiny")), "-o", "r.haizen", program=alone.haizen)
    routes = [{"topic": "photos/+", "to": "r", "reply": "results"}]
    with Mosquitto(Path.cwd()) as broker, Listener(broker) as listener:
        group = write_group(
            Path.cwd(), broker.url, models={"r": {"source": "r.haizen"}}, subscriptions=routes
        )
        with Agent(group, program=alone.haizen).ready():
            assert listener.ask("photos/door", photo(), "results")[0]["label"] in LABELS


def names_an_iris(alone, estimator, saving, file):
    alone.python(f"""
        import joblib, sklearn.datasets, {estimator.rpartition(".")[0]}

        model = {estimator}(n_estimators=5).fit(*sklearn.datasets.load_iris(return_X_y=True))
        {saving.format(repr(file))}
    """)
    with alone.serve(file) as server:
        assert server.answer(json=[5.1, 3.5, 1.4, 0.2])[0]["index"] == 0


def sklearn(alone):
    names_an_iris(alone, "sklearn.ensemble.RandomForestClassifier", "joblib.dump(model, {})", "iris.joblib")


def xgboost(alone):
    names_an_iris(alone, "xgboost.XGBClassifier", "model.save_model({})", "iris.json")


def lightgbm(alone):
    names_an_iris(alone, "lightgbm.LGBMClassifier", "model.booster_.save_model({})", "iris.txt")


def mlflow(alone):
    alone.python("""
        import mlflow.pyfunc

        def double(model_input):
            return model_input * 2

        mlflow.pyfunc.save_model("doubler", python_model=double, pip_requirements=["mlflow"])
    """)
    with alone.serve("doubler") as server:
        assert server.answer(path="/invocations", json={"inputs": [1, 2]}) == {"predictions": [2, 4]}


def pmml(alone):
    line = """<PMML version="4.4" xmlns="http://www.dmg.org/PMML-4_4"><Header/>
        <DataDictionary>
          <DataField name="x" optype="continuous" dataType="double"/>
          <DataField name="y" optype="continuous" dataType="double"/>
        </DataDictionary>
        <RegressionModel functionName="regression">
          <MiningSchema><MiningField name="x"/><MiningField name="y" usageType="target"/></MiningSchema>
          <RegressionTable intercept="1"><NumericPredictor name="x" coefficient="2"/></RegressionTable>
        </RegressionModel></PMML>"""
    with alone.serve(write("line.pmml", line)) as server:
        assert server.answer(json={"x": 3}) == 7


def otel(alone):
    paths = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        flags = "--otlp-endpoint", f"http://127.0.0.1:{collector.server_port}", "--log-format", "json"
        with alone.serve(doubler(Path("double.onnx")), *flags, "--capture", "captured") as server:
            wait_until(lambda: server.answer(json=PAIR) and "/v1/traces" in paths, 60, lasts=True)


def ray(alone):
    alone.doubles(doubler(Path("double.onnx")), "--ray", "local")


def postgres(alone):
    import postgres

    with postgres.Postgres() as database:
        env = {"HAIZEN_STATE": database.url()}
        key = succeed("keys", "create", "admin", "--manage", program=alone.haizen, env=env).stdout.strip()
        env["HAIZEN_API_KEY"] = key
        with alone.serve(env=env) as server:
            source = doubler(Path("double.onnx")).absolute()
            succeed("deploy", source, "--server", server.url, program=alone.haizen, env=env)
            server.client.headers["Authorization"] = f"Bearer {key}"
            assert server.answer(json=PAIR, path="/v1/models/double:predict") == {"predictions": [[2, 4]]}


def works_alone(extra, scratch):
    venv, work, uv = scratch / "venv", scratch / extra, find_uv_bin()
    wanted = f"{ROOT}[{extra}]".removesuffix("[base]")
    subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, venv], check=True)
    install = [uv, "pip", "install", "--quiet", "--python", venv, "--reinstall-package", "haizen", wanted]
    if subprocess.run(install).returncode:
        return False
    work.mkdir()
    example = [sys.executable, __file__, "--example", extra, venv]
    # Ray and the clouds' clients must find no route out. PostgreSQL cannot change its user in there.
    offline = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    # The environments have one path in turn, so they can share their compiled Python.
    env = os.environ | {"HAIZEN_HOME": str(work / "home"), "PYTHONPYCACHEPREFIX": str(scratch / "pycache")}
    return not subprocess.run(offline * (extra != "postgres") + example, cwd=work, env=env).returncode


def main(extras):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    known = ["base", *(name for name in declared if name not in NOT_FOR_USERS)]
    if unknown := set(extras) - set(known):
        sys.exit(f"there is no extra {min(unknown)!r}; there are {', '.join(known)}")
    failed = []
    with tempfile.TemporaryDirectory(prefix="extras-") as scratch:
        for extra in dict.fromkeys(extras or known):
            if not works_alone(extra, Path(scratch)):
                failed.append(extra)
            print(f"{extra}: {'FAILED' if extra in failed else 'works alone'}", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--example"]:
        globals()[sys.argv[2]](Alone(Path(sys.argv[3])))
    else:
        main(sys.argv[1:])
