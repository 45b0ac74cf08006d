"""`haizen serve model.py`."""

import base64
import io
import json
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openapi_spec_validator import validate
from PIL import Image
from support import ROOT, error_line, haizen, message_of, predictions, serve, wait_until

MODELS = """
    import asyncio, dataclasses, os, sys, threading, time
    from typing import Literal

    import numpy, numpy.typing, PIL.Image, pydantic
    import haizen

    def shout(text: str, times: int = 1, mood: Literal["calm", "loud"] = "calm") -> str:
        '''Says it again.'''
        return (text.upper() if mood == "loud" else text) * times

    def backwards(data: bytes) -> bytes:
        return data[::-1]

    def size(photo: PIL.Image.Image) -> dict:
        return {"size": photo.size, "mode": photo.mode}

    def thumbnail(photo: PIL.Image.Image) -> PIL.Image.Image:
        return photo.resize((2, 1))

    def halves(values: numpy.typing.NDArray[numpy.float32]) -> numpy.ndarray:
        assert values.dtype == "float32"
        return 1 / values

    @dataclasses.dataclass
    class House:
        rooms: int
        garden: bool = False

    def price(house: House) -> House:
        return House(house.rooms + 1, house.garden)

    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(gt=0)
        box: tuple[int, int] = pydantic.Field((1, 1), strict=True, exclude=True)

    def order(order: Order) -> Order:
        return Order(count=order.count * 2)

    @dataclasses.dataclass
    class Sizes:
        widths: "dict[str, int]"
        heights: "dict[str, int]"
        depths: "dict[str, int]"
        weights: "dict[str, int]"

    @dataclasses.dataclass
    class Counts:
        each: "list[pydantic.PositiveInt]"

    @dataclasses.dataclass
    class Parcel:
        sizes: Sizes | None
        counts: Counts

    def weigh(parcel: Parcel, least: float = float("-inf")) -> float:
        return max(sum(parcel.counts.each), least)

    class Loaded:
        def load(self):
            self.thread, self.loads = threading.get_ident(), getattr(self, "loads", 0) + 1

        def answer(self, anything):
            return [anything, self.loads, self.thread == threading.get_ident()]

    @haizen.options(batch_size=4, batch_delay=60)
    def batched(words: list[str]) -> list[str]:
        if "bad" in words:
            raise haizen.BadInput("not that word")
        return [f"{word} of {len(words)}" for word in words]

    meeting = threading.Barrier(3)

    @haizen.options(concurrency=3)
    def threaded(text: str) -> int:
        return meeting.wait(20)

    gathering = asyncio.Barrier(3)

    async def awaited(text: str) -> int:
        return await gathering.wait()

    busy = threading.Lock()

    def unsafe(text: str) -> bool:
        is_alone = busy.acquire(blocking=False)
        time.sleep(0.05)
        busy.release()
        return is_alone

    def noisy(text: str) -> str:
        print("printed", text)
        os.write(1, b"written \\xff\\n")
        print("complained", file=sys.stderr)
        return text

    def odd(text: str):
        return {"nan": {"score": float("nan")}, "object": object()}[text]
"""
NAMES = (
    "shout backwards size thumbnail halves price order weigh Loaded batched threaded awaited unsafe noisy odd"
)


def written(folder, source, name="model.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return folder / name


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    file = written(tmp_path_factory.mktemp("python"), MODELS)
    with serve(*(f"{name}={file}:{name}" for name in NAMES.split())) as server:
        yield server


def at_once(server, name, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: server.post(body, f"/predict/{name}"), bodies))


def test_arguments_come_from_the_body_the_query_a_form_or_json(server):
    assert server.post("é", "/predict/shout?times=2&mood=loud").text == "ÉÉ"
    assert server.post(None, "/predict/shout", data={"text": "a b", "times": 2}).text == "a ba b"
    assert server.post(None, "/predict/shout", files={"file": b"12"}, data={"times": 2}).text == "1212"
    assert server.answer(None, "/predict/shout", json={"text": "a", "times": 3}) == "aaa"
    many = {"instances": ["a", {"text": "b", "mood": "loud"}], "parameters": {"times": 2}}
    assert server.answer(None, "/predict/shout", json=many) == {"predictions": ["aa", "BB"]}
    assert server.post("a", "/predictions/shout?times=2").text == "aa"


