"""TorchServe's own archiver."""

import subprocess
import sys
from pathlib import Path

PEERS = Path(__file__).parent / "peers"


def archive(name: str, out: Path, *options: str) -> None:
    archiver = Path(sys.executable).with_name("torch-model-archiver")
    subprocess.run(
        [archiver, "--model-name", name, "-v", "1", "--export-path", out, "-f", *options], check=True
    )
