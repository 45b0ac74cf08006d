"""A snapshot never changes, costs little in a large folder, and arrives whole on another machine."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from managed import model
from models import doubler
from support import serve, wait_until

from haizen.app import pipeline_files
from haizen.app.snapshots import write_light
from haizen.artifacts.snapshots import blobs, layout, take
from haizen.artifacts.snapshots.guard import check_snapshot
from haizen.artifacts.snapshots.pack import pack_snapshot
from haizen.artifacts.snapshots.store import SnapshotStore, delete_snapshots
from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.predictor import Launch
from haizen.host import child
from haizen.server.state.records import SnapshotPaths

LARGE, HUGE = b"a" * 2000, b"b" * 20_000
AS_A_WORKER = (
    "import sys, pathlib, haizen.runtime.python.importing as i; i.import_file(pathlib.Path(sys.argv[1]))"
)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    """LARGE is shared between snapshots, and HUGE is more than a light one copies."""
    monkeypatch.setenv("HAIZEN_HOME", str(tmp_path / "home"))
    for name, size in {"_LARGE_BYTES": 1000, "_PRIVATE_BYTES": 1000, "_LIGHT_SHARED_BYTES": 10_000}.items():
        monkeypatch.setattr(take, name, size)
    monkeypatch.setattr(take, "reflink", lambda source, target: False)
    monkeypatch.setattr(blobs, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(layout, "_MAX_ENTRIES_OF_A_FOLDER", 10)


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "home/state/models")


@pytest.fixture
def project(tmp_path):
    files = {"model.py": b"", "small.txt": b"1", "large.bin": LARGE, "huge.bin": HUGE, "huge.csv": HUGE}
    files |= {f"data/{number}.txt": b"1" for number in range(11)}
    files |= {"venv/pyvenv.cfg": b"", ".git/config": b"secret", "../weights/w.txt": b"near"}
    for name, content in files.items():
        (path := tmp_path / "work/project/src" / name).parent.resolve().mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "work/project/src"


def taken(project, store, id_, depth="light"):
    """The folder that stands for the project's."""
    order = ModelSpec(source=str(project / "model.py")).order("m")
    return (store.folder / id_ / take.snapshot_files(order, store.folder / id_, depth)[0]).parent


def edit_in_place(path):
    """With the same size, and a time that differs on any disk."""
    before = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.write(b"X")
    os.utime(path, ns=(before + 10**9, before + 10**9))


def in_a_worker(folder, code, cwd=None):
    (folder / "probe.py").write_text(f"from pathlib import Path\nHERE = Path(__file__).parent\n{code}")
    finished = subprocess.run(
        [sys.executable, "-c", AS_A_WORKER, folder / "probe.py"], capture_output=True, text=True, cwd=cwd
    )
    return finished.stdout + finished.stderr


@pytest.mark.parametrize("depth", ["light", "whole", "exported"])
def test_an_edit_in_place_changes_no_snapshot(project, store, depth):
    first, second = taken(project, store, "1", depth), taken(project, store, "2", depth)
    assert (first / "large.bin").samefile(second / "large.bin") == (depth != "exported")
    edit_in_place(project / "large.bin"), edit_in_place(project / "small.txt")
    third = taken(project, store, "3", depth)
    assert [(each / "large.bin").read_bytes()[:1] for each in (first, second, third)] == [b"a", b"a", b"X"]
    assert [(each / "small.txt").read_bytes() for each in (first, third)] == [b"1", b"X"]


def test_a_light_snapshot_links_to_what_it_cannot_copy(project, store):
    folder = taken(project, store, "1")
    links = {each.name for each in folder.iterdir() if each.is_symlink()}
    assert links == {"huge.bin", "huge.csv", "data", "venv", ".git"}
    reads = "print((HERE.resolve().parent / 'weights/w.txt').read_text(), (HERE / 'data/3.txt').read_text())"
    assert in_a_worker(folder, reads) == "near 1\n"
    edit_in_place(project / "data/3.txt")
    assert f"{project / 'data/3.txt'} has changed since this version started" in in_a_worker(folder, reads)
    writes = "(own := HERE / 'data/own').write_text('own'); print(own.read_text())"
    assert in_a_worker(folder, writes) == "own\n"


