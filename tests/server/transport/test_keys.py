"""Keys, signatures and TLS, on every route of every profile."""

import json
import re
import ssl
import subprocess
import sys
import time

import boto3
import grpc
import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from managed import managed, model
from support import HAIZEN, free_port, message_of, predictions, succeed, wait_until

import haizen
from haizen.protocols.protos import POOL, inference

INFER = "/inference.GRPCInferenceService/ModelInfer"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    file = model(tmp_path_factory.mktemp("m"), "x")
    with managed(tmp_path_factory.mktemp("home"), f"a={file}", f"secret={file}", grpc=True) as running:
        assert running.answer("1", "/predict/a") == 1
        running.key = running.run("keys", "create", "first").strip()
        yield running


def infer_request(name):
    given = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
    return inference.ModelInferRequest(model_name=name, inputs=[given]).SerializeToString()


def over_grpc(address, key, name="a"):
    with grpc.insecure_channel(address) as channel:
        try:
            channel.unary_unary(INFER)(infer_request(name), metadata=[*bearer(key).items()])
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_a_key_is_created_used_and_revoked(server):
    def statuses(key):
        return server.post("1", "/predict/a", headers=bearer(key)).status_code, over_grpc(
            server.grpc_address, key
        )

    assert "needs the server's key" in message_of(server.post("1", "/predict/a"), 401)
    key = server.json("keys", "create", "app")
    assert statuses(key["key"]) == (200, "OK")
    assert statuses(key["key"][:-1]) == (401, "UNAUTHENTICATED")
    assert "may only predict" in message_of(server.get("/api/v1/keys", headers=bearer(key["key"])), 403)
    assert "already a key named 'app'" in server.refusal("keys", "create", "app")
    stored = b"".join(path.read_bytes() for path in server.home.rglob("*") if path.is_file())
    listed = server.run("keys", "list") + server.run("keys", "list", "--json", "--server", server.url)
    assert "predict on all" in listed
    for secret in (key["key"], key["aws_access_key_id"]):
        assert secret not in listed + server.log
        assert secret.encode() not in stored
    server.run("keys", "revoke", "app")
    assert statuses(key["key"]) == (401, "UNAUTHENTICATED")
    assert "did you mean 'app'" in server.refusal("keys", "revoke", "apps")


def test_revoking_the_last_key_opens_nothing(tmp_path):
    for action in ("create", "revoke"):
        succeed("keys", action, "only", env={"HAIZEN_HOME": str(tmp_path / "home")})
    with managed(tmp_path / "home", model(tmp_path / "m", "x")) as server:
        assert server.post("1").status_code == 401
    with managed(tmp_path / "home", tmp_path / "m/model.py", "--no-require-keys") as server:
        assert (server.answer("1"), server.get("/api/v1/keys").status_code) == (1, 401)


def test_a_key_expires_and_keeps_to_its_rate(server):
    brief = server.api.create_key("brief", expires_in=1)
    slow = haizen.Client(server.url, key=(key := server.api.create_key("slow", rate=0.01)["key"]))
    assert slow.predict("a", 1) == 1
    with pytest.raises(haizen.HaizenError, match=r"limited to 0\.01 requests a second") as refused:
        slow.predict("a", 1)
    assert (refused.value.status, over_grpc(server.grpc_address, key)) == (429, "RESOURCE_EXHAUSTED")
    time.sleep(max(0, brief["expires"] - time.time()))
    assert "is expired" in message_of(server.post("1", "/predict/a", headers=bearer(brief["key"])), 401)


def test_an_open_stream_ends_when_its_key_is_revoked(server):
    key = server.api.create_key("streaming")["key"]
    answered = []

    def requests():
        yield infer_request("a")
        wait_until(lambda: answered)
        server.api.revoke_key("streaming")
        yield infer_request("a")

    with grpc.insecure_channel(server.grpc_address) as channel:
        stream = channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))
        with pytest.raises(grpc.RpcError) as ended:
            answered.extend(stream(requests(), metadata=[*bearer(key).items()]))
    assert (len(answered), ended.value.code().name) == (1, "UNAUTHENTICATED")


