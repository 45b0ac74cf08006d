"""A head and three nodes, none of which can see the fronts' files."""

import contextlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from checked_load import MODEL, checked_load, nodes_among
from managed import managed, model
from models import doubler
from ray_nodes import ADDRESS, Cluster
from scenario_steps import step
from support import HAIZEN, is_gone, wait_until

work, database = Path(sys.argv[1]), sys.argv[2]
os.environ["HAIZEN_HOME"] = str(work / "home")

WHERE = """
    import os, pinned

    def predict(x: int):
        names = "NODE", "CUDA_VISIBLE_DEVICES", "HAIZEN_RESERVED_CORES", "RAY_AUTH_TOKEN"
        assert os.path.exists("requirements.txt")
        return [pinned.__version__, *map(os.environ.get, names)]
"""
RECORDS = """
    import os, time
    import haizen

    def predict(x: int):
        time.sleep(0.02)
        if x == 5:
            raise haizen.BadInput("not five")
        if x == 7:
            os._exit(3)
        return [2 * x, os.environ["NODE"]]
"""


@step
def each_node_checks_the_build_for_its_own_cpu(server, nodes):
    server.api.deploy("graph", doubler(work / "graph.onnx"), min_workers=3)
    assert [len(node.workers()) for node in nodes] == [1, 1, 1]
    rechecked = {line.split()[2] for line in server.log.splitlines() if "checked and timed again" in line}
    assert rechecked == {f"{nodes[1].host}:"}
    assert server.answer(json={"instances": [[1, 2]]}, path="/v1/models/graph:predict") == {
        "predictions": [[2, 4]]
    }
    server.api.undeploy("graph")


@step
def resources_choose_the_node_and_packages_follow(server, nodes):
    file = model(work / "where", WHERE)
    with zipfile.ZipFile(file.with_name("pinned-1.0-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("pinned.py", "__version__ = '1.0'")
        wheel.writestr("pinned-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: pinned\nVersion: 1.0\n")
        wheel.writestr("pinned-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("pinned-1.0.dist-info/RECORD", "")
    file.with_name("requirements.txt").write_text("--no-index\n./pinned-1.0-py3-none-any.whl\n")
    server.api.deploy("where", file, resources={"GPU": 1, "CPU": 1})
    assert server.answer(json=1, path="/predict/where") == ["1.0", "3", "0", "1", None]
    server.api.deploy("where", file, resources={"camera": 1})
    assert server.answer(json=1, path="/predict/where") == ["1.0", "1", "", None, None]
    server.api.undeploy("where")
    wait_until(lambda: not any(node.workers() for node in nodes))


@step
def a_job_keeps_its_order_and_resumes():
    (work / "in.jsonl").write_text("".join(f"{x}\n" for x in range(500)))
    command = [HAIZEN, "batch", model(work / "records", RECORDS), work / "in.jsonl", "-o", work / "out.jsonl"]
    command += ["--ray", ADDRESS, "--workers", "2"]
    with subprocess.Popen(command) as first:
        try:
            wait_until(lambda: first.poll() is not None or saved() > 20, 180)
            assert first.poll() is None
        finally:
            first.kill()
    second = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert second.returncode == 0, second.stderr
    assert "resuming after" in second.stderr
    assert "records: 500, bad: 2" in second.stderr
    lines = [json.loads(line) for line in (work / "out.jsonl").read_text().splitlines()]
    assert [each["prediction"][0] for each in lines if "prediction" in each] == [
        2 * x for x in range(500) if x not in (5, 7)
    ]
    assert "not five" in str(lines[5]["error"])
    assert "exited with status 3" in str(lines[7]["error"])
    assert len({each["prediction"][1] for each in lines if "prediction" in each}) >= 2


def saved():
    mark = work / ".out.jsonl.haizen-job"
    return json.loads(mark.read_text())["done"] if mark.exists() else 0


@contextlib.contextmanager
def front(name):
    with managed(work / name, "--ray", ADDRESS, env={"HAIZEN_STATE": database}) as server:
        try:
            yield server
        except BaseException:
            print(server.log)
            raise


@step
def a_front_outlives_another(first, second, nodes):
    wait_until(lambda: on(nodes) == 4)
    started = first.children()
    with checked_load(f"{second.url}/predict/twice", clients=1) as exchanges:
        first.process.kill()
        wait_until(lambda: all(map(is_gone, started)) and on(nodes) == 2 and len(exchanges) > 5)
    assert all(each.is_right for each in exchanges)


@step
def requests_outlive_a_node_that_is_killed_and_one_that_is_cut_off(server, nodes):
    with checked_load(f"{server.url}/predict/twice") as exchanges:
        wait_until(
            lambda: nodes_among(exchanges[-60:]) == {"1", "2", "3"}, 90
        )  # The queue asked for the third.
        nodes[0].kill()
        wait_until(
            lambda: f"was lost with its Ray actor on {nodes[0].host}" in server.log or "silent" in server.log
        )
        wait_until(lambda: on(nodes[1:]) == 3, 90)
        stranded = nodes[1].workers()
        nodes[1].cut_off()
        wait_until(lambda: f"its node {nodes[1].host} was silent" in server.log)
        wait_until(lambda: on(nodes[2:]) == 3, 90)
        count = len(exchanges)
        wait_until(lambda: len(exchanges) > count + 60)
    assert [each for each in exchanges if not each.is_right] == []
    assert nodes_among(exchanges[-30:]) == {"3"}
    wait_until(lambda: all(map(is_gone, stranded)), 60)


def on(nodes):
    return sum(len(node.workers()) for node in nodes)


with Cluster(hidden=work) as cluster:
    nodes = [
        cluster.add('--resources={"camera": 1}'),
        cluster.add(ONEDNN_MAX_CPU_ISA="AVX2"),  # So it computes as another CPU would.
        cluster.add("--num-gpus=1"),
    ]
    a_job_keeps_its_order_and_resumes()
    with front("first") as first:
        each_node_checks_the_build_for_its_own_cpu(first, nodes)
        resources_choose_the_node_and_packages_follow(first, nodes)
        first.api.deploy("twice", model(work / "twice", MODEL), min_workers=2, max_workers=3)
        with front("second") as second:
            a_front_outlives_another(first, second, nodes)
            requests_outlive_a_node_that_is_killed_and_one_that_is_cut_off(second, nodes)
    wait_until(lambda: not nodes[2].workers())
