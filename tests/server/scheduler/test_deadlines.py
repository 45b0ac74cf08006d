"""Users' code gets its request's deadline, each version can have its own, and what hung never runs again."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from managed import managed, model
from support import message_of

from haizen.app.build import build_server
from haizen.core.errors import WorkerLost
from haizen.core.messages import JSON_TYPE, Request
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.server.scheduler.config import ServerConfig
from haizen.server.scheduler.deadlines import times_for

SLEEPER = """
    import re, time, haizen

    @haizen.options(concurrency=4)
    def predict(seconds: float):
        with open({log!r}, "a") as log:
            print(seconds, file=log)
        if seconds < 0:
            re.match("(a+)+$", "a" * 99 + "b")  # It never lets go of the interpreter.
        time.sleep(seconds)
        return seconds
"""
CODE, GRAPH = Launch("", {}, is_user_code=True), Launch("", {})
ARCHIVE = Launch("", {}, is_user_code=True, hang_timeout=300, hang_setting="responseTimeout")
FLAG = Limits(hang_timeout=30, hang_setting="--hang-timeout")


@pytest.mark.parametrize(
    ("launch", "limits", "own", "expected"),
    [
        (CODE, Limits(), None, (120, 120)),
        (CODE, Limits(timeout=600), None, (600, 600)),
        (CODE, Limits(timeout=2), None, (2, 30)),
        (CODE, FLAG, None, (120, 30)),
        (GRAPH, Limits(), None, (120, 30)),
        (GRAPH, Limits(timeout=900), 900, (900, 900)),
        (ARCHIVE, FLAG, None, (300, 300)),
        (ARCHIVE, Limits(timeout=5), 5, (5, 300)),
    ],
)
def test_the_time_for_a_request_and_for_one_run(launch, limits, own, expected):
    assert times_for(launch, limits, own)[:2] == expected


def with_a_sleeper(tmp_path, limits, test):
    """Returns the sleeps that its function began."""
    file = model(tmp_path, SLEEPER.format(log=str(tmp_path / "calls")))

    async def main():
        server = build_server(ServerConfig(limits))
        deployment = server.add("m").deployment
        try:
            await server.start_workers(
                deployment, await server.prepare(CompileOrder("m", ModelSpec(source=str(file)))), None
            )
            await test(lambda seconds: deployment.submit(Request(b"%r" % seconds, [JSON_TYPE]), 60).result)
        finally:
            await server.stop()

    uvloop.run(main())
    return list(map(float, (tmp_path / "calls").read_text().split()))


def test_a_function_may_run_for_longer_than_the_default_for_a_hang(tmp_path):
    async def test(ask):
        assert float((await ask(1.5)).body) == 1.5

    assert with_a_sleeper(tmp_path, Limits(hang_timeout=0.2), test) == [1.5]


@pytest.mark.parametrize("endless", [1000, -1])
def test_a_request_that_hung_is_not_run_again_but_one_beside_it_is(tmp_path, endless):
    async def test(ask):
        hung = ask(endless)
        await asyncio.sleep(1.7)
        beside = ask(1.2)
        with pytest.raises(WorkerLost, match=r"for 2 s \(--hang-timeout\)"):
            await hung
        assert float((await beside).body) == 1.2

    limits = Limits(hang_timeout=2, hang_setting="--hang-timeout")
    assert with_a_sleeper(tmp_path, limits, test).count(endless) == 1


def test_each_version_has_its_own_timeout(tmp_path):
    file = model(tmp_path / "m", SLEEPER.format(log=str(tmp_path / "calls")))
    (tmp_path / "haizen.yaml").write_text("endpoints: {hasty: {source: m/model.py, timeout: 0.25}}")
    flags = "--timeout", 0.5, "--hang-timeout", 1, "--config", tmp_path / "haizen.yaml"
    with managed(tmp_path / "home", f"usual={file}", *flags) as server, ThreadPoolExecutor() as pool:
        server.run("deploy", f"patient={file}", "--timeout", 30)
        paths = "/predict/hasty", "/predict/usual", "/predict/patient", "/endpoints/patient/invocations"
        hasty, usual, *patient = pool.map(lambda path: server.post(json=2, path=path), paths)
        assert "within 0.25 s" in message_of(hasty, 504)
        assert "within 0.5 s" in message_of(usual, 504)
        assert [(each.status_code, each.json()) for each in patient] == [(200, 2)] * 2
