"""The console in Chromium, against real servers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import joblib
import pandas
import pytest
from browser import DESKTOP, PHONE, chromium
from detectors import spotted, spotter
from edge_support import Agent, Listener, Mosquitto, write_group
from managed import ask, managed, model, under_load, weights
from models import doubler, inverter, tiny_text_classifier
from pictures import picture, turned
from PIL import Image
from selenium.webdriver import Keys
from sklearn.tree import DecisionTreeClassifier
from support import succeed

KEY = "a-key-that-manages-0123456789"
MARKUP = "<img src=x onerror=alert(1)>"
AWKWARD = 'it\'s "$HOME" `id` \\n\n@café & co'
STORY = f"""
    import os, time

    def predict(prompt: str, gate: str = ""):
        '''{MARKUP} goes on.'''
        print(prompt)
        yield prompt
        while gate and not os.path.exists(gate):
            time.sleep(0.02)
            yield ""
        assert prompt != "fail"
        yield " The end."
"""
MIXER = """
    from dataclasses import dataclass
    from typing import Literal
    from PIL.Image import Image

    @dataclass
    class Crop:
        width: int
        is_kept: bool = True

    def predict(note: str, crop: Crop, photo: Image | None = None, mode: Literal["a", "b"] = "a"):
        return {"note": note, "width": crop.width, "size": photo and photo.size, "mode": mode}
"""
HANDLER = f"""
def handle(data, context):
    return data and [{{"{MARKUP}": 0.75, "plain": 0.25}}]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def server(folder, classifier):
    """Its predictions are open. Each test deploys what else it needs."""
    sources = f"photos={classifier}", f"story={model(folder / 'story', STORY)}"
    with managed(folder / "home", *sources, env={"HAIZEN_API_KEY": KEY}) as running:
        running.expects_tracebacks = True
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def page(browser):
    browser.emulate()
    yield browser
    assert browser.errors() == []


def output_of_the_copy(page, language, folder, key=None):
    page.click(language)
    page.click("Copy")
    page.sees(f"Copied as {language}", within="#toast")
    program = ["bash"] if language == "curl" else [sys.executable]
    env = os.environ | {"HAIZEN_API_KEY": key or ""}
    finished = subprocess.run([*program, "-c", page.clipboard()], capture_output=True, cwd=folder, env=env)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.decode()


def copies(page, folder, key=None):
    return [output_of_the_copy(page, language, folder, key) for language in ("curl", "Python")]


def shown_json(page):
    return json.loads(page.find(".answer .output").get_attribute("textContent"))


def test_the_page_allows_only_its_own_files(server):
    reply = server.get("/")
    policy = reply.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert not re.search(r"unsafe|http|\*", policy)
    assert server.get("/", headers={"if-none-match": reply.headers["etag"]}).status_code == 304
    assert "OpenAPI" in server.get("/docs").text
    assert server.post(b"{}", "/", headers={"x-amz-target": "SageMaker.ListEndpoints"}).status_code == 403


def test_the_charts_follow_the_traffic(page, server):
    server.api.deploy("busy", model(server.home.with_name("busy"), "1 / (x - 2)"))
    page.open(server, "endpoints/busy")
    page.sees("No request has come yet")
    with under_load(f"{server.url}/predict/busy", clients=1):
        page.until(lambda: re.match(r"[1-9][\d,.]*/s", page.texts(".timeline dd")[0]))
        assert [server.post(body, "/predict/busy").status_code for body in ("2", "no")] == [500, 400]
        page.until(lambda: all(re.match(r"0\.\d+/s", each) for each in page.texts(".timeline dd")[-2:]))
        page.sees("queue", "handler", within=".legend")
    page.until(lambda: len(page.texts(".timeline svg .line")) == 6)
    assert page.texts(".timeline h2") == ["Requests", "Latency", "Queue", "Errors"]
    assert page.rows()[0].items() >= {"Version": "v1", "Traffic": "100%", "Failed": "1"}.items()

    page.find(".timeline .canvas").send_keys(Keys.ARROW_LEFT)
    assert re.fullmatch(r"\d\d:\d\d:\d\d", page.texts(".timeline .aside")[0])
    page.go("")
    page.sees("image → labels")
    assert next(row for row in page.rows() if "busy" in row["Endpoint"])["Latency"].endswith("ms")


