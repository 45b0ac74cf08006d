"""The gRPC protocols' messages, in a pool of their own so that they clash with no client's modules.

scripts/protos compiles the .proto files here into descriptors.binpb.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    resources.files(__name__).joinpath("descriptors.binpb").read_bytes()
).file:
    POOL.Add(_file)


class _Package:
    """Gives the message classes of one protobuf package as attributes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, message: str) -> Any:
        kind = message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{self._name}.{message}"))
        setattr(self, message, kind)
        return kind


tensorflow, serving, inference = map(_Package, ("tensorflow", "tensorflow.serving", "inference"))
vertex, google_api = map(_Package, ("google.cloud.aiplatform.v1", "google.api"))