def test_a_key_for_one_endpoint_reaches_and_learns_no_other(server):
    key = server.api.create_key("narrow", endpoints=["a"])["key"]
    headers, body = bearer(key), {"instances": [1]}
    vertex = "/v1/projects/p/locations/l/endpoints/{}"
    posts = [
        "/predict/{}",
        "/predictions/{}",
        "/{}/predict",
        "/v1/models/{}:predict",
        "/endpoints/{}/invocations",
    ]
    for path in [*posts, f"{vertex}:predict", f"{vertex}:rawPredict"]:
        statuses = [
            server.post(json=body, path=path.format(n), headers=headers).status_code
            for n in ("a", "secret", "x")
        ]
        assert statuses == [200, 403, 403], path
    for path in ("/v1/models/{}", "/v1/models/{}/metadata", "/v2/models/{}", "/v2/models/{}/ready", vertex):
        assert [server.get(path.format(n), headers=headers).status_code for n in ("a", "secret")] == [
            200,
            403,
        ]
    target = headers | {"x-amzn-sagemaker-target-model": "secret"}
    assert server.post(json=body, path="/invocations", headers=target).status_code == 403
    assert over_grpc(server.grpc_address, key, "secret") == "PERMISSION_DENIED"
    for path in ("/v1/models", "/openapi.json", "/docs", "/metrics", "/health/ready", "/console/state"):
        assert "secret" not in server.get(path, headers=headers).text
    assert server.get("/console/model?endpoint=secret", headers=headers).status_code == 403
    assert "secret" in server.get("/metrics", headers=bearer(server.key)).text


def test_aws_clients_sign_with_a_key(server):
    key = server.api.create_key("aws", endpoints=["a"])

    def client(service, access=key["aws_access_key_id"], secret=key["key"]):
        once = Config(retries={"max_attempts": 0})
        return boto3.client(service, None, None, True, None, server.url, access, secret, config=once)

    def invoke(name="a", **credentials):
        call = client("sagemaker-runtime", **credentials).invoke_endpoint
        return json.load(call(EndpointName=name, Body=b"7", CustomAttributes="a=1,  b=2")["Body"])

    assert invoke() == 7
    for call, message in (
        (lambda: invoke(secret=server.key), "UnrecognizedClientException.*signature does not match"),
        (lambda: invoke(access="HZ0"), "UnrecognizedClientException.*access key ID"),
        (lambda: invoke("secret"), "AccessDeniedException"),
        (lambda: client("sagemaker").list_endpoints(), "AccessDeniedException.*may only predict"),
    ):
        with pytest.raises(ClientError, match=message):
            call()

    url = f"{server.url}/predict/a?z=a%20b&y=%2F"
    request = AWSRequest("POST", url, {"content-type": "application/json"}, b"7")
    SigV4Auth(Credentials(key["aws_access_key_id"], key["key"]), "sagemaker", "us-east-1").add_auth(request)
    signed = dict(request.headers)
    assert httpx.post(url, content=b"7", headers=signed).json() == 7
    for place, body, more, message in (
        (url, b"8", {}, "does not match"),
        (url + "c", b"7", {}, "does not match"),
        (url, b"7", {"X-Amz-Date": "20200101T000000Z"}, "Signature expired"),
        (url, b"7", {"X-Amzn-SageMaker-Target-Variant": "2"}, "must cover the header"),
    ):
        assert message in message_of(httpx.post(place, content=body, headers=signed | more), 401)


