"""`rebel.compile_from_torch`."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from haizen.core.errors import SetupError
from haizen.core.model_spec import ModelSpec
from haizen.core.tensors import Shapes
from haizen.host.log import log
from haizen.host.quiet import disable_telemetry, silenced
from haizen.platforms.rbln.runtime import RBLNCompiledModel

_EXPECTED = 'input_info must be like [("x", [1, 3, 224, 224], "float32")], or a list of such lists'


def compile_from_torch(
    mod: Any,
    input_info: Sequence[Any] | None = None,
    example_inputs: Sequence[Any] | None = None,
    **options: Any,
) -> RBLNCompiledModel:
    """Compiles a PyTorch module, with one shape bucket for each list in `input_info`."""
    disable_telemetry()
    from haizen.compiler.driver import compile_with
    from haizen.compiler.importers.base import require_torch
    from haizen.compiler.onnx.strategy import OnnxStrategy
    from haizen.compiler.report import render_report
    from haizen.runtime.bundles.archive import write_archive

    require_torch("rebel.compile_from_torch")
    from haizen.compiler.importers.torch_modules import import_module

    for name in options:
        log.warning(f"rebel.compile_from_torch does not act on {name}")
    if input_info is None and example_inputs is not None:
        input_info = [(f"input_{n}", each.shape, each.dtype) for n, each in enumerate(example_inputs)]
    buckets, dtypes = _read(input_info)
    name = type(mod).__name__
    with silenced():
        imported = import_module(mod, name, buckets, dtypes)

    holder = Path(tempfile.mkdtemp(prefix="haizen-rbln-"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            manifest = compile_with(OnnxStrategy(name, imported, buckets, ModelSpec(), Path(folder)))
            write_archive(Path(folder), manifest, holder / f"{name}.rbln")
    except BaseException:
        shutil.rmtree(holder)
        raise
    log.info(render_report(manifest))
    compiled = RBLNCompiledModel(holder / f"{name}.rbln")
    weakref.finalize(compiled, shutil.rmtree, holder, ignore_errors=True)
    return compiled


def _read(input_info: Any) -> tuple[list[Shapes], dict[str, str]]:
    try:
        lists = [input_info] if isinstance(input_info[0][0], str) else input_info
        buckets = [{name: tuple(map(int, shape)) for name, shape, _ in each} for each in lists]
        dtypes = [{name: _dtype_name(dtype) for name, _, dtype in each} for each in lists]
    except (TypeError, ValueError, LookupError):
        raise SetupError(f"{_EXPECTED}; got {input_info!r}") from None
    kinds = [
        [(name, len(shapes[name]), types[name]) for name in shapes]
        for shapes, types in zip(buckets, dtypes, strict=True)
    ]
    if any(kind != kinds[0] for kind in kinds):
        raise SetupError("every bucket of input_info must have the same names, ranks and types, in one order")
    if any(size < 1 for shapes in buckets for shape in shapes.values() for size in shape):
        raise SetupError("every size in input_info must be 1 or more; give one bucket for each batch size")
    if any(buckets.count(shapes) > 1 for shapes in buckets):
        raise SetupError("input_info gives the same bucket twice")
    return buckets, dtypes[0]


def _dtype_name(dtype: Any) -> str:
    import numpy as np

    return str(np.dtype(dtype if isinstance(dtype, type) else str(dtype).removeprefix("torch.")).name)
