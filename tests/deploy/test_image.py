"""`haizen image`. No Docker engine is needed: its steps run in a mount namespace whose /opt is empty."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest
from managed import model, need_namespaces
from pictures import saved
from PIL import Image
from support import error_line, free_port, predictions, succeed, wait_until


def steps_of(context):
    lines = (context / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines]


@pytest.mark.slow
def test_its_steps_build_an_image_that_meets_both_contracts(classifier, tmp_path):
    need_namespaces()
    context, root = tmp_path / "context", tmp_path / "root"
    succeed("image", classifier, "-o", context)
    steps = steps_of(context)
    for folder in ("opt", "tmp"):
        (root / folder).mkdir(parents=True)
    # This machine's pip settings may name folders under /opt, which the image would not have either.
    building = {
        k: v for k, v in os.environ.items() if k.startswith(("PIP_", "SSL_")) or k.lower().endswith("_proxy")
    }
    building["PATH"] = f"{Path(sys.executable).resolve().parent}:/usr/bin:/bin"

    def inside(script):
        return ["unshare", "-rm", "sh", "-ec", f"mount --bind {root}/opt /opt; {script}"]

    for verb, rest in steps:
        if verb == "COPY":
            *sources, target = rest.split()
            rest = f"mkdir -p $(dirname {target}x) && cp -r {' '.join(sources)} {target}"
        if verb in ("COPY", "RUN"):
            subprocess.run(inside(rest), cwd=context, env=building, check=True, capture_output=True)
    assert not list(root.glob("opt/haizen/venv/lib/*/site-packages/torch"))

    given = dict(steps)
    user, photo = given["USER"].partition(":")[0], saved(Image.new("RGB", (90, 70), "teal"))
    (tmp_path / "photo.jpg").write_bytes(photo)
    (expected,) = predictions(classifier, tmp_path / "photo.jpg")
    vertex = {"AIP_HEALTH_ROUTE": "/healthcheck", "AIP_PREDICT_ROUTE": "/paint"}
    instances = json.dumps({"instances": [{"b64": base64.b64encode(photo).decode()}]})
    for arguments, variable, env, health, path, body in (
        (["serve"], "SAGEMAKER_BIND_TO_PORT", {}, "/ping", "/invocations", photo),
        ([], "AIP_HTTP_PORT", vertex, "/healthcheck", "/paint", instances),
    ):
        url = f"http://127.0.0.1:{(port := free_port())}"
        env = (
            env
            | dict(each.split("=") for each in given["ENV"].split())
            | {variable: str(port), "PATH": "/usr/bin:/bin"}
        )
        entry = shlex.join([*json.loads(given["ENTRYPOINT"]), *arguments, "--host", "127.0.0.1"])
        mounts = f"mount -o remount,bind,ro /opt; mount --bind {root}/tmp /tmp"
        script = f"{mounts}; exec unshare --map-user={user} {entry}"
        with subprocess.Popen(inside(script), env=env, cwd="/") as process:

            def is_healthy(url=url + health, process=process):
                assert process.poll() is None
                try:
                    return httpx.get(url).status_code == 200
                except httpx.TransportError:
                    return False

            try:
                wait_until(is_healthy, 120)
                answer = httpx.post(url + path, content=body).json()
                answer = answer["predictions"][0] if "predictions" in answer else answer
                assert [each["label"] for each in answer] == [each["label"] for each in expected]
                process.terminate()
                assert process.wait(25) == 0
            finally:
                process.kill()
    assert int(user) > 0


def test_a_programs_context_has_its_files_and_no_path_of_this_machine(tmp_path):
    folder = model(tmp_path / "app", "import torch\ndef main(): ...", "app.py").parent
    (folder / "requirements.txt").write_text("flask\nnumpy<3\n")
    (folder / ".env").write_text("SECRET=1")
    for _ in range(2):  # The second run must not copy the first one's context.
        succeed("image", folder, "--command", "python 'a b.py'", "--env", "A=$(x) 'y'", "-o", folder / "out")
    context = folder / "out"
    assert sorted(path.name for path in (context / "model/files").iterdir()) == ["app.py", "requirements.txt"]
    assert re.search(r"haizen-[\d.]+-py3-none-any.whl\[torch\]", dict(steps_of(context))["RUN"])
    assert "numpy" not in (context / "constraints.txt").read_text()
    words = shlex.split((context / "entrypoint").read_text().splitlines()[-1])
    assert words[4:] == ["app=/opt/haizen/model/files", "--command=python 'a b.py'", "$@"]
    assert all(
        str(tmp_path).encode() not in path.read_bytes() for path in context.rglob("*") if path.is_file()
    )
    assert "haizen/cli/main.py" in zipfile.ZipFile(next(context.glob("*.whl"))).namelist()
    assert "will not be overwritten" in error_line("image", folder / "app.py", "-o", folder)
