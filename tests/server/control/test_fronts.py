"""Several fronts, each with a home of its own, and their state in a real PostgreSQL."""

import asyncio
import contextlib
import json
import os
import random
import secrets
import shutil
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from managed import ask, managed, model, under_load, weights
from postgres import PASSWORD, Cable, Postgres
from support import error_line, message_of, serve, succeed, wait_until

import haizen
from haizen.server.state.opening import opened_state

KEY = "sesame"
MANAGER = {"authorization": f"Bearer {KEY}"}
VERTEX = "/v1/projects/p/locations/l"
# It waits at a record of 30 for as long as the file that GATE names is there, and notes who ran what.
GATED = """
    import os, time

    def predict(x: int):
        with open(os.environ["GATE"] + ".seen", "a") as seen:
            print(os.environ["FRONT"], x, file=seen)
        while x == 30 and os.path.exists(os.environ["GATE"]):
            time.sleep(0.05)
        return -x
"""


class Cluster:
    def __init__(self, server, folder, stack):
        self.server, self._folder, self._stack = server, folder, stack
        self.name = f"d{secrets.token_hex(4)}"
        server.rows(f"CREATE DATABASE {self.name}")
        self.url = server.url(self.name)

    def rows(self, statement, *values):
        return self.server.rows(statement, *values, database=self.name)

    def front(self, name, *arguments, through=None, home=None):
        home, url = (
            home or self._folder / f"home-{name}",
            self.server.url(self.name, through and through.port),
        )
        env = {"HAIZEN_HOME": str(home), "HAIZEN_STATE": url, "HAIZEN_API_KEY": KEY, "FRONT": name}
        front = self._stack.enter_context(serve(*arguments, env=env))
        front.name, front.home, front.api = name, home, haizen.Client(front.url, key=KEY)
        self._stack.callback(lambda: assert_no_password(front.log))
        return front

    def fronts(self, names, *arguments, **options):
        return at_once(*(lambda name=name: self.front(name, *arguments, **options) for name in names))

    def cable(self):
        return self._stack.enter_context(Cable(self.server.port))


def assert_no_password(text):
    assert not any(part in text for part in ("s3cret", "of/the", "of%2Fthe")), text


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [each.result() for each in [pool.submit(call) for call in calls]]


def soon(condition):
    return wait_until(condition, 90, lasts=True)


def answers(front, name, count=1):
    """The statuses and bodies of that many requests."""
    replies = [front.post(json=1, path=f"/predict/{name}") for _ in range(count)]
    return {reply.json() if reply.status_code == 200 else str(reply.status_code) for reply in replies}


def wait_for(front, name, *expected):
    soon(lambda: answers(front, name, 4 * len(expected)) == set(expected))


def sagemaker(front, operation, **given):
    return front.post(json=given, path="/", headers=MANAGER | {"x-amz-target": f"SageMaker.{operation}"})


def vertex(front, path, **given):
    return front.client.request("POST" if given else "GET", path, json=given or None, headers=MANAGER)


@pytest.fixture(scope="module")
def database():
    with Postgres() as running:
        yield running


