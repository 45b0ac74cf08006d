"""Run each supported hub model against its own library, and print a table. See `scripts/hub-models`."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import environment  # noqa: F401
import hub_comparisons as compare
from support import HAIZEN, ROOT, serve, uv

HEAD = "| Model | Task | Install | Compared with | Inputs | Result |\n|---|---|---|---|---|---|"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = 40


class Row(NamedTuple):
    name: str
    task: str
    comparison: Callable
    flags: tuple[str, ...] = ()
    extra: str = ""
    is_small: bool = False  # CI runs the small ones, and tiny random models in place of the others.


def _as_the_original(server, name, count):
    """The ONNX copy has no pooling config, and so has its tokenizer's limit on tokens."""
    return compare.embed(server, MINI_LM, count, max_tokens=512)


ROWS = [
    Row(MINI_LM, "embed", compare.embed, is_small=True),
    Row("sentence-transformers/all-mpnet-base-v2", "embed", compare.embed),
    Row("intfloat/e5-small-v2", "embed", compare.embed, is_small=True),
    Row("Xenova/all-MiniLM-L6-v2", "embed", _as_the_original, ("--pooling", "mean", "--normalize")),
    Row("cross-encoder/ms-marco-MiniLM-L6-v2", "rerank", compare.rerank, is_small=True),
    Row("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify-text", compare.classify_text),
    Row("facebook/bart-large-mnli", "zero-shot", compare.zero_shot, extra="torch"),
    Row("dslim/bert-base-NER", "tag-text", compare.tag_text),
    Row("distilbert/distilbert-base-cased-distilled-squad", "answer", compare.answer),
    Row("distilbert/distilbert-base-uncased", "fill-mask", compare.fill_mask),
    Row("google/vit-base-patch16-224", "classify-image", compare.classify_image),
    Row("facebook/dinov2-small", "embed-image", compare.embed_image, is_small=True),
]


def outcome_of(row, count=INPUTS, **options):
    with serve(f"hf:{row.name}", *row.flags, **options) as server:
        return row.comparison(server, row.name, count)


def start_of_its_line(row):
    model = " ".join([row.name, *row.flags])
    return f"| `{model}` | `{row.task}` | {f'`{row.extra}`' if row.extra else 'Base'} |"


@functools.cache
def base_install(folder):
    """Returns the command of an install with no extra, and so with neither PyTorch nor transformers."""
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "--constraint", ROOT / "constraints.txt", ROOT)
    return folder / "bin/haizen"


def main(wanted):
    rows = [row for row in ROWS if not wanted or any(part in row.name for part in wanted)]
    failed = []
    if not rows:
        sys.exit(f"no model's name contains {' or '.join(wanted)}")
    with tempfile.TemporaryDirectory(prefix="hub-models-") as scratch:
        os.environ["HAIZEN_HOME"] = f"{scratch}/home"
        print(HEAD, flush=True)
        for row in rows:
            outcome = outcome_of(row, program=HAIZEN if row.extra else base_install(Path(scratch, "venv")))
            mark = "" if outcome.holds else " **(differs)**"
            print(
                start_of_its_line(row),
                f"{outcome.library} | {outcome.inputs} | {outcome.found}{mark} |",
                flush=True,
            )
            failed += [row.name] * (not outcome.holds)
    sys.exit(f"these differ from their library: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
