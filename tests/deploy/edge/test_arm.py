"""The edge install for aarch64: its wheels, run by Debian's arm64 Python under qemu-user."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from edge_support import Agent, Listener, Mosquitto, write_group
from pictures import picture, saved
from support import ROOT, compile_report, need, predictions, uv

pytestmark = pytest.mark.slow

CPU = "cortex-a53"  # A Raspberry Pi 3's, which has none of the later extensions.
CPUINFO = (
    "processor\t: {}\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n"
    "CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\nCPU revision\t: 4\n\n"
)
HEAVY = ("torch", "openvino", "nncf", "tensorflow", "scipy")


def run(*command, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr[-2000:]
    return finished.stdout


def unpack_debians_python(folder):
    """With an apt state of its own, so that nothing on this machine changes."""
    for part in ("lists/partial", "archives/partial", "root"):
        (folder / part).mkdir(parents=True)
    (folder / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "APT::Sandbox::User": "root"}
    settings |= {"Dir::State": folder, "Dir::State::status": folder / "status", "Dir::Cache": folder}
    settings |= {"Acquire::Languages": "none"}
    apt = ["apt-get", "-qy", *(f"-o{key}={value}" for key, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in folder.glob("archives/*.deb"):
        run("dpkg-deb", "-x", package, folder / "root")
    if not (folder / "root/lib").exists():  # Where /usr is merged.
        (folder / "root/lib").symlink_to("usr/lib")
    # Older qemu shows the host's, on which ONNX Runtime crashes. It prefers any file that is under its root.
    (folder / "root/proc").mkdir(exist_ok=True)
    (folder / "root/proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))
    return (folder / "root/usr/bin/python3").resolve()


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory, wheel):
    """A `haizen` command, and the names of the packages that it has."""
    need(shutil.which("qemu-aarch64") and shutil.which("apt-get"), "this needs Debian, with qemu-user")
    folder = tmp_path_factory.mktemp("arm")
    python, packages = unpack_debians_python(folder / "apt"), folder / "packages"
    platform = ("--python-platform", "aarch64-manylinux_2_31", "--python-version", python.name[6:])
    install = ("install", "--target", packages, "--only-binary", ":all:", "-c", ROOT / "constraints.txt")
    uv("pip", *install, *platform, f"{wheel}[edge]")
    names = {each.name.partition("-")[0] for each in packages.glob("*.dist-info")}
    shutil.rmtree(packages / "onnx")  # Only compiling needs it.

    # It is its own sys.executable, so that the processes which it starts are emulated too.
    (wrapper := folder / "python").write_text(
        f'#!/bin/sh\nexport PYTHONHOME="{python.parents[1]}" PYTHONPATH="{packages}"\n'
        f'exec qemu-aarch64 -cpu {CPU} -L "{python.parents[2]}" -0 "$0" "{python}" "$@"\n'
    )
    (command := folder / "haizen").write_text(f'#!/bin/sh\nexec "{wrapper}" -m haizen "$@"\n')
    for script in (wrapper, command):
        script.chmod(0o755)
    yield command, names
    shutil.rmtree(folder)


def test_the_edge_install_is_all_wheels_and_nothing_heavy(on_arm):
    _, names = on_arm
    assert {"onnxruntime", "paho_mqtt", "cryptography"} <= names
    assert names.isdisjoint(HEAVY)


def test_an_arm64_bundle_checks_itself_and_answers_over_mqtt(on_arm, classifier, tmp_path):
    (samples := tmp_path / "samples").mkdir()
    for seed in range(110):
        (samples / f"{seed}.jpg").write_bytes(saved(picture(96, 80, seed)))
    flags = ("--target", "linux-arm64", "--samples", samples, "--keep-samples", "--min-agreement", 0.8)
    compile_report(classifier, "-o", tmp_path / "r.haizen", *flags)
    (expected,) = predictions(classifier, samples / "0.jpg")
    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        routes = [{"topic": "photos/+", "to": "r", "reply": "results"}]
        group = write_group(
            tmp_path / "pi", broker.url, models={"r": {"source": "../r.haizen"}}, subscriptions=routes
        )
        with Agent(group, program=on_arm[0]).ready(seconds=600) as agent:
            found = client.ask("photos/door", (samples / "0.jpg").read_bytes(), "results")
    assert found[0] == expected[0] | {"score": pytest.approx(expected[0]["score"], abs=0.02)}
    plan = json.loads(next(Path(agent.home).glob("cache/plans/*.json")).read_text())
    assert plan["machine"]["features"][0] == "aarch64"
    verdicts = {each["build"]["precision"]: each["outcome"] for each in plan["candidates"]}
    assert verdicts.keys() == {"float32", "int8"}
    assert sorted(verdicts.values()) == ["chosen", "passed"]