def test_a_dropped_photo_gets_labels_and_the_copies_run(page, server, tmp_path):
    picture().save(file := tmp_path / "it's a photo.jpg")
    expected = server.answer(file.read_bytes(), "/predict/photos?top_k=8")
    page.open(server, "endpoints/photos/playground")
    page.click("Run")
    page.sees("Choose a photo first")
    page.fill(top_k=8)
    page.run(
        """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(arguments[0])], arguments[1]));
        document.querySelector(".drop").dispatchEvent(new DragEvent("drop", { dataTransfer }));""",
        list(file.read_bytes()),
        file.name,
    )
    page.sees("<b>bird</b>")
    assert page.texts(".bars .name") == [each["label"] for each in expected]
    assert copies(page, tmp_path) == [json.dumps(expected, separators=(",", ":")) + "\n", f"{expected}\n"]

    (tmp_path / "notes.jpg").write_text("not a photo")
    page.fill(file=tmp_path / "notes.jpg")
    page.sees("415", "Not an image")


def test_boxes_lie_on_what_was_found_in_a_turned_photo(page, server, tmp_path):
    settings = {"layout": "ssd", "resize": "stretch", "mean": 0, "std": 255, "labels": [MARKUP, "g", "b"]}
    server.api.deploy("spots", spotter(tmp_path / "m/spots.onnx", "ssd"), detection=settings)
    (tmp_path / "spot.jpg").write_bytes(turned(spotted((320, 240), ("red", (40, 80, 80, 120))), 6))
    page.open(server, "endpoints/spots/playground")
    page.fill(file=tmp_path / "spot.jpg")
    box, whole = page.find(".box").rect, page.find(".picture img").rect
    found = box["x"] - whole["x"], box["y"] - whole["y"], box["width"], box["height"]
    assert [each * 320 / whole["width"] for each in found] == pytest.approx([40, 80, 40, 40], abs=1.5)
    assert page.texts(".box") == [MARKUP]
    page.fill(threshold=0.999)
    page.click("Run")
    page.sees("Nothing was found")


