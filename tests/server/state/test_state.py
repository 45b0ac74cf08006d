"""What was acknowledged is there after a kill, and a full disk changes nothing."""

import contextlib
import itertools
import random
import sqlite3
import threading
import time
from pathlib import Path

import pytest
from managed import ask, managed, model, need_namespaces, weights
from support import HAIZEN, error_line, serve, wait_until

import haizen
from haizen.server.state import sqlite


def test_a_kill_at_any_moment_loses_no_acknowledged_change(tmp_path):
    dice, shares = random.Random(0), itertools.cycle(range(1, 100))
    with managed(tmp_path / "home") as server:
        for body in ("1", "2"):
            server.api.deploy("m", model(tmp_path / body, body))
    allowed, deployed, keys = [{2: 100}], set(), set()

    def change(api, round_):
        with contextlib.suppress(haizen.HaizenError):
            for step in itertools.count():
                allowed.append({1: (share := next(shares)), 2: 100 - share})
                api.traffic("m", allowed[-1])
                del allowed[:-1]
                keys.add(api.create_key(f"k{round_}-{step}")["name"])
                if step % 40 == 39:
                    deployed.add(api.deploy(f"d{round_}-{step}", tmp_path / "1/model.py")["name"])

    for round_ in range(5):
        with managed(tmp_path / "home") as server:
            assert weights(server.api.endpoint("m")) in allowed
            assert keys <= {key["name"] for key in server.api.keys()}  # noqa: SIM118 (it is no dict)
            assert all(server.api.predict(name, 0) == 1 for name in deployed)
            kept = sum(len(each["versions"]) for each in server.api.endpoints())
            wait_until(lambda kept=kept: len(list((tmp_path / "home/state/models").iterdir())) == kept)
            allowed[:] = [weights(server.api.endpoint("m"))]
            (changing := threading.Thread(target=change, args=(server.api, round_))).start()
            wait_until(lambda round_=round_: f"k{round_}-0" in keys)
            time.sleep(dice.uniform(0, 2))
            server.process.kill()
            changing.join()


def test_a_source_from_the_command_line_can_be_replaced_and_rolled_back_to(tmp_path):
    first, home = model(tmp_path / "m", "1"), tmp_path / "home"
    with managed(home, f"m={first}") as server:
        assert weights(server.api.endpoint("m")) == {1: 100}
        server.api.deploy("m", model(tmp_path / "m", "2", "second.py"))
        assert server.answer("0") == 2
        assert "another server is running" in server.refusal("serve", "--port", 0)
        with serve(f"m={first}", env=server.env) as other:  # It may share the home for its cache and keys.
            assert other.answer("0") == 1
    with managed(home, f"m={first}") as server:
        assert ask(server, "m") == (2, 2)
        server.api.rollback("m")
        assert ask(server, "m") == (1, 1)
    with managed(home, f"m={model(tmp_path / 'm', '333')}") as server:
        assert server.answer("0") == 333
        server.api.deploy("m", model(tmp_path / "m", "4444"))
        assert server.answer("0") == 4444
        server.api.rollback("m")  # Its file is gone, and its snapshot is not.
        assert server.answer("0") == 333
        server.api.deploy("m", model(tmp_path / "m", "55555"))
        server.api.rollback("m", to=4)
    with managed(home, f"m={first}") as server:
        assert ask(server, "m") == (4, 4444)
        server.api.rollback("m", to=3)
        assert ask(server, "m") == (3, 333)


def test_a_refused_change_leaves_a_model_of_the_command_line_reloading(tmp_path):
    with managed(tmp_path / "home", model(tmp_path / "m", "1"), "--reload") as server:
        assert "add up to 50" in server.refusal("traffic", "model", "1=50")
        model(tmp_path / "m", "22")
        wait_until(lambda: server.answer("0") == 22)
        server.api.deploy("model", model(tmp_path / "n", "3"), weight=50)
        assert {server.answer("0") for _ in range(6)} == {22, 3}