def test_each_kind_of_hint(server):
    assert server.post(b'{"\x00', "/predict/backwards").content == b'\x00"{'
    photo, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (4, 3)).save(photo, "JPEG", exif=exif)
    for body in (photo.getvalue(), b'{"b64": "%s"}' % base64.b64encode(photo.getvalue())):
        assert server.answer(body, "/predict/size") == {"size": [3, 4], "mode": "RGB"}
    assert Image.open(io.BytesIO(server.post(photo.getvalue(), "/predict/thumbnail").content)).size == (2, 1)
    np.save(array := io.BytesIO(), np.array([[2.0, 4.0]]))
    for body in (array.getvalue(), b"[[2, 4]]"):
        assert server.answer(body, "/predict/halves") == [[0.5, 0.25]]
    assert server.answer(b'{"rooms": 2}', "/predict/price") == {"rooms": 3, "garden": False}
    assert server.answer(b'{"count": 2, "box": [1, 2]}', "/predict/order") == {"count": 4}
    assert server.answer(b'{"a": 1}', "/predict/Loaded") == [{"a": 1}, 1, True]
    assert server.answer(b"nan", "/predict/odd") == {"score": "NaN"}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("shout?times=many", b"a", 400, "times: Expected `int`"),
        ("shout?mood=sad", b"a", 400, "mood: Invalid enum value 'sad'"),
        ("shout?time=2", b"a", 400, "there is no parameter 'time'; shout takes: text, times, mood"),
        ("shout", b'{"times": 2}', 400, "'text' is missing"),
        ("shout", b"", 400, "the body is empty"),
        ("shout", b"\xff", 400, "not valid utf-8"),
        ("shout", b'{"instances": ["a", 1]}', 400, "instance 1: text: Expected `str`"),
        ("size", b"words", 415, "not an image"),
        ("halves", b"[[1], [1, 2]]", 400, "values: "),
        ("price", b'{"rooms": "two"}', 400, "Expected `int`, got `str` - at `house.rooms`"),
        ("price", b'{"rooms": 1, "gardn": true}', 400, "there is no field 'gardn'"),
        ("order", b'{"count": 0}', 400, "count: Input should be greater than 0"),
        ("weigh", b'{"sizes": null, "counts": {"each": [0]}}', 400, "should be greater than 0"),
        ("odd", b"object", 500, "cannot be sent as JSON"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(server, path, body, status, words):
    assert words in message_of(server.post(body, f"/predict/{path}"), status)


def test_the_schema_comes_from_the_hints(server):
    document = server.get("/openapi.json").json()
    validate(document)
    assert "Infinity" not in json.dumps(document)  # JSON has no such number.
    shout = document["paths"]["/predict/shout"]["post"]
    assert shout["description"] == "Says it again."
    assert {each["name"]: each["schema"] for each in shout["parameters"]}["times"] == {
        "type": "integer",
        "default": 1,
    }
    schemas = document["components"]["schemas"]
    assert schemas["price.House"]["required"] == ["rooms"]
    order = document["paths"]["/predict/order"]["post"]["requestBody"]["content"]["application/json"]
    assert order["schema"]["anyOf"][0]["properties"]["count"]["exclusiveMinimum"] == 0
    assert "Says it again." in server.get("/docs").text


def test_a_batch_forms_and_a_bad_input_fails_alone(server):
    assert [each.text for each in at_once(server, "batched", list("abcd"))] == [
        f"{word} of 4" for word in "abcd"
    ]
    replies = at_once(server, "batched", ["a", "bad", "c", "d"])
    assert message_of(replies.pop(1), 400) == "not that word"
    assert [each.text[0] for each in replies] == list("acd")


def test_calls_overlap_only_if_the_code_asks_or_is_async(server):
    for name in ("threaded", "awaited"):
        assert sorted(each.json() for each in at_once(server, name, list("abc"))) == [0, 1, 2]
    assert [each.json() for each in at_once(server, "unsafe", list("abcd"))] == [True] * 4


def test_what_it_prints_reaches_the_log_under_its_name(server):
    assert server.post("hello", "/predict/noisy").text == "hello"
    for line in ("[noisy] printed hello\n", "[noisy] written \\xff\n", "[noisy] complained\n"):
        wait_until(lambda line=line: line in server.log)


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("x = 1", "defines no function or class to serve"),
        ("def a(x): ...\ndef b(x): ...", "it defines a, b; name one `predict`"),
        ("def predict(): ...", "must take the request as a parameter"),
        ("def predict(*inputs): ...", "must name each of its parameters"),
        ("import socket\ndef predict(x: socket.socket): ...", "a parameter's type must be made of"),
        ("def predict(x: 'Gone'): ...", "must resolve at run time"),
        ("class M:\n def a(self, x): ...\n def b(self, x): ...", "one public method"),
        (
            "class M:\n def __init__(self, path): ...\n def predict(self, x): ...",
            "M() must need no arguments",
        ),
        ("import haizen\n@haizen.options(batch_size=2)\ndef f(x: str): ...", "must take a list"),
        (
            "import haizen\n@haizen.options(batch_size=2)\ndef f(x: list[str]): yield x",
            "a generator cannot be batched",
        ),
        (
            "import haizen\n@haizen.options(concurrency=0)\ndef f(x): ...",
            "concurrency must be a whole number",
        ),
    ],
)
def test_a_wrong_signature_is_refused_at_the_start_with_its_rule(tmp_path, source, rule):
    assert rule in error_line("serve", written(tmp_path, source), "--port", 0)


