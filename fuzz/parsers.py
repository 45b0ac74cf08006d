"""One of targets/ under atheris. An input's first two bytes choose the reader, and the rest is its data."""

import hashlib
import importlib
import json
import random
import resource
import sys
import traceback
import warnings
from pathlib import Path

import atheris
from odd_values import changed

_MEMORY_BYTES = 2 * 10**9
_SLOW_SECONDS = 20
_WORDS = [
    b"!!int ", b"!!bool ", b"!!set ", b"!!timestamp ", b"!!binary ", b"&a ", b"*a", b"<<: ", b"? ", b"\\u",
    b"\\U", b"\\ud800", b"\xef\xbb\xbf", b"\xff\xfe", b"\r\n", b"\xff" * 8, b"\xff\xff\xff\x7f", b"9" * 20,
]  # fmt: skip

target, seconds, output = sys.argv[1], sys.argv[2], Path(sys.argv[3])
with atheris.instrument_imports(include=["haizen"]):
    module = importlib.import_module(f"targets.{target}")
READERS = module.READERS
found: set[str] = set()


def parts_of(value: object) -> list[object]:
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value, *(part for each in inner for part in parts_of(each))]


def json_in(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


PARTS = [[part for seed in reader.seeds for part in parts_of(json_in(seed))] for reader in READERS]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    chance, body = random.Random(seed), data[2:]
    number = (int.from_bytes(data[:2]) if chance.random() < 0.9 else chance.getrandbits(16)) % len(READERS)
    if chance.random() < 0.8 and (value := json_in(body)) is not None:
        body = json.dumps(changed(value, chance, PARTS[number])).encode()
    elif chance.random() < 0.15:
        at, word = chance.randint(0, len(body)), chance.choice(_WORDS)
        body = body[:at] + word + body[at + chance.choice([0, len(word)]) :]
    else:
        body = atheris.Mutate(body, max_size - 2)
    return (number.to_bytes(2) + body)[:max_size]


def try_one(data: bytes) -> None:
    """It goes on after a finding, and keeps one input for each place that failed."""
    reader = READERS[int.from_bytes(data[:2]) % len(READERS)]
    try:
        reader.read(data[2:])
    except reader.refusal:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = ([frame for frame in frames if "/haizen/" in frame.filename] or frames)[-1]
        name = f"{Path(last.filename).stem}-{last.lineno}-{type(error).__name__}"
        if name not in found:
            found.add(name)
            (output / "findings" / f"{name}.input").write_bytes(data[2:])
            report = f"{reader.name}\n{traceback.format_exc()}"
            (output / "findings" / f"{name}.txt").write_text(report, errors="replace")


(corpus := output / "corpus").mkdir(exist_ok=True)
for number, reader in enumerate(READERS):
    for body in reader.seeds:
        seed = number.to_bytes(2) + body
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
flags = [f"-max_total_time={seconds}", f"-timeout={_SLOW_SECONDS}", f"-artifact_prefix={output}/findings/"]
atheris.Setup(
    [sys.argv[0], str(corpus), "-max_len=16384", "-len_control=0", *flags], try_one, custom_mutator=mutate
)
atheris.Fuzz()
