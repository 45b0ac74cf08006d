"""A PyTorch module that is already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from haizen.compiler.importers.base import Imported, varying_axes
from haizen.compiler.importers.torch_export import answers_of, export
from haizen.compiler.importers.torch_files import import_script_module
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes


def import_module(module: Any, source: str, buckets: Sequence[Shapes], dtypes: Mapping[str, str]) -> Imported:
    """Exports a module, and leaves it in eval mode.

    Only the axes on which the buckets differ stay dynamic.
    """
    if not isinstance(module, torch.nn.Module):
        raise SetupError(f"expected a torch.nn.Module; got a {type(module).__name__}")
    module.eval()
    # The exporter fixes any axis whose example has size 1.
    largest = max(buckets, key=lambda shapes: sum(size > 1 for shape in shapes.values() for size in shape))
    examples = {
        name: torch.ones(shape, dtype=getattr(torch, dtypes[name])) for name, shape in largest.items()
    }
    try:
        with torch.no_grad():
            module(*examples.values())
    except Exception as error:
        raise SetupError(f"{source} does not run on inputs of {dict(largest)}: {one_line(error)}") from error
    if isinstance(module, torch.jit.ScriptModule):
        return import_script_module(module, source, buckets, examples)
    free = tuple(dict.fromkeys(varying_axes(buckets, name), torch.export.Dim.DYNAMIC) for name in largest)
    graph = export(
        source,
        module,
        tuple(examples.values()),
        input_names=list(examples),
        dynamic_shapes=free if any(free) else None,
    )
    return Imported(graph, original=answers_of(module))
