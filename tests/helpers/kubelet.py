"""Run a manifest's container as a kubelet would, in a mount namespace, with this Python's packages."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from managed import need_namespaces
from support import ROOT, wait_until

NAMESPACE, POD_ADDRESS = "shop", "10.42.0.7"
_OWN_FOLDERS = ("opt", "mnt", "run", "tmp")  # The last holds the others.


def expanded(text, env):
    """$$ is $, and a reference to no variable stays."""
    return re.sub(r"\$(?:\$|\(([^)]*)\))", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


def environment_of(container, secrets):
    env = {}
    for source in container.get("envFrom", []):
        env |= secrets[source["secretRef"]["name"]]
    for each in container["env"]:
        match each:
            case {"value": value}:
                env[each["name"]] = expanded(value, env)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                env[each["name"]] = secrets[name][key]
            case _:
                assert each["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.namespace"}}
                env[each["name"]] = NAMESPACE
    return env


def lay_out(root, context):
    """The files of the image that this build context gives. Returns its entry point and its variables."""
    for folder in (*_OWN_FOLDERS, "opt/haizen"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "opt/haizen/venv").symlink_to(sys.prefix)
    steps = [line.split(" ", 1) for line in (context / "Dockerfile").read_text().splitlines()]
    for source, target in (rest.split() for verb, rest in steps if verb == "COPY" and rest.count(" ") == 1):
        copy = shutil.copytree if (context / source).is_dir() else shutil.copy
        copy(context / source, root / target[1:])
    variables = dict(steps)["ENV"].replace("$PATH", "/usr/bin:/bin").split()
    return json.loads(dict(steps)["ENTRYPOINT"]), dict(each.split("=") for each in variables)


class Pod:
    def __init__(self, container, process, log):
        self._container, self.process, self._log = container, process, log
        self.port = container["ports"][0]["containerPort"]
        # A kubelet checks no certificate, and keeps no connection.
        self._client = httpx.Client(verify=False, timeout=60, headers={"Connection": "close"})

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def passes(self, name):
        assert self.process.poll() is None, self.log
        probe = self._container[name]
        get, headers = (
            probe["httpGet"],
            {"Host": f"{POD_ADDRESS}:{self.port}", "User-Agent": "kube-probe/1.33"},
        )
        url = f"{get['scheme'].lower()}://127.0.0.1:{get['port']}{get['path']}"
        with contextlib.suppress(httpx.TransportError):
            return 200 <= self._client.get(url, headers=headers).status_code < 400
        return False

    def post(self, path, value, host, key=None):
        scheme = self._container["readinessProbe"]["httpGet"]["scheme"].lower()
        headers = {"Host": host} | ({"Authorization": f"Bearer {key}"} if key else {})
        return self._client.post(f"{scheme}://127.0.0.1:{self.port}{path}", json=value, headers=headers)


@contextlib.contextmanager
def running(pod, container, root, context, secrets):
    """Until it is live. `root` holds the files that it sees in /opt, /mnt, /run and /tmp."""
    need_namespaces()
    entry_point, env = lay_out(root, context)
    env |= {"HAIZEN_QUICK_TIMING": "1"} | environment_of(container, secrets)
    volumes = {each["name"]: each for each in pod["volumes"]}
    for mount in container["volumeMounts"]:
        (folder := root / mount["mountPath"][1:]).mkdir(parents=True, exist_ok=True)
        if secret := volumes[mount["name"]].get("secret"):
            for name, text in secrets[secret["secretName"]].items():
                (folder / name).write_text(text)
    steps = []
    for ours in {ROOT, Path(sys.prefix), Path(sys.base_prefix)}:
        if ours.parts[1] in _OWN_FOLDERS:
            (inside := root.joinpath(*ours.parts[1:])).mkdir(parents=True, exist_ok=True)
            steps += [["mount", "--rbind", ours, inside]]
    steps += [["mount", "--rbind", root / folder, f"/{folder}"] for folder in _OWN_FOLDERS]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    steps += [["mount", "-o", "remount,bind,ro", folder] for folder in ("/", "/opt", "/mnt", "/run")]
    user = pod["securityContext"]["runAsUser"]
    words = [*container.get("command", entry_point), *(expanded(each, env) for each in container["args"])]
    steps += [["cd", container["workingDir"]], ["exec", "unshare", f"--map-user={user}", *words]]
    script = "; ".join(shlex.join(map(str, step)) for step in steps)
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(["unshare", "-rm", "sh", "-ec", script], env=env, stdout=log, stderr=log) as process,
    ):
        try:
            started = Pod(container, process, log)
            wait_until(lambda: started.passes("livenessProbe"), 120, lasts=True)
            yield started
            assert "Traceback" not in started.log
        finally:
            process.kill()