def test_a_version_that_no_longer_starts_is_passed_over(tmp_path):
    (needed := tmp_path / "needed").touch()
    with managed(tmp_path / "home") as server:
        server.api.deploy("m", model(tmp_path / "a", "1"))
        server.api.deploy(
            "m", model(tmp_path / "b", f"open({str(needed)!r})\ndef predict(x): return 2"), weight=50
        )
    needed.unlink()
    with managed(tmp_path / "home") as server:
        server.expects_tracebacks = True
        assert {ask(server, "m") for _ in range(10)} == {(1, 1)}
        assert "version 2 failed: m cannot start" in server.run("list")
        assert weights(server.api.rollback("m")) == {1: 100}


def test_a_full_disk_changes_nothing(tmp_path):
    need_namespaces()
    (home := tmp_path / "home").mkdir()
    inner = f'mount -t tmpfs -o size=2m none {home} && exec {HAIZEN} "$@"'
    program = tmp_path / "on-a-small-disk"
    program.write_text(f"""#!/bin/sh\nexec unshare -rm sh -c '{inner}' - "$@"\n""")
    program.chmod(0o755)
    with managed(home, program=program, env={"HAIZEN_API_KEY": "sesame"}) as server:
        api, file = haizen.Client(server.url, key="sesame"), model(tmp_path / "m", "x")
        api.deploy("m", file)
        before = api.deploy("m", file, weight=10)
        filler = Path(f"/proc/{server.process.pid}/root{home}/filler")
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(4_000_000))
        for change in (
            lambda: api.traffic("m", {2: 100}),
            lambda: api.deploy("m", file),
            lambda: api.undeploy("m"),
            lambda: api.create_key("k"),
        ):
            with pytest.raises(haizen.HaizenError, match="is full; nothing was changed") as refused:
                change()
            assert (refused.value.status, refused.value.code) == (507, "storage_full")
        assert (api.endpoint("m")["versions"], api.keys()) == (before["versions"], [])
        filler.unlink()
        assert weights(api.rollback("m")) == {1: 100}


def test_a_database_is_migrated_whole_or_not_at_all_and_a_newer_one_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HAIZEN_HOME", str(tmp_path))
    sqlite.Store().put("kind", "name", {"a": 1})
    renaming = "UPDATE records SET kind = 'other'"
    monkeypatch.setattr(sqlite, "MIGRATIONS", [*sqlite.MIGRATIONS, (renaming, "nonsense")])
    with pytest.raises(haizen.HaizenError, match="syntax error"):
        sqlite.Store().all("other", dict)
    with contextlib.closing(sqlite3.connect(tmp_path / "state/state.db")) as database:
        assert database.execute("SELECT kind FROM records").fetchall() == [("kind",)]
    sqlite.MIGRATIONS[-1] = (renaming,)
    assert sqlite.Store().all("other", dict) == {"name": {"a": 1}}
    assert "has state format 2; this haizen reads up to 1" in error_line("serve", "--port", 0)


def test_a_corrupt_database_keeps_the_server_from_starting_without_its_keys(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/state.db").write_text("not a database at all, but long enough to have a header" * 9)
    line = error_line("serve", model(tmp_path / "m", "x"), "--port", 0, env={"HAIZEN_HOME": str(tmp_path)})
    assert "state.db: file is not a database" in line


def test_a_kept_bundle_is_still_held_to_its_own_agreement(tmp_path):
    from haizen.core.model_spec import (
        ModelSpec,
    )
    from haizen.server.state.records import Snapshot, SnapshotPaths

    spec = ModelSpec(source="gone.onnx", samples="gone", min_agreement=0.999, optimize=True)
    order = Snapshot("id", spec, SnapshotPaths("model.haizen", is_compiled=True)).order("name", tmp_path)
    assert (order.autotune.min_agreement, order.spec.samples) == (0.999, None)