@pytest.fixture
def cluster(database, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster(database, tmp_path, stack)


@pytest.fixture(scope="module")
def pair(database, tmp_path_factory):
    """They start at once, on an empty database."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(database, tmp_path_factory.mktemp("pair"), stack)
        yield cluster, *cluster.fronts("ab")


def test_changes_through_either_front_reach_both_and_no_request_fails(pair, tmp_path):
    cluster, a, b = pair
    heavy = "import pathlib, zlib\nW = pathlib.Path(__file__).with_name('w.bin').read_bytes()\n"
    first = model(tmp_path / "1", heavy + "def predict(x): return zlib.crc32(W)")
    first.with_name("w.bin").write_bytes(random.Random(0).randbytes(3_500_000))
    a.api.deploy("m", first)
    shutil.rmtree(first.parent)
    crc = ask(a, "m")[1]
    wait_for(b, "m", crc)
    assert cluster.rows("SELECT count(*) FROM haizen_chunks")[0][0] >= 4

    with under_load(f"{b.url}/predict/m", clients=1) as seen:
        environment = "import os\ndef predict(x): return os.environ.get('HAIZEN_STATE', 'unset')"
        a.api.deploy("m", model(tmp_path / "2", environment), weight=50, sticky="X-User")
        wait_for(b, "m", crc, "unset")
        chosen = [[ask(each, "m", **{"X-User": str(n)})[0] for n in range(40)] for each in (a, b)]
        assert chosen[0] == chosen[1] and set(chosen[0]) == {1, 2}
        b.api.traffic("m", {1: 100}, shadow={2: 100})
        soon(lambda: ask(a, "m") and (a.api.endpoint("m")["shadow"] or {}).get("disagreed"))
        a.api.rollback("m")
        soon(lambda: weights(b.api.endpoint("m")) == {1: 100})
    assert {status for status, _, _ in seen} == {200}

    b.api.undeploy("m")
    wait_for(a, "m", "404")
    soon(lambda: not cluster.rows("TABLE haizen_copies") and not cluster.rows("TABLE haizen_chunks"))
    soon(lambda: not [each for front in (a, b) for each in front.home.glob("state/fronts/1/*")])
    assert not (a.home / "state/state.db").exists()


def test_concurrent_changes_are_all_kept(pair, tmp_path):
    _, a, b = pair
    files = [model(tmp_path / str(n), str(n)) for n in (10, 20)]
    made = at_once(lambda: a.api.deploy("both", files[0]), lambda: b.api.deploy("both", files[1]))
    assert sorted(each["deployed"] for each in made) == [1, 2]
    for front in (a, b):
        wait_for(front, "both", 10 if made[0]["deployed"] == 2 else 20)
    a.api.traffic("both", {1: 50, 2: 50})
    wait_for(b, "both", 10, 20)
    for n in range(1, 9):
        at_once(
            lambda n=n: a.api.traffic("both", {1: n, 2: 100 - n}),
            lambda n=n: b.api.traffic("both", sticky=f"X-{n}"),
        )
        wanted = {1: n, 2: 100 - n}, f"X-{n}"
        soon(lambda w=wanted: all((weights(e := f.api.endpoint("both")), e["sticky"]) == w for f in (a, b)))
    a.api.undeploy("both")


def test_a_download_that_is_cancelled_while_it_unpacks_leaves_no_half_of_a_copy(
    cluster, tmp_path, monkeypatch
):
    """A front cancels a version's start when a newer one takes its traffic, and may need it again later."""
    from haizen.artifacts.snapshots import store as snapshots
    from haizen.artifacts.snapshots.take import snapshot_files
    from haizen.core.model_spec import ModelSpec
    from haizen.server.state.postgres import transfer

    source = model(tmp_path / "own", "1")
    snapshot_files(ModelSpec(source=str(source)).order("m"), tmp_path / "copy", "light")
    (tmp_path / "front").mkdir()
    unpacked, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(snapshots, "sync_tree", lambda folder: (unpacked.set(), may_go_on.wait(60)))

    async def cancel_one():
        async with opened_state(cluster.url) as state:
            await transfer.upload(state.database, tmp_path / "copy")
            store = snapshots.SnapshotStore(tmp_path / "front")
            download = asyncio.create_task(transfer.download(state.database, store, "copy"))
            assert await asyncio.to_thread(unpacked.wait, 60)
            for _ in range(3):
                download.cancel()
                await asyncio.sleep(0.01)
            may_go_on.set()
            await asyncio.wait([download])
            assert download.cancelled()

    asyncio.run(cancel_one())
    assert [each.name for each in (tmp_path / "front").iterdir()] == ["copy"]
    assert [each.read_text() for each in (tmp_path / "front").rglob("model.py")] == [source.read_text()]


def test_a_front_that_cannot_start_a_version_goes_on_and_a_canary_rolls_back_on_all(pair, tmp_path):
    _, a, b = pair
    b.expects_tracebacks = a.expects_tracebacks = True
    a.api.deploy("picky", model(tmp_path / "1", "1"))
    wait_for(b, "picky", 1)
    (tmp_path / "a").touch()
    picky = f"import os\nopen({str(tmp_path)!r} + '/' + os.environ['FRONT'])\ndef predict(x): return 2"
    a.api.deploy("picky", model(tmp_path / "2", picky))
    soon(lambda: "warning: picky: this front goes on with what it had" in b.log)
    assert (ask(a, "picky"), ask(b, "picky"), b.status_of("/health/ready")) == ((2, 2), (1, 1), 200)
    assert "No such file" in b.api.endpoint("picky")["versions"][1]["error"]
    (tmp_path / "b").touch()
    wait_for(b, "picky", 2)

    a.api.deploy("picky", model(tmp_path / "3", "1 / 0"), weight=50, rollback_on_errors=10, judge_after=3)
    soon(lambda: answers(b, "picky") and "version 3 rolled itself back" in a.api.endpoint("picky")["note"])
    assert answers(a, "picky", 10) == {2}
    b.api.undeploy("picky")


def test_a_shadow_that_is_slow_to_start_holds_up_no_weights(pair, tmp_path):
    _, a, b = pair
    for number in (1, 2):
        a.api.deploy("held", model(tmp_path / str(number), str(number)), weight=100 / number)
    wait_for(b, "held", 1, 2)
    stuck_on_b = "import os, time\ntime.sleep(600 * (os.environ['FRONT'] == 'b'))\ndef predict(x): return 3"
    a.api.deploy("held", model(tmp_path / "3", stuck_on_b), shadow=100)
    a.api.traffic("held", {1: 100, 2: 0})
    soon(lambda: answers(b, "held", 30) == {1})
    a.api.undeploy("held")


def test_a_job_on_the_command_lines_model_can_run_again_once_its_copy_is_swept(cluster, tmp_path):
    a = cluster.front("a", f"own={model(tmp_path / 'own', '-x')}")
    (tmp_path / "in.jsonl").write_text("1\n")
    for output in ("first.jsonl", "second.jsonl"):
        job = a.api.start_job("own", tmp_path / "in.jsonl", tmp_path / output)
        assert a.api.wait_for_job(job["id"])["state"] == "succeeded"
        cluster.rows("DELETE FROM haizen_copies")  # As another front would, since no record names it.


def test_a_front_leaves_a_job_whose_model_differs_there(tmp_path):
    from haizen.core.model_spec import (
        ModelSpec,
    )
    from haizen.core.specs import BatchOptions
    from haizen.server.control.shared.jobs import _contents_of, _has_its_files
    from haizen.server.state.records import JobRecord, Snapshot

    spec = ModelSpec(source=str(model(tmp_path, "1")))
    job = JobRecord(
        "id", "m", Snapshot("", spec, None, _contents_of(spec)), BatchOptions(input=str(tmp_path))
    )
    assert _has_its_files(job)
    model(tmp_path, "2")
    assert not _has_its_files(job)


def test_a_sweep_spares_a_deploy_on_its_way_and_a_corrupt_copy_is_refused(pair, tmp_path):
    cluster, a, b = pair
    soon(lambda: not cluster.rows("TABLE haizen_copies"))
    (gate := tmp_path / "gate").touch()
    slow = f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.05)\ndef predict(x): return 7"
    with ThreadPoolExecutor(1) as pool:
        try:
            deploying = pool.submit(a.api.deploy, "slow", model(tmp_path / "slow", slow))
            (held,) = soon(lambda: cluster.rows("SELECT id FROM haizen_copies WHERE sha256 IS NOT NULL"))
            b.api.deploy("brief", model(tmp_path / "brief", "0"))
            b.api.undeploy("brief")
            soon(lambda: cluster.rows("SELECT DISTINCT copy FROM haizen_chunks") == [held])
            flip = "UPDATE haizen_chunks SET data = set_byte(data, 600, 255 - get_byte(data, 600))"
            cluster.rows(flip)
        finally:
            gate.unlink()
        deploying.result()
    soon(lambda: "is corrupt: its checksum differs" in b.log)
    assert (answers(b, "slow"), b.status_of("/health/ready")) == ({"503"}, 200)
    cluster.rows(flip)
    wait_for(b, "slow", 7)
    a.api.undeploy("slow")


