"""A bad setting is named by its key and its line, in each kind of file that people write."""

import inspect
import math

import pytest

import haizen
from haizen.app.pipeline_files import plan
from haizen.client.config import read_declarations
from haizen.core import strict
from haizen.core.errors import BadInput, SetupError
from haizen.core.model_spec import SETTINGS, CompileOrder, ModelSpec
from haizen.core.specs import Config
from haizen.deploy.edge.group_file import read_group
from haizen.tasks.detect.settings import read_detection


def read_pipeline(file):
    return plan(CompileOrder("p", ModelSpec(source=str(file)), str(file.parent / "scratch")))


def read_settings_of_a_detector(file):
    return read_detection(str(file))


ENDPOINTS = "endpoints:\n  a:\n    source: f.py\n  m:\n    source: f.py\n"
VERSIONS = "endpoints:\n  m:\n    versions:\n      one: {source: f.py}\n      two:\n        source: f.py\n"
GROUP = "broker: mqtt://127.0.0.1\nmodels:\n  m:\n    source: f.py\n"
STEPS = "steps:\n  a:\n    source: f.py\n  b:\n    source: f.py\n"
KONDUIT = "serving:\n  http_port: 1\nsteps:\n  a:\n    type: PYTHON\n"


@pytest.mark.parametrize(
    ("read", "text", "line", "cause"),
    [
        (
            read_declarations,
            ENDPOINTS + "    env:\n      FIRST: a\n      SECOND:\n      THIRD:\n",
            8,
            "endpoints.m: Expected `str`, got `null` - at `env.SECOND`",
        ),
        (
            read_declarations,
            ENDPOINTS + "    env:\n      A: a\n      B=C: d\n",
            8,
            "as a name - at `env.B=C`",
        ),
        (read_declarations, ENDPOINTS + "    batch_sizes:\n    - 1\n    - 0\n", 8, "at `batch_sizes[1]`"),
        (read_declarations, ENDPOINTS + "    sample: x\n", 6, "no key 'sample' in endpoints.m; did you mean"),
        (read_declarations, ENDPOINTS + "    task: detcet\n", 6, "task 'detcet' is not among the installed"),
        (read_declarations, ENDPOINTS + "    agree_on: all\n", 6, "endpoints.m.agree_on cannot be 'all'"),
        (read_declarations, ENDPOINTS + "    min_workers: 2\n    max_workers: 1\n", 7, "max_workers, 1, is"),
        (read_declarations, ENDPOINTS + '    command: a "b\n', 6, "the command cannot be split"),
        (read_declarations, ENDPOINTS + "  a/b: {source: f.py}\n", 6, "'a/b' cannot name an endpoint"),
        (read_declarations, ENDPOINTS + "  n: {timeout: 1}\n", 6, "n needs a source"),
        (read_declarations, VERSIONS + "        weight: 200\n", 7, "versions.two: Expected `float` <= 100"),
        (read_declarations, "endpoints:\n  m:\n    <<:\n      timeout: 0\n", 4, "at `timeout`"),
        (read_group, GROUP + "    resources:\n      CPU: 1\n      GPU: all\n", 7, "at `resources.GPU`"),
        (read_group, "name: a\n" + GROUP.replace("mqtt:", "http:"), 2, "broker must be"),
        (read_group, GROUP + "subscriptions:\n- topic: t\n  to: n\n", 7, "`to` cannot be 'n'"),
        (read_pipeline, STEPS + "    env: {A: 1}\n", 6, "steps.b: Expected `str`, got `int` - at `env.A`"),
        (read_pipeline, STEPS + "    inputs: c\n", 4, "step 'b': there is no step or input 'c'"),
        (read_pipeline, STEPS + "    min_workers: 2\n    max_workers: 1\n", 7, "step 'b': max_workers"),
        (read_pipeline, KONDUIT + "    python_output: {}\n", 6, "step 'a': there is no key 'python_output'"),
        (read_settings_of_a_detector, "layout: ssd\nlabels:\n  1: a\n  2: [b]\n", 4, "at `labels.2`"),
        (read_settings_of_a_detector, '{\n\t"layout": "ssd",\n\t"iou": 2\n}', 3, "at `iou`"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(tmp_path, read, text, line, cause):
    (tmp_path / "f.py").write_text("def predict(text: str) -> str:\n    return text\n")
    (tmp_path / "given.yaml").write_text(text)
    with pytest.raises(SetupError) as refused:
        read(tmp_path / "given.yaml")
    assert f"given.yaml: line {line}: " in str(refused.value)
    assert cause in str(refused.value)


@pytest.mark.parametrize("bad", [0, 1, 4_999, 9_999])
def test_the_first_bad_entry_of_many_is_found(bad):
    env = {f"V{number}": "a" if number < bad else None for number in range(10_000)}
    with pytest.raises(BadInput) as refused:
        strict.convert({"endpoints": {"a": {}, "b": {"env": env}, "c": {"env": {"X": None}}}}, Config)
    assert refused.value.key_path == ("endpoints", "b", "env", f"V{bad}")


def test_the_python_api_takes_the_settings_by_their_keys():
    assert inspect.signature(haizen.Client.deploy).parameters.keys() >= {*SETTINGS, "weight", "alias"}
    _, *keywords = inspect.signature(haizen.load).parameters.values()
    assert {each.name: each.default for each in keywords} == {
        each.name: SETTINGS[each.name].default for each in keywords
    }


@pytest.mark.parametrize("given", [{"min_agreement": 97}, {"min_agreement": math.nan}, {"batch_sizes": [0]}])
def test_load_keeps_to_the_declared_bounds(given):
    with pytest.raises(ValueError, match=f"at `{next(iter(given))}"):
        haizen.load("nowhere.onnx", **given)
