"""--memory-budget-mb, with models whose sizes and work the test decides."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from managed import managed
from support import error_line, wait_until

from haizen.core.errors import HaizenError

# A bare worker has 25 to 50 MB. With headroom, two of these models fit, and three do not.
BUDGET, SIZE = 560, 170
MODEL = """
import pathlib, time

weights = []
for _ in range({size} // 10):
    weights.append(b"x" * 10_000_000)
    time.sleep(0.01)

def predict(order: str) -> str:
    verb, _, gate = order.partition(" ")
    if verb == "grow":
        weights.append(b"x" * 200_000_000)
    if verb == "nap":
        time.sleep(0.02)
    if verb == "await":
        pathlib.Path(gate + ".{name}").touch()
        while not pathlib.Path(gate).exists():
            time.sleep(0.01)
    return "{name} " + order
"""


def model(folder, name, size=SIZE):
    (file := folder / name / f"{name}.py").parent.mkdir(exist_ok=True)
    file.write_text(MODEL.format(name=name, size=size))
    return file


def ask(server, name, order="say", steps=None):
    assert server.post(order, f"/predict/{name}").text == f"{steps or name} {order}"


def loaded(server):
    return {name for name, state in server.get("/health/ready").json()["models"].items() if state == "ready"}


def held_by_workers(front):
    total = 0
    for child in front.children():
        with contextlib.suppress(psutil.Error):
            total += child.memory_info().rss * ("haizen.runtime.worker" in child.cmdline())
    return total / 1e6


@contextlib.contextmanager
def within_the_budget(server):
    front, seen, is_over = psutil.Process(server.process.pid), [], threading.Event()

    def watch():
        while not is_over.wait(0.05):
            seen.append(held_by_workers(front))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    assert SIZE < max(seen) <= BUDGET


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """a and b are on the command line, and c is declared."""
    folder = tmp_path_factory.mktemp("budget")
    (config := folder / "haizen.yaml").write_text(f"endpoints: {{c: {{source: '{model(folder, 'c')}'}}}}")
    arguments = model(folder, "a"), model(folder, "b"), "--config", config, "--memory-budget-mb", BUDGET
    with managed(folder / "home", *arguments, until="/health/live") as server:
        with within_the_budget(server):
            wait_until(lambda: server.status_of("/health/ready") == 200, seconds=120, lasts=True)
        yield server


def test_the_idlest_gives_way_and_every_view_says_so(server):
    with within_the_budget(server):
        for name in "abac":
            ask(server, name)
    assert loaded(server) == {"a", "c"}
    listed = {each["name"]: each["versions"][0] for each in server.api.endpoints()}
    assert [(listed[name]["state"], listed[name]["workers"]) for name in "ab"] == [("ready", 1), ("idle", 0)]
    assert SIZE < listed["b"]["memory_mb"] < SIZE + 70
    assert server.metric("haizen_evictions_total", endpoint="b") > 0
    assert (
        server.metric("haizen_memory_bytes", endpoint="b")
        == server.metric("haizen_worker_restarts_total")
        == 0
    )
    real = held_by_workers(psutil.Process(server.process.pid))
    assert server.metric("haizen_memory_bytes") / 1e6 == pytest.approx(real, rel=0.05)


def test_work_in_flight_is_never_evicted_and_its_queue_is_not_lost(server, tmp_path):
    order = f"await {tmp_path}/gate"
    with within_the_budget(server), ThreadPoolExecutor(5) as threads:
        replies = [threads.submit(ask, server, name, order) for name in "aabb"]
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        workers, waiting = server.children(), threads.submit(ask, server, "c")
        with pytest.raises(TimeoutError):
            waiting.result(2)
        assert server.metric("haizen_queue_requests", endpoint="c") == 1
        assert server.children() == workers
        (tmp_path / "gate").touch()
        for each in (*replies, waiting):
            each.result()


def test_busy_models_take_turns_with_one_that_waits(server):
    is_over = threading.Event()

    def keep_busy(name):
        while not is_over.is_set():
            ask(server, name, "nap")

    with within_the_budget(server), ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(keep_busy, name) for name in "aaabbb"]
        try:
            wait_until(lambda: loaded(server) == {"a", "b"})
            ask(server, "c")
        finally:
            is_over.set()
        for each in clients:
            each.result()


def test_a_model_that_grows_takes_the_room_of_an_idle_one(server):
    ask(server, "b")
    ask(server, "a", "grow")
    wait_until(lambda: loaded(server) == {"a"})
    for name in "bab":  # Its next stay shows its usual size again.
        ask(server, name)


def test_a_pin_stays_and_what_cannot_fit_beside_it_is_refused(server, tmp_path):
    with within_the_budget(server):
        server.api.deploy("pin", model(tmp_path, "pin"), min_workers=1)
        for name in "ab":
            ask(server, name)
        assert loaded(server) == {"pin", "b"}
        with pytest.raises(HaizenError, match=r"leave too little for [abc], which needs"):
            server.api.deploy("other", model(tmp_path, "other"), min_workers=1)
    with pytest.raises(
        HaizenError, match=r"budget of 560 MB \(--memory-budget-mb\), less the \d+ MB .* for pin"
    ):
        server.api.deploy("huge", model(tmp_path, "huge", 600))
    ask(server, "pin")
    server.api.undeploy("pin")


def test_a_pipeline_comes_and_goes_with_its_steps(server, tmp_path):
    steps = {name: {"source": str(model(tmp_path, name, 110))} for name in ("first", "second")}
    (file := tmp_path / "chain.yaml").write_text(str({"steps": steps}))
    with within_the_budget(server):
        server.api.deploy("chain", file)
        ask(server, "a")
        ask(server, "b")
        assert loaded(server) == {"a", "b"}
        assert len(server.children()) == 2
        ask(server, "chain", steps="second first")
    server.api.undeploy("chain")


def test_a_batch_job_is_within_the_budget_too(server, tmp_path):
    (tmp_path / "in.jsonl").write_text('"say"\n' * 3)
    with within_the_budget(server):
        job = server.api.start_job("c", tmp_path / "in.jsonl", tmp_path / "out.jsonl")
        assert server.api.wait_for_job(job["id"])["state"] == "succeeded"
    assert (tmp_path / "out.jsonl").read_text().count("c say") == 3


def test_a_model_over_the_whole_budget_ends_the_start(tmp_path):
    line = error_line("serve", model(tmp_path, "a"), "--memory-budget-mb", 100, "--port", 0)
    assert "a cannot start" in line
    assert "the memory budget of 100 MB (--memory-budget-mb)" in line
