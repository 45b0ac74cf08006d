"""Give a server a bundle that it can answer from while the builds are tried."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from haizen.core.version import __version__
from haizen.host import cpu
from haizen.host.child import explain
from haizen.host.log import log
from haizen.host.progress import EARLY_APPROVED, EARLY_WRITTEN, report
from haizen.host.turns import EARLY_FOLDER, make_locks
from haizen.runtime.bundles.checks import Check, write_checks
from haizen.runtime.bundles.manifest import (
    CHECKS_FILE,
    FORMAT,
    Build,
    Candidate,
    Layout,
    Machine,
    Manifest,
    Model,
    Plan,
    checksums,
    write_manifest,
)

EARLY_SAMPLES = 12  # How many samples are checked before the first answer.


class EarlyBundle:
    """Does nothing unless a server has asked for early answers.

    The bundle is written before the model is compared with its library, so that a worker can load and check
    it meanwhile. The server sends that worker no request until `approve`.
    """

    def __init__(self) -> None:
        self.is_wanted, self._awaits_approval = EARLY_FOLDER in os.environ, False

    def write(self, workspace: Path, model: Model, agreement: str, checks: Sequence[Check]) -> None:
        """Only the first call writes. A graph on which no check ran waits for the end of its compile."""
        is_due, self.is_wanted = self.is_wanted and any(check.expected for check in checks), False
        if not is_due:
            return
        folder = Path(os.environ[EARLY_FOLDER])
        samples = [check for check in checks if check.is_sample][:EARLY_SAMPLES]
        try:
            # Sessions load on first use, and by then the workspace may have been renamed. A hard link would
            # be cheaper, but ONNX refuses weights that have a second one.
            shutil.copytree(workspace, folder)
            write_checks(folder / CHECKS_FILE, [check for check in checks if not check.is_sample] + samples)
            write_manifest(
                folder, Manifest(FORMAT, __version__, model, _plan(model), agreement, checksums(folder))
            )
            make_locks(folder)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            log.warning(f"{model.name} answers only once it is compiled: {explain(error)}")
            return
        self._awaits_approval = True
        report(EARLY_WRITTEN)

    def approve(self) -> None:
        """Call it once no check is left that could refuse the model or change its answers."""
        if self._awaits_approval:
            self._awaits_approval = False
            report(EARLY_APPROVED)


def _plan(model: Model) -> Plan:
    """ONNX Runtime loads soonest. All lanes share one session, so the weights are loaded only once."""
    build, layout = Build("onnxruntime", "float32", model.task_graph), Layout(cpu.cores(), wide=False)
    return Plan(Machine.here(), (Candidate(build, "chosen", layout=layout),))
