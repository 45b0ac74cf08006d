"""Secrets, captured requests and samples stay out of an image and out of a fleet's release."""

import hashlib
import os
import shutil
import stat
import subprocess
import tarfile

import pytest
from aws_support import pack
from managed import model
from support import ROOT, succeed

from haizen.core.errors import SetupError
from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.deploy.edge.fleet.artifacts import Artifacts
from haizen.deploy.edge.group import Workload
from haizen.deploy.image import write_context
from haizen.host.files import sha256_of
from haizen.runtime.bundles.archive import unpack_archive, write_archive
from haizen.runtime.bundles.checks import Check, read_checks, write_checks
from haizen.runtime.bundles.manifest import CHECKS_FILE, read_manifest

PRIVATE = {
    "key.pem": "-----BEGIN PRIVATE KEY-----\nSECRET",
    "conf/robot.json": '{"type": "service_account", "private_key_id": "SECRET"}',
    "prod.env": "DB=SECRET",
    "setup.sh": "export DB_PASSWORD=SECRET123\n",
    "conf/db.yaml": "db:\n  password: SECRET123\n",
    "secrets/db": "SECRET",
    ".aws/config": "SECRET",
    "seen/m/records/20260101T000000000000Z-0123abcd.json": "SECRET",
    "seen/m/inputs/20260101T000000000000Z-0123abcd.jpg": "SECRET",
    f"live/m/{hashlib.sha1(b'SECRET').hexdigest()}.txt": "SECRET",
    "texts/a.txt": "SECRET",
}
PUBLIC = {
    "ca.pem": "-----BEGIN CERTIFICATE-----",
    "vocab.json": '{"password": 123456, "secret": 7}',
    "conf/template.yaml": "password: ${DB_PASSWORD}\napi_key: null\n",
    "tokens.txt": "a\nb",
    "conf/size.json": "{}",
    f"{'0' * 40}.bin": "Named after a commit.",
    "requirements.txt": "a @ https://host/a.whl?raw=true\nb @ git+ssh://git@host/b.git@v1\n",
}


