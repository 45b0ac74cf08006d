"""The small models of the support matrix, and the search example, in an install without PyTorch."""

import subprocess
import sys

import hub_matrix
import pytest
from hub_comparisons import paragraphs, some
from support import ROOT, serve
from tiny_hub_models import without_pytorch

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return without_pytorch(tmp_path_factory.mktemp("hidden"))


@slow
@pytest.mark.parametrize("row", [row for row in hub_matrix.ROWS if row.is_small], ids=lambda row: row.name)
def test_a_small_model_answers_as_its_library_does(row, env):
    outcome = hub_matrix.outcome_of(row, count=10, env=env)
    assert outcome.holds, outcome


def test_the_manual_has_every_row_and_none_that_differs():
    page = (ROOT / "docs/reference/support.md").read_text()
    assert [row.name for row in hub_matrix.ROWS if hub_matrix.start_of_its_line(row) not in page] == []
    assert "(differs)" not in page


@slow
def test_the_search_example_finds_the_passage_that_answers_each_question(env, tmp_path):
    chosen = some(paragraphs(), 24)
    (file := tmp_path / "passages.txt").write_text(
        "\n\n".join(" ".join(e["context"].split()) for e in chosen)
    )
    asked = {each["qas"][0]["question"].strip(): " ".join(each["context"].split()) for each in chosen[::6]}
    models = f"embedder=hf:{hub_matrix.MINI_LM}", "reranker=hf:cross-encoder/ms-marco-MiniLM-L6-v2"
    with serve(*models, env=env) as server:
        command = [sys.executable, ROOT / "examples/search.py", file, "--server", server.url]
        lines = subprocess.check_output(command, input="\n".join(asked), text=True).splitlines()
    best = {
        question: line.split(maxsplit=1)[1] for question, line in zip(lines[::4], lines[1::4], strict=True)
    }
    assert best == {question: passage[:100] for question, passage in asked.items()}