def test_changed_weights_are_refused_and_other_changed_files_cannot_be_read(project, store):
    folder, status = taken(project, store, "1"), (project / "huge.csv").stat()
    edit_in_place(project / "huge.csv")
    check_snapshot(folder)
    with pytest.raises(IsADirectoryError):
        (folder / "huge.csv").read_bytes()
    assert "huge.csv has changed" in in_a_worker(folder, "(HERE / 'huge.csv').read_bytes()")
    (project / "huge.csv").write_bytes(HUGE)
    os.utime(project / "huge.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    check_snapshot(folder)
    assert (folder / "huge.csv").read_bytes() == HUGE
    edit_in_place(project / "huge.bin")
    with pytest.raises(SetupError, match=r"huge\.bin has changed since this version started"):
        check_snapshot(folder / "model.py")


def test_a_write_to_a_shared_file_is_noticed_and_not_handed_on(project, store):
    first, second = taken(project, store, "1"), taken(project, store, "2")
    (first / "large.bin").chmod(0o644), (first / "large.bin").write_bytes(b"spoilt")
    with pytest.raises(SetupError, match=r"has written to its copy of large\.bin"):
        check_snapshot(second)
    assert (taken(project, store, "3") / "large.bin").read_bytes() == LARGE


def test_what_a_model_wrote_outlives_its_snapshot(project, store, tmp_path):
    folder, _ = taken(project, store, "1"), taken(project, store, "2")
    assert in_a_worker(folder, "(HERE / 'feedback.csv').write_text('kept')") == ""
    delete_snapshots(store.set_aside({"2"}))
    assert [each.name for each in store.folder.iterdir()] == ["2"]
    kept = {each.name: each for each in (tmp_path / "home/state/written").rglob("*") if each.is_file()}
    assert (set(kept), kept["feedback.csv"].read_text()) == ({"feedback.csv", "probe.py"}, "kept")
    assert len(list((project / "data").iterdir())) == 11


def test_a_file_that_a_model_moved_beside_itself_is_not_deleted(project, store, tmp_path):
    folder = taken(project, store, "1")
    for name in ("photo.jpg", "small.txt"):
        (only := tmp_path / name).write_text("the only one")
        os.utime(only, (1e9, 1e9))
        only.replace(folder / name)
    delete_snapshots(store.set_aside(()))
    kept = {each.name: each.read_text() for each in (tmp_path / "home/state/written").rglob("*.*")}
    assert kept == {"photo.jpg": "the only one", "small.txt": "the only one"}


def test_a_database_beside_the_model_is_warned_of_while_it_runs(tmp_path):
    (file := tmp_path / "work/model.py").parent.mkdir()
    file.write_text(
        "import sqlite3\nsqlite3.connect(__file__ + '.db').execute('create table t (x)')\n"
        "def predict(x: int):\n    return x\n"
    )
    with serve(file) as server:
        wait_until(lambda: "it has written model.py.db beside its code" in server.log)


def test_a_home_that_cannot_be_written_loses_nothing(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HAIZEN_HOME", str(project / "small.txt/home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = SnapshotStore(tmp_path / "scratch")
    take.snapshot_files(ModelSpec(source=str(project / "large.bin")).order("m"), store.folder / "1", "light")
    assert (store.folder / "1/files/large.bin").read_bytes() == LARGE
    (taken(project, store, "2") / "feedback.csv").write_text("kept")
    delete_snapshots(store.set_aside(()))
    assert [each.read_text() for each in tmp_path.glob("haizen-written-*/**/*.*")] == ["kept"]


def test_both_names_of_a_folder_lead_to_one_copy(project, store):
    (project / "v2").mkdir(), (project / "v2/w.txt").write_text("1")
    (project / "current").symlink_to("v2"), (project / "more").symlink_to("data")
    folder = taken(project, store, "1")
    assert in_a_worker(folder, "(HERE / 'more/3.txt').read_text()") == ""
    edit_in_place(project / "v2/w.txt"), edit_in_place(project / "data/3.txt")
    assert [(folder / name / "w.txt").read_text() for name in ("current", "v2")] == ["1", "1"]
    assert "3.txt has changed" in in_a_worker(folder, "(HERE / 'more/3.txt').read_text()")


def test_an_edit_that_a_worker_reads_from_outside_the_snapshot_is_named(project, store):
    for path in (edited := (project / "w.json", project.parent / "common.py")):
        path.write_text("1\n")
    folder = taken(project, store, "1")
    code = (
        "import sys; sys.path.append(str(HERE.parent)); import common; open('w.json'); open(HERE / 'w.json')"
    )
    assert in_a_worker(folder, code, cwd=project) == ""
    for count, path in enumerate(reversed(edited), 1):
        path.write_text("22\n")
        lines = in_a_worker(folder, code, cwd=project).splitlines()
        assert [line.split()[2] for line in lines] == [str(each) for each in edited[::-1][:count]]
        assert all("workers may answer differently" in line for line in lines)


def test_the_top_of_a_project_is_found_from_deep_within_it(project, store):
    (deep := project / "package/serving/http").mkdir(parents=True)
    (deep / "model.py").touch(), (project.parent / "pyproject.toml").touch()
    assert (taken(deep, store, "1").parents[3] / "weights/w.txt").read_text() == "near"


def test_a_pipe_and_a_file_that_vanishes_do_not_stop_a_start(project, store, monkeypatch):
    def copy(source, target):
        shutil.copyfile(source, target)
        if source.name == "small.txt":
            source.unlink()
        shutil.copymode(source, target)

    os.mkfifo(project / "pipe")
    monkeypatch.setattr(shutil, "copy", copy)
    folder = taken(project, store, "1")
    assert ((folder / "pipe").is_fifo(), (folder / "small.txt").exists()) == (True, False)


def test_changed_weights_are_not_exported_from_a_light_snapshot(project, store):
    folder = taken(project, store, "1")
    edit_in_place(project / "huge.bin")
    with pytest.raises(SetupError, match=r"huge\.bin has changed"):
        taken(folder, store, "2", "exported")


def test_a_traceback_names_the_users_file(project, store):
    code = "from haizen.runtime.python.importing import blaming\nwith blaming('it'): 1 / 0"
    assert f'File "{project / "probe.py"}", line 4' in in_a_worker(taken(project, store, "1"), code)


def test_a_model_that_sets_up_logging_neither_silences_nor_doubles_a_warning(project, store):
    code = (
        "import logging.config\nfrom haizen.host.log import log\n"
        "logging.config.dictConfig({'version': 1}), logging.basicConfig(force=True), log.warning('a')\n"
        "logging.disable(), log.warning('b')"
    )
    assert in_a_worker(taken(project, store, "1"), code) == "haizen: warning: a\nhaizen: warning: b\n"


def test_a_light_snapshot_travels_whole_or_not_at_all(project, store, tmp_path, monkeypatch):
    place = taken(project, store, "1").relative_to(store.folder / "1")
    (other := SnapshotStore(tmp_path / "other")).folder.mkdir()
    with other.receiving("1") as archive, archive.open("w+b") as file:
        digest = pack_snapshot(store.folder / "1", file)
        with pytest.raises(SetupError, match="its checksum differs"):
            other.add("1", archive, "0" * 64, "it")
        assert not other.has("1")
        other.add("1", archive, digest, "it")
    arrived = [each for each in other.folder.rglob("*") if each.is_file()]
    assert {each.name for each in arrived if each.parent.name != "data"} == {
        "model.py", "small.txt", "large.bin", "huge.bin", "huge.csv"
    }  # fmt: skip
    assert (len(arrived), (other.folder / "1" / place / "huge.bin").read_bytes()) == (16, HUGE)
    with (tmp_path / "again.tar").open("w+b") as file:
        edit_in_place(project / "data/3.txt")
        with pytest.raises(SetupError, match=r"3\.txt has changed"):
            pack_snapshot(store.folder / "1", file)
        monkeypatch.setenv("HAIZEN_MAX_COPY_MB", "0.01")
        with pytest.raises(SetupError, match="HAIZEN_MAX_COPY_MB"):
            pack_snapshot(store.folder / "1", file)


def test_a_full_disk_leaves_nothing_behind(project, store, tmp_path, monkeypatch):
    def copy(source, target, copy=shutil.copy):
        copy(source, target)
        if source.name.startswith(("large", "huge")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copy", copy)
    with pytest.raises(OSError, match="No space"):
        taken(project, store, "1", "whole")
    assert not any(each.is_file() for each in (tmp_path / "home").rglob("*"))
    assert (taken(project, store, "2") / "large.bin").readlink() == project / "large.bin"


def test_a_light_snapshot_of_a_pipeline_holds_the_steps_that_lie_elsewhere(store, tmp_path):
    for name in ("a.py", "b.py"):
        model(tmp_path / "work/steps", "x", name)
    (file := tmp_path / "work/graph/pipeline.yaml").parent.mkdir()
    file.write_text("steps:\n  a: {source: ../steps/a.py}\n  b: {source: ../steps/b.py}\n")
    order = replace(ModelSpec(source=str(file)).order("p"), output=str(store.folder / "1"))
    paths, _ = write_light(order)
    shutil.rmtree(tmp_path / "work")
    graph = pipeline_files.read_graph(store.folder / "1" / paths.source, order, tmp_path / "scratch")
    sources = [Path(node.step.source) for node in graph.nodes]
    assert [(each.name, each.is_file(), each.parent) for each in sources] == [
        (name, True, sources[0].parent) for name in ("a.py", "b.py")
    ]


def test_a_compiled_model_is_written_as_a_bundle_once(store, tmp_path):
    order = ModelSpec(source=str(doubler(tmp_path / "double.onnx"))).order("double")
    for id_ in "12":
        order = replace(order, output=str(store.folder / id_))
        paths, launch = child.call("write-light-snapshot", order, tuple[SnapshotPaths, Launch | None])
        assert (paths.is_compiled, launch.predictor) == (True, "bundle")
    assert (store.folder / "1" / paths.source).samefile(store.folder / "2" / paths.source)


@pytest.mark.parametrize("folder", ["me", "me/project"])
def test_no_link_leads_back_to_the_snapshot(tmp_path, monkeypatch, folder):
    user = tmp_path / "top/users/me"
    (user / ".local/share/haizen").mkdir(parents=True)
    (user / ".local/share/words.txt").write_text("words")
    (user / ".local/share/up").symlink_to(user)
    monkeypatch.setenv("HAIZEN_HOME", str(user / ".local/share/haizen"))
    (code := user.parent / folder / "model.py").parent.mkdir(exist_ok=True)
    code.write_text("def predict(x): ...")
    snapshot = user / ".local/share/haizen/cache/snapshots/1"
    take.snapshot_files(ModelSpec(source=str(code)).order("m"), snapshot, "light")

    links = [each.resolve() for each in snapshot.rglob("*") if each.is_symlink()]
    assert not [each for each in links if snapshot.is_relative_to(each)]
    assert [each.read_text() for each in snapshot.rglob("me/.local/share/words.txt")] == ["words"]