@pytest.fixture
def source(tmp_path):
    for name, text in (PRIVATE | PUBLIC).items():
        (path := tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-16" if name == "conf/robot.json" else "utf-8")
    return model(tmp_path / "m", "x")


def carried(base, **models):
    """The release's files."""
    artifacts, workload = Artifacts(base, "http://store", ()), Workload(models=models)
    artifacts.note_the_samples(workload)
    artifacts.carry(workload)
    return list(artifacts.held().values())


def test_an_image_holds_nothing_private_and_takes_its_variables_at_the_start(source, tmp_path):
    context = tmp_path / "context"
    flags = "--samples", source.with_name("texts"), "--env", "WORD=SECRET"
    assert "key.pem is left out" in succeed("image", source, *flags, "-o", context).stderr
    files = context / "model/files"
    assert {str(each.relative_to(files)) for each in files.rglob("*") if each.is_file()} == {
        *PUBLIC,
        "model.py",
    }
    assert stat.S_IMODE(context.stat().st_mode) == 0o700
    entry = (context / "entrypoint").read_text()
    assert "SECRET" not in entry

    def start(*arguments, **env):
        script = entry.replace("/opt/haizen/venv/bin/haizen", r"printf '%s\n'")
        command = ["sh", "-c", script, "entrypoint", "serve", *arguments]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    assert start("--port=1", WORD="$(x) 'y'").stdout.splitlines()[-2:] == ["--env=WORD=$(x) 'y'", "--port=1"]
    assert start("--env", "WORD=a").stdout.splitlines()[-2:] == ["--env", "WORD=a"]
    assert (bare := start()).returncode != 0
    assert "WORD: the model needs this variable" in bare.stderr


def test_a_release_holds_nothing_private(source, tmp_path):
    artifacts = Artifacts(tmp_path, "http://store", ())
    other = ModelSpec(source="other.onnx", samples="m/texts")
    artifacts.note_the_samples(Workload(models={"other": other}))
    artifacts.carry(Workload(models={"m": ModelSpec(source="m/model.py")}))
    with tarfile.open(*artifacts.held().values()) as archive:
        assert {each.name for each in archive if each.isfile()} == {*PUBLIC, "model.py"}
    with pytest.raises(SetupError, match="m has samples, which every device would get"):
        carried(tmp_path, m=ModelSpec(source="m/model.py", samples="m/texts"))
    assert len(carried(tmp_path, m=ModelSpec(source="m/model.py", samples="m/texts", keep_samples=True))) == 2
    _, samples = carried(
        tmp_path, m=ModelSpec(source="m/model.py", samples="m/seen/m/inputs", keep_samples=True)
    )
    with tarfile.open(samples) as archive:
        assert sum(each.isfile() for each in archive) == 1
    with pytest.raises(SetupError, match="m has HF_TOKEN in its env"):
        carried(tmp_path, m=ModelSpec(source="m/model.py", env={"HF_TOKEN": "x"}))


def test_a_bundle_beside_the_code_loses_its_samples(source, tmp_path):
    def has_samples(bundle):
        return any(each.is_sample for each in read_checks(unpack_archive(bundle, "it") / CHECKS_FILE))

    released = ROOT / "tests/formats/0.1.0/bundles/tensors.haizen"
    folder = shutil.copytree(unpack_archive(released, "it"), tmp_path / "unpacked")
    checks = read_checks(folder / CHECKS_FILE)
    write_checks(
        folder / CHECKS_FILE, [*checks, Check(checks[0].feeds, checks[0].expected, checks[0].expected)]
    )
    manifest = read_manifest(folder)
    manifest.files[CHECKS_FILE] = sha256_of(folder / CHECKS_FILE)
    write_archive(folder, manifest, bundle := source.with_name("mood.haizen"), keep_samples=True)
    assert has_samples(bundle)
    write_context(CompileOrder("m", ModelSpec(source=str(source)), output=str(tmp_path / "out")), (), None)
    with tarfile.open(*carried(tmp_path, m=ModelSpec(source="m/model.py"))) as archive:
        archive.extractall(tmp_path / "release", filter="data")
    copies = [tmp_path / "out/model/files/mood.haizen", tmp_path / "release/mood.haizen"]
    copies += carried(tmp_path, m=ModelSpec(source="m/mood.haizen"))
    assert list(map(has_samples, copies)) == [False] * 3
    assert has_samples(*carried(tmp_path, m=ModelSpec(source="m/mood.haizen", keep_samples=True)))
    with pytest.raises(SetupError, match=r"has mood\.haizen, and it holds samples"):
        carried(tmp_path, m=ModelSpec(source=str(pack(tmp_path / "model.tar.gz", {"mood.haizen": bundle}))))


def test_a_context_with_a_bundle_can_be_written_again(source, tmp_path):
    shutil.copy(ROOT / "tests/formats/0.1.0/bundles/tensors.haizen", source.parent)
    for _ in range(2):
        write_context(
            CompileOrder("m", ModelSpec(source=str(source)), output=str(tmp_path / "out")), (), None
        )
    assert list((tmp_path / "out").rglob("*.haizen")) == [tmp_path / "out/model/files/tensors.haizen"]


def test_what_cannot_be_left_out_is_refused(source, tmp_path):
    def image(source, **options):
        write_context(
            CompileOrder("m", ModelSpec(source=str(source), **options), str(tmp_path / "out")), (), None
        )

    archive = pack(tmp_path / "model.tar.gz", {"code/inference.py": "", "code/key.pem": PRIVATE["key.pem"]})
    source.with_name("p.yaml").write_text("steps:\n  a: {source: a.onnx, samples: texts}\n")
    for given, message in (
        (archive, r"has code/key\.pem"),
        (source.with_name("p.yaml"), "names the samples texts"),
    ):
        with pytest.raises(SetupError, match=message):
            image(given)
        with pytest.raises(SetupError, match=message):
            carried(tmp_path, m=ModelSpec(source=str(given)))
    with pytest.raises(SetupError, match="--preprocess would not reach the container"):
        image(archive, preprocess="0-1")
    source.with_name("requirements.txt").write_text("flask\n--extra-index-url https://me:pw@index/simple\n")
    with pytest.raises(SetupError, match="line 2 has a URL with a password"):
        image(source)
    with pytest.raises(SetupError, match="line 2 has a URL with a password"):
        carried(tmp_path, m=ModelSpec(source="m/model.py"))
    assert not (tmp_path / "out").exists()
