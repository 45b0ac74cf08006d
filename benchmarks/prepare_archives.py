"""Make the archives with custom handlers, and texts for one of them. Argument: the output folder."""

import random
import sys
from pathlib import Path

from archiver import PEERS, archive

from haizen.host.quiet import disable_telemetry

disable_telemetry()

import timm  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SUBJECTS = (
    "The film",
    "Its plot",
    "The acting",
    "The music",
    "The last hour",
    "Every joke",
    "The camera work",
)
_VERDICTS = (
    "is a delight", "drags on", "never finds its feet", "is better than it has any right to be",
    "left me cold", "is fine, I suppose", "stays with you for days", "is hard to follow", "is not bad at all",
    "wastes a good idea",
)  # fmt: skip


def make_texts(folder: Path) -> None:
    """Reviews of one to eight sentences, many of them mixed."""
    chance, texts = random.Random(0), set()
    while len(texts) < 300:
        sentences = range(chance.randint(1, 8))
        texts.add(" ".join(f"{chance.choice(_SUBJECTS)} {chance.choice(_VERDICTS)}." for _ in sentences))
    folder.mkdir(exist_ok=True)
    for number, text in enumerate(chance.sample(sorted(texts), len(texts))):
        (folder / f"{number:03}.txt").write_text(text)


def main(out: Path) -> None:
    weights = out / "resnet50.pth"
    torch.save(timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True).state_dict(), weights)
    archive("custom", out, "--handler", str(PEERS / "torchserve_photos.py"), "--extra-files", str(weights))
    make_texts(out / "texts")
    for kind in (transformers.AutoTokenizer, transformers.AutoModelForSequenceClassification):
        kind.from_pretrained(TEXT_MODEL).save_pretrained(out / "sentiment")
    files = ",".join(map(str, (out / "sentiment").iterdir()))
    archive("text", out, "--handler", str(PEERS / "torchserve_text.py"), "--extra-files", files)


main(Path(sys.argv[1]))