def test_before_and_after(page, server, tmp_path):
    server.api.deploy("negative", inverter(tmp_path / "m/n.onnx"), task="image-to-image", pixel_range=[-1, 1])
    Image.new("RGB", (64, 48), "red").save(tmp_path / "red.png")
    page.open(server, "endpoints/negative/playground")
    page.fill(file=tmp_path / "red.png")

    def colour_at_a_quarter():
        page.find(".compare").screenshot(str(tmp_path / "shot.png"))
        shot = Image.open(tmp_path / "shot.png").convert("RGB")
        return shot.getpixel((shot.width // 4, shot.height // 2))

    assert colour_at_a_quarter() == (255, 0, 0)
    page.find(".compare input").send_keys(Keys.HOME)
    assert colour_at_a_quarter() == (0, 255, 255)
    for language in ("curl", "Python"):
        output_of_the_copy(page, language, tmp_path)
        assert Image.open(tmp_path / "answer.png").getpixel((0, 0)) == (0, 255, 255)
        (tmp_path / "answer.png").unlink()


def test_text_rows_and_tensors(page, server, tmp_path):
    table = pandas.DataFrame({"age": [1.0, 9.0], MARKUP: [0.0, 0.0]})
    joblib.dump(DecisionTreeClassifier().fit(table, ["young", "old"]), tmp_path / "ages.joblib")
    server.api.deploy("ages", tmp_path / "ages.joblib")
    server.api.deploy("mood", tiny_text_classifier(tmp_path / "mood"))
    server.api.deploy("double", doubler(tmp_path / "d/double.onnx"))

    page.open(server, "endpoints/mood/playground")
    page.fill(body="a good film " * 20)
    page.focused.send_keys(Keys.CONTROL, Keys.ENTER)
    page.sees("glad", "The text was cut to 40 tokens")

    page.go("endpoints/ages/playground")
    page.fill(age=8, **{MARKUP: 0})
    page.click("Run")
    page.until(lambda: page.texts(".bars .name") == ["old", "young"])
    page.click("File")
    table.to_csv(tmp_path / "ages.csv", index=False)
    page.fill(file=tmp_path / "ages.csv")
    page.until(lambda: [row["Label"] for row in page.rows()] == ["young", "old"])

    page.go("endpoints/double/playground")
    page.sees("x: float32 [?, 2]")
    page.click("Run")
    assert shown_json(page) == {"outputs": {"y": [[0, 0]]}}
    page.fill(body='{"inputs":\n{"x": [[1.5, 2]]}}')
    assert copies(page, tmp_path) == ['{"outputs":{"y":[[3.0,4.0]]}}\n', "{'outputs': {'y': [[3.0, 4.0]]}}\n"]


def test_a_functions_arguments_arrive_as_typed(page, server, tmp_path):
    server.api.deploy("mixer", model(tmp_path / "m", MIXER))
    picture(32, 24).save(tmp_path / 'a "b";c.png')
    page.open(server, "endpoints/mixer/playground")
    assert json.loads(page.find("[name=crop]").get_attribute("value")) == {"width": 0, "is_kept": True}
    page.fill(note=AWKWARD, crop='{"width": 7, "is_kept": false}', mode="b")
    page.click("Run")
    expected = {"note": AWKWARD, "width": 7, "size": None, "mode": "b"}
    assert [shown_json(page), *map(json.loads, copies(page, tmp_path))] == [expected] * 3

    page.fill(photo=tmp_path / 'a "b";c.png')
    page.sees("[32, 24]")
    expected["size"] = [32, 24]
    assert [shown_json(page), *map(json.loads, copies(page, tmp_path))] == [expected] * 3


def test_a_handlers_answer_is_drawn_as_labels(page, server, tmp_path):
    flags = "--model-name", "handled", "--version", 1, "--handler", model(tmp_path, HANDLER)
    succeed(*flags, "--export-path", tmp_path, program=Path(sys.executable).with_name("torch-model-archiver"))
    server.api.deploy("handled", tmp_path / "handled.mar")
    page.open(server, "endpoints/handled/playground")
    page.click("Text")
    page.fill(body="anything")
    page.click("Run")
    page.until(lambda: page.texts(".bars .name") == [MARKUP, "plain"])
    page.click("Report")
    page.sees("Nothing was compiled")


def test_a_stream_shows_as_it_comes_and_its_lines_reach_the_log(page, server, tmp_path):
    page.open(server, "endpoints/story/playground", KEY)
    page.sees(f"{MARKUP} goes on.")
    page.fill(prompt=MARKUP, gate=tmp_path / "gate")
    page.click("Run")
    page.until(lambda: page.text(".output") == MARKUP)
    page.click("Stop")
    page.sees("stopped after")
    page.click("Run")
    page.find(".output.flowing")
    (tmp_path / "gate").touch()
    page.until(lambda: page.text(".output") == f"{MARKUP} The end.")
    page.fill(prompt=AWKWARD)
    assert copies(page, tmp_path) == [f"{AWKWARD} The end."] * 2
    page.fill(prompt="fail")
    page.click("Run")
    page.sees("The stream was cut off")

    page.click("Logs")
    page.sees(MARKUP, "AssertionError", within=".log")
    page.fill(filter="IMG src")
    server.post(f"{MARKUP} again", "/predict/story")
    page.until(lambda: page.texts(".log li:not([hidden]) .text") == [MARKUP, MARKUP, f"{MARKUP} again"])


def test_the_report_places_each_build_and_says_why_one_won(page, server):
    (report,) = server.get("/console/model?endpoint=photos").json()["reports"]
    timed = sorted(
        (each for each in report["candidates"] if each["per_second"]), key=lambda c: c["per_second"]
    )
    names = ["{engine} {precision}".format(**each) for each in timed]
    winner = names[[each["outcome"] for each in timed].index("chosen")]
    page.open(server, "endpoints/photos/report")
    page.sees(f"{winner} won", "It gives the reference's numbers", "the fastest that holds")
    page.find(".mark")
    marks = page.run(
        "return [...document.querySelectorAll('.mark')].map(m => [m.querySelector('.point').cx.baseVal.value,"
        " m.textContent])"
    )
    assert [name for _, name in sorted(marks)] == names
    assert page.find(".mark.good").text == winner


def test_deploy_shadow_split_roll_back_and_undeploy(page, server, tmp_path):
    def traffic():
        return weights(server.api.endpoint("price"))

    page.open(server, "deploy", KEY)
    page.fill(name="price", source=tmp_path / "nothing.py")
    page.click("Deploy")
    page.sees("nothing.py", within="[role=alert]")
    page.fill(source=model(tmp_path / "one", "x"))
    page.click("Deploy")
    page.sees("No answer yet")
    page.click("Traffic")
    page.click("Deploy a version")
    page.fill(source=model(tmp_path / "two", "min(x, 3)"))
    page.click("Shadow")
    page.fill(shadow=100)
    page.click("Deploy")
    page.sees("No copy has been compared yet")
    assert [ask(server, "price", x) for x in (1, 2, 3, 4)] == [(1, 1), (1, 2), (1, 3), (1, 4)]
    page.sees("It agrees on 75% of 4 requests", "The last difference")

    page.fill(**{"weight-1": 70, "weight-2": 20}, shadow="None", sticky="X-User")
    page.click("Apply")
    page.sees("add up to 90", within="[role=alert]")
    page.fill(**{"weight-2": 30})
    page.click("Apply")
    page.until(lambda: [row["Traffic"] for row in page.rows()] == ["30%", "70%"])
    assert (traffic(), server.api.endpoint("price")["sticky"]) == ({1: 70, 2: 30}, "X-User")
    assert page.focused.text == "Apply"

    for button, verb, after in (("Roll back", "Roll back", {1: 100}), ("Switch to v2", "Switch", {2: 100})):
        page.click(button)
        page.confirm(verb)
        assert traffic() == after
    page.click("Remove v1")
    page.confirm("Remove")
    assert [row["Version"] for row in page.rows()] == ["v2"]
    page.click("Undeploy this endpoint")
    page.confirm("Undeploy")
    assert server.post("1", "/predict/price").status_code == 404


def test_a_job_is_started_cancelled_resumed_and_deleted(page, server, tmp_path):
    gated = (
        f"import os, time\ndef predict(x: int):\n while not os.path.exists('{tmp_path}/go'): time.sleep(0.02)"
    )
    server.api.deploy("gated", model(tmp_path / "m", gated))
    (tmp_path / "<b>in.jsonl").write_text('1\n2\n"three"\n')
    page.open(server, "jobs", KEY)
    page.fill(endpoint="gated", **{"from": tmp_path / "<b>in.jsonl", "to": tmp_path / "out.jsonl"})
    page.click("Start")
    page.sees("<b>in.jsonl", within="table")
    page.click("Cancel")
    page.confirm("Cancel the job")
    (tmp_path / "go").touch()
    page.click("Resume")
    page.sees("succeeded", "1 failed", within="table")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 3
    page.click("Delete")
    page.confirm("Delete")
    page.sees("No jobs yet")


def test_managing_is_unlocked_by_keyboard_alone(page, server):
    def tab_to(text):
        for _ in range(40):
            page.press(Keys.TAB)
            if page.focused.accessible_name.startswith(text):
                assert page.focused.value_of_css_property("outline-style") == "solid"
                return
        pytest.fail(f"Tab never reaches {text}")

    page.open(server)
    tab_to("Devices")
    page.press(Keys.ENTER)
    page.sees("This needs a key that manages")
    assert page.focused.tag_name == "h1"
    tab_to("Key")
    page.press("wrong", Keys.ENTER)
    page.sees("does not know this key")
    page.press(Keys.BACKSPACE * 5, KEY, Keys.ENTER)
    page.sees("This server watches no fleet")

    page.go("endpoints/story")
    page.sees("Versions")
    tab_to("Playground")
    page.press(Keys.ENTER)
    page.sees("No answer yet")
    tab_to("prompt")
    page.press("Once.")
    tab_to("Run")
    page.press(Keys.SPACE)
    page.sees("Once. The end.")


def test_every_view_fits_a_phone_names_its_controls_and_has_two_themes(page, server):
    def brightness(selector, of):
        return int(re.findall(r"\d+", page.find(selector).value_of_css_property(of))[1])

    page.emulate(PHONE, "dark")
    page.open(server, key=KEY)
    tabs = {"": "Where a", "/playground": "Drop a", "/report": " won", "/traffic": "Source", "/logs": "Logs"}
    views = {f"endpoints/photos{tab}": text for tab, text in tabs.items()}
    for place, text in (
        views | {"": "Build", "deploy": "Source", "jobs": "Start a", "devices": "fleet"}
    ).items():
        page.go(place)
        page.sees(text, within="main :is(.card, td)")
        assert page.run("return document.documentElement.scrollWidth") <= PHONE[0], place
        controls = page.driver.find_elements("css selector", "main :is(input, select, textarea, button)")
        assert all(each.accessible_name for each in controls if each.is_displayed()), place
    assert brightness("body", "background-color") < 40 < 200 < brightness("h1", "color")
    page.find("#theme").click()
    assert brightness("h1", "color") < 40 < 200 < brightness("body", "background-color")
    page.emulate(DESKTOP)
    loaded = page.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert {name.split("/")[2] for name in loaded} == {f"127.0.0.1:{server.port}"}


def test_a_closed_server_shows_each_key_only_its_own(page, tmp_path):
    file = model(tmp_path / "m", "x + 1")
    with managed(tmp_path / "home", f"open={file}", f"secret={file}") as server:
        key = server.api.create_key("narrow", endpoints=["open"])["key"]
        page.open(server, "endpoints/open/playground")
        page.sees("This server needs a key")
        page.fill(key=key)
        page.click("Unlock")
        page.fill(x=2)
        page.click("Run")
        assert [shown_json(page), *map(json.loads, copies(page, tmp_path, key))] == [3, 3, 3]
        assert key not in page.text("body")
        page.click("Logs")
        page.sees("This needs a key that manages")
        page.go("")
        page.sees("The charts need a key for all endpoints")
        assert "secret" not in page.text("body")
        page.go(f"endpoints/{MARKUP}")
        page.sees(f"There is no endpoint named {MARKUP}")
        server.api.revoke_key("narrow")
        page.sees("This server needs a key")
    page.sees("The server does not answer")


def test_devices(page, tmp_path):
    fleet = {"name": "shop", "keys": [succeed("fleet", "key", tmp_path / "fleet.key").stdout.strip()]}
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        group = write_group(tmp_path / "door", broker.url, fleet=fleet)
        failure = {"update": 7, "state": "failed", "reason": MARKUP, "waiting": 1200}
        client.send("haizen/shop/report/yard", failure, retain=True)
        with (
            Agent(group) as agent,
            managed(tmp_path / "home", "--fleet", group, env={"HAIZEN_API_KEY": KEY}) as server,
        ):
            page.open(server, "devices", KEY)
            page.sees("1 of 2", "failed 7", MARKUP, "1,200")
            assert [row["Link"] for row in page.rows()] == ["online", "offline"]
            agent.kill()
            page.sees("0 of 2")
            broker.stop()
            page.sees(str(broker.port), within=".notice.bad")