def test_the_clouds_apis_span_the_fronts(pair, tmp_path):
    _, a, b = pair
    file = str(model(tmp_path / "m", "5"))
    made = at_once(
        *(
            lambda front=front: sagemaker(
                front, "CreateModel", ModelName="m", PrimaryContainer={"ModelDataUrl": file}
            )
            for front in (a, b)
        )
    )
    assert sorted(each.status_code for each in made) == [200, 400]
    variants = [{"VariantName": "v", "ModelName": "m"}]
    assert sagemaker(
        b, "CreateEndpointConfig", EndpointConfigName="c", ProductionVariants=variants
    ).is_success
    assert sagemaker(a, "CreateEndpoint", EndpointName="aws", EndpointConfigName="c").is_success
    assert (
        "already existing" in sagemaker(b, "CreateEndpoint", EndpointName="aws", EndpointConfigName="c").text
    )
    soon(lambda: "InService" in sagemaker(b, "DescribeEndpoint", EndpointName="aws").text)
    assert ask(b, "aws") == (1, 5)
    assert sagemaker(b, "DeleteEndpoint", EndpointName="aws").is_success
    wait_for(a, "aws", "404")

    uploaded = vertex(a, f"{VERTEX}/models:upload", model={"displayName": "m", "artifactUri": file}).json()
    assert vertex(a, f"{VERTEX}/endpoints?endpointId=gcp", displayName="e").is_success
    requested = {"model": uploaded["response"]["model"]}
    operation = vertex(b, f"{VERTEX}/endpoints/gcp:deployModel", deployedModel=requested).json()["name"]
    soon(lambda: vertex(a, f"/v1/{operation}").json()["done"])
    assert vertex(a, f"/v1/{operation}").json()["response"]["deployedModel"]["id"] == "1"
    wait_for(a, "gcp", 5)
    a.api.undeploy("gcp")