def test_every_port_speaks_tls(tmp_path):
    certificate, private = tmp_path / "cert.pem", tmp_path / "key.pem"
    words = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    subprocess.run([*words.split(), "-out", certificate, "-keyout", private], check=True, capture_output=True)
    port, grpc_port, env = free_port(), free_port(), {"HAIZEN_HOME": str(tmp_path / "home")}
    key = succeed("keys", "create", "k", env=env).stdout.strip()
    flags = ["--port", port, "--grpc-port", grpc_port, "--tls-cert", certificate, "--tls-key", private]
    with subprocess.Popen(
        ["env", f"HAIZEN_HOME={env['HAIZEN_HOME']}", HAIZEN, "serve", *map(str, flags)]
    ) as process:
        try:
            wait_until(lambda: list((tmp_path / "home").glob("servers/*.json")))
            succeed("deploy", f"a={model(tmp_path / 'm', 'x')}", env=env)
            url, trust = f"https://localhost:{port}/predict", ssl.create_default_context(cafile=certificate)
            assert httpx.post(url, json=3, headers=bearer(key), verify=trust).json() == 3
            (tmp_path / "x.json").write_text("4")
            elsewhere = {"HAIZEN_API_KEY": key, "HAIZEN_CA_FILE": str(certificate)}
            assert predictions(url, tmp_path / "x.json", env=elsewhere) == [4]
            with pytest.raises(haizen.HaizenError, match="HAIZEN_CA_FILE"):
                haizen.Client(url, key=key).endpoints()
            credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
            with grpc.secure_channel(f"localhost:{grpc_port}", credentials) as channel:
                _, call = channel.unary_unary(INFER).with_call(
                    infer_request("a"), metadata=[*bearer(key).items()]
                )
                assert dict(call.trailing_metadata())["x-haizen-version"] == "1"
            assert over_grpc(f"127.0.0.1:{grpc_port}", key) == "UNAVAILABLE"
            with pytest.raises(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health/live")
        finally:
            process.kill()


# The real command, which also writes down each route and gRPC method that it is about to answer.
TELLING = """#!{python}
import json, grpc
from haizen.server.transport import listener
from haizen.cli.main import main

def tell(*row):
    with open({told!r}, "a") as file:
        print(json.dumps(row), file=file)

listen, generic = listener.Listener.__init__, grpc.method_handlers_generic_handler

def listen_and_tell(self, where, routes, *rest):
    listen(self, where, routes, *rest)
    for route in routes:
        tell(self.url, route.method, route.path)

def generic_and_tell(service, handlers):
    for name in handlers:
        tell("grpc", service, name)
    return generic(service, handlers)

listener.Listener.__init__, grpc.method_handlers_generic_handler = listen_and_tell, generic_and_tell
main()
"""
OPEN = {
    "/health/live", "/health/ready", "/ping", "/v2/health/live", "/v2/health/ready", "/vertex-health",
    "/healthcheck", "/health",
    "Health/Check", "Health/Watch", "GRPCInferenceService/ServerLive", "GRPCInferenceService/ServerReady",
}  # fmt: skip
CONSOLE_FILE = re.compile(r"GET /(console/.*\.(js|css|svg))?")
MANAGING = re.compile(
    r"\w+ /api/.*|POST /|.*[Rr]epository.*|.*ReloadConfig.*|\w+ /models(/\{name\})?"
    r"|(?!GET .*endpoints/\{id\}$)\w+ /(v1|ui)/projects/.*(?<![pP]redict)"
)


@pytest.fixture
def telling(tmp_path):
    (program := tmp_path / "telling").write_text(
        TELLING.format(python=sys.executable, told=str(tmp_path / "told"))
    )
    program.chmod(0o755)
    return program, lambda: [json.loads(line) for line in (tmp_path / "told").read_text().splitlines()]


def walk(routes, grpc_addresses, headers):
    """Each route's name, and what each of its methods answers."""
    with httpx.Client(headers=headers) as client:
        for place, method, path in routes:
            if place != "grpc":
                for verb in ["GET", "POST", "PUT", "DELETE", "OPTIONS"] if method == "*" else [method]:
                    yield verb, path, client.request(verb, place + re.sub(r"\{.*?\}", "x", path))
                continue
            for address in grpc_addresses:
                with grpc.insecure_channel(address) as channel:
                    call = channel.stream_stream(f"/{method}/{path}")(
                        iter([b""]), metadata=[*headers.items()]
                    )
                    try:
                        code = next(call) is not None and "OK"
                    except grpc.RpcError as error:
                        code = error.code().name
                    if code != "UNIMPLEMENTED":
                        yield "grpc", f"{method.rpartition('.')[2]}/{path}", code


@pytest.mark.parametrize("profile", ["default", "sagemaker", "sagemaker multi-model", "vertex"])
def test_every_route_of_serve_is_guarded_or_on_the_short_list(tmp_path, telling, profile):
    source, home = model(tmp_path / "m", "x"), tmp_path / "home"
    arguments, env = {
        "default": ([source], {}),
        "sagemaker": ([source, "--container"], {}),
        "sagemaker multi-model": ([], {"SAGEMAKER_MULTI_MODEL": "true", "SAGEMAKER_BASE_DIR": str(tmp_path)}),
        "vertex": ([source], {"AIP_HEALTH_ROUTE": "/vertex-health", "AIP_PREDICT_ROUTE": "/vertex-predict"}),
    }[profile]
    with managed(home, *arguments, "--host", "127.0.0.1", env=env, program=telling[0], grpc=True) as server:
        key, routes = server.api.create_key("k")["key"], telling[1]()
        declared = {
            m.name
            for file in ("open_inference", "tensorflow_serving", "vertex")
            for s in POOL.FindFileByName(f"{file}.proto").services_by_name.values()
            for m in s.methods
        }
        assert declared <= {name for place, _, name in routes if place == "grpc"}
        assert len(routes) > 80
        for verb, path, answer in walk(routes, [server.grpc_address], {}):
            is_refused = getattr(answer, "status_code", answer) in (401, 403, "UNAUTHENTICATED")
            assert is_refused != bool(path in OPEN or CONSOLE_FILE.fullmatch(f"{verb} {path}")), path
        for verb, path, answer in walk(routes, [server.grpc_address], bearer(key)):
            is_refused = getattr(answer, "status_code", answer) in (401, 403, "PERMISSION_DENIED")
            assert is_refused == bool(MANAGING.fullmatch(f"{verb} {path}")), (verb, path)


def test_every_route_of_torchserve_is_guarded_but_its_metrics(tmp_path, telling):
    ports = {
        name: free_port()
        for name in ("inference", "management", "metrics", "grpc_inference", "grpc_management")
    }
    (tmp_path / "config.properties").write_text(
        "".join(
            f"{n}_port={p}\n" if "grpc" in n else f"{n}_address=http://127.0.0.1:{p}\n"
            for n, p in ports.items()
        )
    )
    command = [
        "env",
        f"TMPDIR={tmp_path}",
        telling[0],
        "torchserve",
        "--foreground",
        "--ncs",
        "--model-store",
        ".",
    ]
    with subprocess.Popen([*command, "--enable-model-api"], cwd=tmp_path) as process:
        try:
            wait_until((tmp_path / "key_file.json").exists)
            addresses = [f"127.0.0.1:{port}" for name, port in ports.items() if "grpc" in name]
            for address in addresses:
                grpc.channel_ready_future(grpc.insecure_channel(address)).result(30)
            answers = list(
                walk([r for r in telling[1]() if str(ports["metrics"]) not in r[0]], addresses, {})
            )
            assert len(answers) > 100
            for verb, path, answer in answers:
                if verb == "grpc":
                    assert answer == "PERMISSION_DENIED", path
                elif path != "/" and CONSOLE_FILE.fullmatch(f"{verb} {path}"):  # These hold no data.
                    assert answer.status_code == 200, path
                elif answer.status_code == 401:  # haizen's own routes refuse in haizen's form.
                    assert "key_file.json" in answer.text, path
                else:
                    assert "InvalidKey" in answer.text, path
        finally:
            process.kill()
