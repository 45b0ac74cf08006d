"""Import `_pb2.py` files from before protoc 3.19, which today's protobuf refuses to run.

Each embeds its whole descriptor, so the module is rebuilt from that, as protoc would write it today.
"""

import ast
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType


def rebuild_old_modules(folders: Sequence[str]) -> None:
    sys.meta_path.insert(0, _Finder(folders))


class _Finder:
    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.endswith("_pb2") else None
        if not spec or not spec.origin or not any(map(Path(spec.origin).is_relative_to, self._folders)):
            return None
        source = Path(spec.origin).read_bytes()
        if b"_descriptor.FileDescriptor(" not in source or b"serialized_pb" not in source:
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pb2, descriptor_pool
        from google.protobuf.internal import builder

        tree, names = ast.parse(Path(self.path).read_bytes()), vars(module)
        # Only the imports of other `_pb2` files are run, since some of protobuf's own modules are gone.
        imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        kept: list[ast.stmt] = [each for each in imports if "_pb2" in ast.unparse(each)]
        exec(compile(ast.Module(kept, []), self.path, "exec"), names)
        serialized, pool = _embedded_descriptor(tree), descriptor_pool.Default()
        try:  # A newer copy of the same file may have been imported, and the pool holds only one.
            file = pool.FindFileByName(descriptor_pb2.FileDescriptorProto.FromString(serialized).name)
        except KeyError:
            file = pool.AddSerializedFile(serialized)
        names["DESCRIPTOR"] = file
        builder.BuildMessageAndEnumDescriptors(file, names)
        builder.BuildTopDescriptorsAndMessages(file, module.__name__, names)


def _embedded_descriptor(tree: ast.Module) -> bytes:
    value = next(
        each.value for each in ast.walk(tree) if isinstance(each, ast.keyword) and each.arg == "serialized_pb"
    )
    # Older files wrap it in _b('...').
    literal = ast.literal_eval(value.args[0] if isinstance(value, ast.Call) else value)
    return literal.encode("latin-1") if isinstance(literal, str) else bytes(literal)