def test_fronts_with_one_command_agree_and_go_on_with_the_work_of_one_that_is_killed(cluster, tmp_path):
    (gate := tmp_path / "gate").touch()
    own, listed = model(tmp_path / "own", "1"), model(tmp_path / "listed", GATED)
    declared = {"m": {"source": str(listed), "env": {"GATE": str(gate)}}}
    (config := tmp_path / "haizen.yaml").write_text(json.dumps({"endpoints": declared}))
    command = f"own={own}", "--config", config
    a, b = cluster.fronts("ab", *command, home=tmp_path / "one-home")
    assert ask(a, "m") == ask(b, "m") == (1, -1)
    a.api.deploy("own", model(tmp_path / "next", "3"))
    wait_for(b, "own", 3)
    (tmp_path / "in.jsonl").write_text("".join(f"{n}\n" for n in range(60)))

    def reached_the_gate():
        seen = tmp_path / "gate.seen"
        return (
            [line[0] for line in seen.read_text().splitlines() if line[2:] == "30"] if seen.exists() else []
        )

    job = a.api.start_job("m", tmp_path / "in.jsonl", tmp_path / "out.jsonl")["id"]
    soon(lambda: reached_the_gate() and b.api.job(job)["state"] == "running")
    (runner,) = reached_the_gate()
    runner, other = (a, b) if runner == "a" else (b, a)
    assert other.api.cancel_job(job)["state"] == "cancelled"
    soon(lambda: not cluster.rows("TABLE haizen_leases"))
    other.api.resume_job(job)
    soon(lambda: len(reached_the_gate()) == 2)
    victim, survivor = (a, b) if reached_the_gate()[1] == "a" else (b, a)

    slow = f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.05)\ndef predict(x): return 7"
    container = {"ModelDataUrl": str(model(tmp_path / "slow", slow))}
    sagemaker(victim, "CreateModel", ModelName="m", PrimaryContainer=container)
    variants = [{"VariantName": "v", "ModelName": "m"}]
    sagemaker(victim, "CreateEndpointConfig", EndpointConfigName="c", ProductionVariants=variants)
    assert sagemaker(victim, "CreateEndpoint", EndpointName="aws", EndpointConfigName="c").is_success
    soon(lambda: len(cluster.rows("TABLE haizen_leases")) == 2)
    victim.process.kill()
    victim.process.wait()
    gate.unlink()

    assert ask(survivor, "m") == (1, -1)
    survivor.api.traffic("m", sticky="X-User")
    soon(lambda: survivor.api.job(job)["ended"])
    assert [survivor.api.job(job)[key] for key in ("state", "done")] == ["succeeded", 60]
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == [-n for n in range(60)]
    assert reached_the_gate()[2:] == [survivor.name]
    wait_for(survivor, "aws", 7)
    survivor.api.undeploy("aws")

    for file in (own, listed):  # As they would be on another machine.
        os.utime(file, (1, 1))
    late = cluster.front("c", *command)
    assert (ask(late, "own"), ask(late, "m")) == ((2, 3), (1, -1))


