"""Workers that come and go: --min-workers, --max-workers and --reload."""

from concurrent.futures import ThreadPoolExecutor

from support import error_line, serve, wait_until

WAITING = """
import os, pathlib, time

def predict(gate: str) -> int:
    pathlib.Path(f"{gate}.{os.getpid()}").touch()
    while not pathlib.Path(gate).exists():
        time.sleep(0.01)
    return os.getpid()
"""


def test_workers_follow_the_load_down_to_none_and_wake_on_a_request(tmp_path):
    (file := tmp_path / "model.py").write_text(WAITING)
    gate = tmp_path / "gate"
    with (
        serve(file, "--min-workers", 0, "--max-workers", 3, "--idle-timeout", 1) as server,
        ThreadPoolExecutor(6) as threads,
    ):
        replies = [threads.submit(server.answer, str(gate)) for _ in range(6)]
        wait_until(lambda: len(list(tmp_path.glob("gate.*"))) == 3)
        gate.touch()
        assert len({each.result() for each in replies}) == 3
        wait_until(lambda: not server.children())
        assert server.get("/health/ready").json() == {"status": "ready", "models": {"model": "idle"}}
        assert server.answer(str(gate)) not in {each.result() for each in replies}


def test_a_compiled_model_sleeps_and_wakes_with_the_same_answer(classifier, photos):
    with serve(classifier, "--min-workers", 0, "--idle-timeout", 0.5) as server:
        before = server.answer(photos[0].read_bytes())
        wait_until(lambda: not server.children())
        assert server.answer(photos[0].read_bytes()) == before


def test_the_maximum_cannot_be_under_the_minimum():
    assert "--max-workers 1 is under --min-workers 2" in error_line(
        "serve", "a.py", "--min-workers", 2, "--max-workers", 1
    )


def test_reload_follows_edits_and_keeps_the_last_version_that_started(tmp_path):
    (tmp_path / "lib" / "words").mkdir(parents=True)
    (helper := tmp_path / "lib" / "words" / "helper.py").write_text("WORD = 'a'")
    (file := tmp_path / "model.py").write_text(
        "from lib.words import helper\ndef predict(text: str): return helper.WORD"
    )
    with serve(file, "--reload") as server:
        helper.write_text("WORD = 'b'")
        answers = []
        wait_until(lambda: answers.append(server.post("x").text) or answers[-1] == "b")
        assert set(answers) <= {"a", "b"}
        file.write_text("def predict(): ...")
        wait_until(lambda: "it takes none; waiting for an edit" in server.log)
        assert server.post("x").text == "b"
        file.write_text("def predict(text: str): return 'c'")
        wait_until(lambda: server.post("x").text == "c")
        wait_until(lambda: len(server.children()) == 1)