def test_errors_show_the_users_own_traceback(tmp_path):
    written(tmp_path, "import no_such_module", "helper.py")
    failed = haizen("serve", written(tmp_path, "import helper"), "--port", 0)
    assert re.findall(r'File ".*/(.*)"', failed.stderr) == ["model.py", "helper.py"]
    assert failed.stderr.endswith("model.py: ModuleNotFoundError: No module named 'no_such_module'\n")
    failed = haizen("predict", written(tmp_path, "def predict(x: str): return 1 / 0"), "-", input="a")
    assert re.findall(r'File ".*/(.*)"', failed.stderr) == ["model.py"]
    assert "the model failed: ZeroDivisionError" in failed.stderr


@pytest.mark.parametrize(("retry", "runs"), [(True, 2), (False, 1)])
def test_code_can_opt_out_of_the_retry_after_a_crash(tmp_path, retry, runs):
    source = f"""
        import os, haizen
        @haizen.options(retry={retry})
        def predict(text: str):
            print("ran")
            os._exit(1)
    """
    with serve(written(tmp_path, source)) as server:
        assert "exited with status 1" in message_of(server.post("a"), 500)
        assert server.log.count("[model] ran") == runs


def test_load_gives_the_answers_that_serve_does(tmp_path, classifier, photo_server, photos):
    source = f"""
        import haizen, PIL.Image
        model = haizen.load({str(classifier)!r})
        def predict(data: bytes):
            import io
            return [model(data), *model.batch([PIL.Image.open(io.BytesIO(data))], top_k=1)]
    """
    ((from_bytes, from_an_image),) = predictions(written(tmp_path, source), photos[0])
    served = photo_server.answer(photos[0].read_bytes())
    assert from_bytes == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in served]
    assert [each["index"] for each in from_an_image] == [served[0]["index"]]


@pytest.mark.slow
def test_the_example_around_a_compiled_model(photos):
    assert predictions(ROOT / "examples" / "classify.py", photos[0]) == ["tench, Tinca tinca"]


def test_a_factorys_instance_is_served_and_a_setting_is_not_taken_for_data(tmp_path):
    source = """
        class Model:
            weight = 0

            @classmethod
            def load(cls):
                made = cls()
                made.weight = 5
                return made

            def predict(self, row: dict, times: int = 1):
                return row["x"] * self.weight * times
    """
    with serve(written(tmp_path, source)) as server:
        assert [server.answer(json=body) for body in ({"x": 1}, {"row": {"x": 1}, "times": 2})] == [5, 10]
        assert "takes: row, times" in message_of(server.post(json={"x": 1, "times": 2}), 400)