def test_fronts_that_moved_from_sqlite_outlast_the_database_and_catch_up(cluster, tmp_path):
    with managed(tmp_path / "old") as alone:
        alone.api.deploy("m", model(tmp_path / "1", "1"))
    cable = cluster.cable()
    a = cluster.front("a", "--import-state", home=alone.home)
    b = cluster.front("b", "--import-state", through=cable)
    assert ask(a, "m") == ask(b, "m") == (1, 1) and "nothing is imported" in b.log
    assert "state was moved to the database" in error_line("keys", "revoke", "web", env=alone.env)
    assert "state was moved to the database" in error_line("serve", "--port", 0, env=alone.env)
    succeed("keys", "create", "local", env=(with_a_key := {"HAIZEN_HOME": str(tmp_path / "with a key")}))
    assert "do not count there" in error_line("serve", "--port", 0, "--state", cluster.url, env=with_a_key)
    key = succeed("keys", "create", "web", env={"HAIZEN_STATE": cluster.url}).stdout.strip()
    assert answers(a, "m") == answers(b, "m") == {"401"}
    for front in (a, b):
        front.client.headers["authorization"] = f"Bearer {key}"

    def refusal(front):
        reply = front.post(json={"sticky": "X"}, path="/api/v1/endpoints/m/traffic", headers=MANAGER)
        assert_no_password(reply.text)
        assert reply.json()["error"]["code"] == "state_unavailable"
        return message_of(reply, 503)

    with cable.cut():
        refusals = []
        (waiting := threading.Thread(target=lambda: refusals.append(refusal(b)))).start()
        assert answers(b, "m", 20) == {1} and weights(b.api.endpoint("m")) == {1: 100}
        assert waiting.is_alive()  # So none of those waited for what the change is waiting for.
        a.api.deploy("m", model(tmp_path / "2", "2"))
        waiting.join()
        assert "has not answered for 5 s; nothing was changed" in refusals[0]
        assert answers(b, "m") == {1}
    wait_for(b, "m", 2)

    cluster.server.stop()
    try:
        assert f"cannot use the database {cluster.name} on 127.0.0.1" in refusal(a)
        assert sagemaker(a, "DeleteEndpoint", EndpointName="m").status_code == 503
        assert vertex(a, f"{VERTEX}/endpoints", displayName="e").json()["error"]["status"] == "UNAVAILABLE"
        assert (answers(a, "m"), a.status_of("/health/ready")) == ({2}, 200)
        assert a.post(json=1, headers={"authorization": "Bearer another"}).status_code == 401
    finally:
        cluster.server.start()
    soon(lambda: "answers again" in a.log)

    cluster.rows("UPDATE haizen_state SET format = 2")
    assert "has state format 2; this haizen reads up to 1" in refusal(a)
    assert "has state format 2" in error_line("serve", "--port", 0, "--state", cluster.url)
    cluster.rows("UPDATE haizen_state SET format = 1")
    soon(lambda: a.log.count("answers again") == 2)
    cluster.server.run("pg_dump", "-Fc", "-f", tmp_path / "backup", cluster.url)
    a.api.revoke_key("web")
    wait_for(b, "m", "401")

    cluster.rows("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    assert succeed("keys", "--state", cluster.url).stdout.startswith("There is no key")
    soon(lambda: "has lost its state" in refusal(a))
    assert "had keys and now has none" in error_line(
        "serve", "--port", 0, "--state", cluster.url, env=alone.env
    )
    assert answers(a, "m") == {"401"}
    cluster.server.run("pg_restore", "-1", "--clean", "-d", cluster.url, tmp_path / "backup")
    wait_for(a, "m", 2)
    with cable.cut():
        b.process.terminate()
        assert b.process.wait(60) == 0


def test_a_state_that_cannot_be_used_is_refused_without_its_password(database, tmp_path):
    place = f"127.0.0.1:{database.port}"
    for url, cause in (
        (f"postgresql://haizen:s3cret@{place}/postgres", "password authentication failed"),
        (database.url("absent"), 'database "absent" does not exist'),
        (f"postgresql://haizen:{PASSWORD}@{place}/postgres", "percent-encoded"),
        (f"postgresql://haizen:s3cret%zz@{place}/postgres", "percent-encoded"),
        (f"mysql://haizen:s3cret@{place}/postgres", "must be like postgresql://"),
    ):
        with pytest.raises(haizen.HaizenError, match=cause) as refused:
            asyncio.run(opened_state(url).__aenter__())
        assert_no_password("".join(traceback.format_exception(refused.value)))
    hidden = "import sys; sys.modules['psycopg'] = None; from haizen.cli.main import main; main()"
    line = error_line("-c", hidden, "keys", "--state", database.url(), program=sys.executable)
    assert 'pip install ".[postgres]"' in line


def test_a_format_is_migrated_once_and_whole_or_not_at_all(cluster, monkeypatch):
    from haizen.server.state.postgres import tables

    async def use():
        async with opened_state(cluster.url) as store:
            await store.add("kind", "name", {"a": "'; \0 é"})
            return store.all("kind!", dict)

    at_once(*[lambda: asyncio.run(use())] * 6)
    renaming = "UPDATE haizen_records SET kind = kind || '!'"
    monkeypatch.setattr(tables, "MIGRATIONS", [*tables.MIGRATIONS, renaming, "nonsense"])
    with pytest.raises(haizen.HaizenError, match="syntax error"):
        asyncio.run(use())
    assert cluster.rows("SELECT format, kind FROM haizen_state, haizen_records") == [(1, "kind")]
    tables.MIGRATIONS.pop()
    assert at_once(*[lambda: asyncio.run(use())] * 6) == [{"name": {"a": "'; \0 é"}}] * 6
    assert sorted(cluster.rows("SELECT kind FROM haizen_records")) == [("kind",), ("kind!",)]


@pytest.mark.parametrize("ticks", range(4))
def test_the_state_closes_though_a_notice_arrives_at_that_moment(cluster, ticks):
    async def use():
        async with opened_state(cluster.url) as store:
            await asyncio.sleep(0.05)
            store._has_news.set()  # No real notice can be aimed at one tick of the loop.
            for _ in range(ticks):
                await asyncio.sleep(0)

    async def closes():
        done, _ = await asyncio.wait([asyncio.create_task(use())], timeout=20)
        return [each.result() for each in done]

    assert asyncio.run(closes()) == [None]
