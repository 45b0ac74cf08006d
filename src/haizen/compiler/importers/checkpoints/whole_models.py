"""A whole model from torch.save. Unpickling it runs code, so this happens only in the compiler's process."""

import ast
import contextlib
import pickle
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from haizen.compiler.importers.base import Imported
from haizen.compiler.importers.checkpoints import state_dicts
from haizen.compiler.importers.checkpoints.exporting import import_network
from haizen.compiler.importers.checkpoints.formats import NAME_IT
from haizen.compiler.importers.checkpoints.sizes import library_size
from haizen.core.errors import SetupError, one_line
from haizen.core.tensors import Shapes

_SCRIPTS = ("__main__", "__mp_main__")
_KEYS = ("model", "net", "network", "module", "ema", "model_ema", "ema_model")


def import_whole_model(path: Path, source: str, code: Path | None, shapes: Sequence[Shapes]) -> Imported:
    """`code` is a folder whose Python files may define the model's classes."""
    try:
        model = loaded(path, code)
    except SetupError as error:
        raise SetupError(f"{source}: {error}") from error
    return import_network(model, source, shapes, library_size(model))


def loaded(path: Path, code: Path | None) -> Any:
    scripts: dict[Path, ModuleType] = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in _SCRIPTS:
                script = _script_that_defines(name, code)
                scripts[script] = scripts.get(script) or _definitions_in(script)
                module = scripts[script].__name__
            try:
                return super().find_class(module, name)
            except (Exception, SystemExit) as error:
                raise SetupError(
                    f"its class {module}.{name} cannot be imported ({one_line(error, 160)}); install its "
                    "package, or put its Python file beside the model"
                ) from error

    sys.dont_write_bytecode = True  # The user's folder is left as it is.
    sys.path[:0] = [str(code)] if code else []
    try:
        with path.open("rb") as file:
            reader = SimpleNamespace(Unpickler=Unpickler, load=pickle.load, __name__="pickle")
            saved = torch.load(file, map_location="cpu", weights_only=False, pickle_module=reader)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"it is corrupt, or from another version of its libraries: {one_line(error)}"
        ) from error
    finally:
        if code:  # The folder goes last, so that its files cannot stand in for the exporter's own modules.
            sys.path.remove(str(code))
            sys.path.append(str(code))
    return _model_in(saved).float().eval()


def _model_in(saved: Any) -> Any:
    if isinstance(saved, torch.nn.Module):
        return _unwrapped(saved)
    keys = [
        key for key in _KEYS if isinstance(saved, Mapping) and isinstance(saved.get(key), torch.nn.Module)
    ]
    if not keys:
        raise SetupError(
            f"it holds no whole model under a key such as 'model'; for its state_dict, {NAME_IT}"
        )
    if keys[1:]:
        raise SetupError(
            f"it holds two models, {keys[0]!r} and {keys[1]!r}; save the one to serve alone, with torch.save"
        )
    model = _unwrapped(saved[keys[0]])
    # A checkpoint often holds a new, untrained model beside the state_dict that is meant for it.
    if any(state_dicts.state_dicts_in(saved)):
        weights = state_dicts.weights_for(
            model.state_dict().keys(), saved, None, "--architecture LIBRARY:NAME"
        )
        state_dicts.load_strictly(model, weights, f"its {keys[0]!r}")
    return model


def _unwrapped(model: Any) -> Any:
    if isinstance(model, torch.nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _script_that_defines(name: str, folder: Path | None) -> Path:
    """Finds the file of a class that was defined in the script which saved the model."""
    found = []
    for path in sorted(folder.glob("*.py")) if folder else ():
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            body = ast.parse(path.read_bytes()).body
            defined = [each.name for each in body if isinstance(each, ast.ClassDef | ast.FunctionDef)]
            found += [path] * (name.partition(".")[0] in defined)
    if len(found) == 1:
        return found[0]
    problem = (
        f"{found[0].name} and {found[1].name} both define it" if found else "no file beside it defines it"
    )
    raise SetupError(
        f"its class {name} was defined in the script that saved it, and {problem}; "
        f"put one Python file with `class {name}` beside the model"
    )


def _definitions_in(path: Path) -> ModuleType:
    """Runs only a script's imports, definitions and constants. The rest might train a new model."""
    tree = ast.parse(path.read_bytes(), path)
    stored = Counter(
        each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    )
    name = f"haizen_user_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    for statement in tree.body:
        is_a_definition = isinstance(statement, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef)
        if is_a_definition or _is_a_constant(statement, stored):
            # What fails here may serve only in training. If the model needs it, its error names it.
            with contextlib.suppress(ImportError, NameError):
                exec(compile(ast.Module([statement], []), path, "exec"), vars(module))
    return module


def _is_a_constant(statement: ast.stmt, stored: Counter[str]) -> bool:
    """Whether it gives an immutable literal to a name that nothing else in the file assigns."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value) if stored[name] == 1:
            return not any(
                isinstance(each, ast.Call | ast.Name | ast.List | ast.Dict) for each in ast.walk(value)
            )
    return False
