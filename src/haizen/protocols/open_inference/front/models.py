"""Find and describe models, in the form that both transports answer with."""

from typing import Any

from haizen.artifacts.versions import is_version
from haizen.core.errors import NotFound
from haizen.core.messages import Headers, Target
from haizen.core.predictor import Signature
from haizen.core.tensor_view import tensor_inputs, tensor_outputs
from haizen.core.tensors import TensorSpec
from haizen.core.version import __version__
from haizen.protocols.open_inference.common import DATATYPES, find_signature
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server

SERVER_METADATA = {
    "name": "haizen",
    "version": __version__,
    "extensions": ["binary_tensor_data", "classification", "model_configuration", "model_repository"],
}


class AddressedModel:
    """The model and version that a request names. `name` is NAME or NAME:SIGNATURE."""

    def __init__(self, server: Server, name: str, version: str) -> None:
        self._name, self._version = name, version
        own, _, self._signature_name = (name, "", "") if name in server.endpoints else name.partition(":")
        self.endpoint = server.endpoint(own)

    def choose(self, headers: Headers) -> Deployment:
        return self.deployment() if self._version else self.endpoint.choose(headers)

    def deployment(self) -> Deployment:
        endpoint, version = self.endpoint, self.endpoint.labels.get(self._version, self._version)
        if not version:
            return endpoint.deployment
        found = endpoint.version(version) or (
            endpoint.numbered(int(version)) if is_version(version) else None
        )
        if not found:
            versions = ", ".join(self._versions())
            raise NotFound(f"{endpoint.name} has no version {version[:40]!r}; the versions are: {versions}")
        return found

    def target(self, deployment: Deployment, method: str = "") -> bytes:
        limit = deployment.limits.body_bytes
        return Target(
            self._name, deployment.number, method, limit, self._signature_name, deployment.is_unbatched
        ).packed()

    def _versions(self) -> list[str]:
        return [str(number) for number in sorted({each.number for each in self.endpoint.deployments})]

    def _signature(self) -> Signature:
        return find_signature(self.deployment().described(), self._signature_name)

    def metadata(self) -> dict[str, Any]:
        def described(spec: TensorSpec) -> dict[str, Any]:
            return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": _sizes(spec)}

        return {
            "name": self._name,
            "versions": self._versions(),
            "platform": self.deployment().described().build,
            "inputs": list(map(described, tensor_inputs(self._signature()))),
            "outputs": list(map(described, tensor_outputs(self._signature()))),
        }

    def config(self) -> dict[str, Any]:
        """Returns a Triton config. Its max_batch_size of 0 says that `dims` includes any batch axis."""

        def described(spec: TensorSpec) -> dict[str, Any]:
            datatype = "STRING" if spec.dtype == "object" else DATATYPES[spec.dtype]
            return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": _sizes(spec)}

        return {
            "name": self._name,
            "platform": self.deployment().described().build,
            "backend": "haizen",
            "max_batch_size": 0,
            "input": list(map(described, tensor_inputs(self._signature()))),
            "output": list(map(described, tensor_outputs(self._signature()))),
        }


def _sizes(spec: TensorSpec) -> list[int]:
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]
