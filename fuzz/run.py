"""Fuzz our parsers with atheris, and our HTTP API with schemathesis. See docs/internals/testing.md."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGETS = [*sorted(path.stem for path in (HERE / "targets").glob("*.py")), "api"]


def fuzz(target: str, seconds: int, output: Path) -> bool:
    """Generated input may name any host or file, so it meets only loopback and a scratch folder."""
    shutil.rmtree(findings := output / "findings", ignore_errors=True)
    findings.mkdir(parents=True)
    script = HERE / ("api.py" if target == "api" else "parsers.py")
    offline = ["unshare", "-rn", sys.executable, HERE.parent / "tests/scenarios/offline.py"]
    imports = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as scratch, (output / "log").open("w") as log:
        finished = subprocess.run(
            ["nice", *offline, script, target, str(seconds), output],
            cwd=scratch,
            env=os.environ | {"HAIZEN_HOME": f"{scratch}/home", "PYTHONPATH": imports, "TMPDIR": scratch},
            stdout=log,
            stderr=log,
        )
    lines = (output / "log").read_text(errors="replace").splitlines()
    found = sorted(findings.iterdir())
    summary = next((line for line in reversed(lines) if line.startswith("Done ")), "It ended early")
    print(f"{target}: {summary}; {len({path.stem for path in found})} findings; see {output}", flush=True)
    return not (found or finished.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=HERE.parent / "build/fuzz")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}; the targets are: {', '.join(TARGETS)}")
    if arguments.seconds < 1:
        parser.error("--seconds must be 1 or more")
    output = arguments.output.resolve()
    passed = [fuzz(each, arguments.seconds, output / each) for each in arguments.targets or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
