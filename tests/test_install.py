"""The base install, made outside the checkout: from a wheel, and from a git URL."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT, error_line, library, need, predictions, serve, succeed, uv
from tiny_hub_models import as_a_sentence_model, tiny_text_model

pytestmark = pytest.mark.slow

RESNET = "hf:timm/resnet18.a1_in1k"


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that uncommitted changes are tested too."""
    need((ROOT / ".git").exists(), "this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm copy"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory, wheel):
    """uv installs it here, and pip does in the test of `haizen image`."""
    folder = tmp_path_factory.mktemp("base")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    uv("pip", "install", "--python", folder, wheel)
    installed = {each.name.partition("-")[0] for each in folder.glob("lib/*/site-packages/*.dist-info")}
    assert ("onnxruntime" in installed, "torch" in installed) == (True, False)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.fixture
def cat(photos):
    return next(photo for photo in photos if photo.name.startswith("283"))


def test_the_main_job_from_a_wheel_and_then_offline_from_git(environment, repository, cat, tmp_path):
    base = {"program": environment / "haizen", "cwd": tmp_path}
    env = {"HAIZEN_HOME": str(tmp_path / "home"), "HF_HOME": str(tmp_path / "hub")}
    with serve(RESNET, env=env, **base) as server:
        answer = json.loads(
            run("curl", "-sS", "--data-binary", f"@{cat}", f"localhost:{server.port}/predict")
        )
        assert "downloading model.safetensors" in server.log
        assert {server.get(path).status_code for path in ("/", "/console/views/home.js")} == {200}
    assert (answer[0]["label"], answer[0]["index"]) == ("Persian cat", 283)

    pip = sys.executable, "-m", "pip", "--python", environment / "python"
    run(*pip, "install", "--force-reinstall", "--no-deps", f"git+file://{repository}")
    assert predictions(RESNET, cat, env=env | {"HF_ENDPOINT": "http://127.0.0.1:9"}, **base) == [answer]


def test_the_wheel_holds_every_file_of_the_package(wheel, repository):
    source = repository / "src"
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert {name.rpartition(".")[2] for name in wanted} >= {"js", "css", "html", "binpb", "txt", "typed"}


def test_a_missing_extra_gives_the_install_command(environment, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/constants.pkl", b"")
    (deit := tmp_path / "deit").mkdir()
    config = {"model_type": "deit", "architectures": ["DeiTForImageClassification"], "num_channels": 3}
    (deit / "config.json").write_text(json.dumps(config))
    (deit / "preprocessor_config.json").write_text('{"image_processor_type": "DeiTImageProcessor"}')
    (deit / "model.safetensors").touch()
    for source in (tmp_path / "m.pt", deit):
        line = error_line("serve", source, "--port", 0, program=environment / "haizen")
        assert 'pip install ".[torch]"' in line


def test_a_transformer_is_compiled_without_pytorch_from_bfloat16(environment, tmp_path):
    folder = as_a_sentence_model(tiny_text_model(tmp_path / "m"))
    library("transformers").AutoModel.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    (tmp_path / "a.txt").write_text("Hello, Wörld")
    (vector,) = predictions(folder, tmp_path / "a.txt", program=environment / "haizen")
    model = library("sentence_transformers").SentenceTransformer(str(folder), device="cpu").float()
    assert vector == pytest.approx(model.encode("Hello, Wörld"), abs=1e-4)


def test_a_bundle_made_with_pytorch_is_served_without_it(environment, tmp_path):
    model = as_a_sentence_model(tiny_text_model(tmp_path / "electra", "electra", embedding_size=8))
    succeed("compile", model, "-o", tmp_path / "m.haizen")
    (tmp_path / "a.txt").write_text("Hello, Wörld")
    arguments = (tmp_path / "m.haizen", tmp_path / "a.txt")
    (vector,) = predictions(*arguments, program=environment / "haizen")
    assert vector == pytest.approx(predictions(*arguments)[0], abs=1e-4)
