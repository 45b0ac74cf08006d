"""What --help shows, the flags that settings become, and the pages that are made from both."""

import shlex

import pytest
import reference
from managed import managed, model

from haizen.cli.commands import COMMANDS, GROUPS
from haizen.cli.options import compile_orders, settings_of
from haizen.cli.parser import examples_of, parse
from haizen.core.model_spec import SETTINGS


@pytest.fixture
def printed(capsys):
    def run(words, status=0):
        with pytest.raises(SystemExit) as ended:
            parse(shlex.split(words))
        assert ended.value.code == status
        return "".join(capsys.readouterr())

    return run


def test_the_commands_stand_in_groups(printed):
    sections = {each.split(":")[0]: each for each in printed("--help").split("\n\n")}
    for title, group in GROUPS.items():
        assert [line.split()[0] for line in sections[title].splitlines()[1:]] == list(group)
    assert printed("", 2) == printed("--help")


def test_every_flag_of_serve_stands_in_a_group(printed):
    (ungrouped,) = (each for each in printed("serve --help").split("\n\n") if each.startswith("options:"))
    assert ungrouped.count("--") == ungrouped.count("--help") == 1


@pytest.mark.parametrize("command", [*COMMANDS, "fleet key", "fleet status", "fleet publish"])
def test_help_opens_with_examples_that_the_command_accepts(printed, command):
    examples = printed(f"{command} --help").split("\n\n")[1].splitlines()
    assert examples
    for example in examples:
        assert example.startswith(f"  $ haizen {command}")
        assert not getattr(parse(shlex.split(example)[2:]), "passed_on", None)


def test_each_setting_of_a_model_has_a_flag(tmp_path):
    given = {
        "--samples photos": "photos",
        "--min-agreement 0.5": 0.5,
        "--batch-sizes 1,4": [1, 4],
        "--input-shapes s.json": "s.json",
        "--no-keep-samples": False,
        "--refresh": True,
        "--task detect": "detect",
        "--pooling cls": "cls",
        "--normalize": True,
        "--pixel-range -1,1": [-1, 1],
        "--max-megapixels 2": 2,
        "--detection d.yaml": "d.yaml",
        "--preprocess 0-1": "0-1",
        "--labels l.txt": "l.txt",
        "--architecture timm:resnet18": "timm:resnet18",
        "--exact-decoding": True,
        "--command 'python \"a b.py\"'": ["python", "a b.py"],
        "--health-route /up": "/up",
        "--predict-route /p": "/p",
        "--concurrency 3": 3,
        "--start-timeout 9": 9,
        "--timeout 7": 7,
        "--artifacts gs://b/a": "gs://b/a",
        "--env A=b=c --env D=": {"A": "b=c", "D": ""},
        "--resource a=b=0.5": {"a=b": 0.5},
        "--no-compile-handler": False,
        "--no-optimize": False,
        "--agree-on cosine": "cosine",
        f"--keep-live-samples {tmp_path}": str(tmp_path),
        "--min-workers 0": 0,
        "--max-workers 2": 2,
    }
    arguments = parse(["deploy", "m.onnx", *shlex.split(" ".join(given))])
    (order,) = compile_orders(arguments.source, arguments)
    assert settings_of(order, arguments) == dict(zip(SETTINGS, ["m.onnx", *given.values()], strict=True))


def test_a_share_may_have_its_sign():
    arguments = parse(["deploy", "m.onnx", "--traffic", "10%", "--shadow", "2.5"])
    assert (arguments.weight, arguments.shadow) == (10, 2.5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("deploy m --timeout 0", "--timeout: expected a number above 0 up to 1e+06; got '0'"),
        ("deploy m --rollback-on-errors 100", "expected a number from 0 to under 100"),
        ("deploy m --batch-sizes 1,2000", "expected a whole number from 1 to 1024; got '2000'"),
        ("deploy m --pixel-range 1", "expected 2 numbers, as in 0,1"),
        ("deploy m --pixel-range 0,nan", "expected a number; got 'nan'"),
        ("deploy m --resource GPU=0", "expected a number from 0.0001"),
        ("deploy m --env A", "expected NAME=VALUE"),
        ("deploy m --agree-on all", "invalid choice: 'all'"),
        ("serve --max-queue 0", "expected a whole number from 1;"),
        ("fleet status group.yaml --jsno", "unrecognized arguments: --jsno"),
        ("sevre m", "invalid choice: 'sevre'"),
    ],
)
def test_a_flag_keeps_to_the_bounds_of_its_setting(printed, words, cause):
    (line,) = printed(words, 2).splitlines()
    assert cause in line


def test_the_reference_is_up_to_date():
    for path, text in reference.pages().items():
        assert path.read_text() == text, f"{path.name} is out of date; run scripts/reference"


def test_the_examples_run_on_a_server(tmp_path, monkeypatch, capsys):
    """These are the ones that need no download, broker or traffic to learn from, in a sensible order."""
    model(tmp_path, "def predict(text: str) -> str:\n    return text\n")
    (tmp_path / "texts.jsonl").write_text('"A warm film"\n')
    (tmp_path / "haizen.yaml").write_text("endpoints:\n  other:\n    source: model.py\n")
    with managed(tmp_path / "home", f"mood={tmp_path / 'model.py'}") as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HAIZEN_HOME", str(server.home))

        def run(command, position=0):
            arguments = parse(shlex.split(examples_of(command)[position])[1:])
            assert arguments.run(arguments) == 0
            return capsys.readouterr().out

        assert "10%" in run("deploy")
        assert "other" in run("deploy", 1)
        assert "90%" in run("traffic")
        assert "100%" in run("rollback", 1)
        run("batch", 1)
        assert "succeeded" in run("jobs")
        assert "stopped" in run("list", 1)
        assert "[haizen]" in run("logs")
        assert "mood" in run("undeploy")
        assert run("keys").startswith("hz_")
        assert "revoked" in run("keys", 1)
        assert "mood is removed" in run("undeploy", 1)
        assert "mood" not in run("list")
        run("kubernetes")
    assert "A warm film" in (tmp_path / "moods.jsonl").read_text()
    assert "registry.example.com/mood:1" in (tmp_path / "mood.yaml").read_text()
