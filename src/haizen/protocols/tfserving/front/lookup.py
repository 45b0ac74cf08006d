"""Find the version that a request names, and describe versions, in TensorFlow Serving's terms."""

from dataclasses import dataclass
from typing import Any

from haizen.core.errors import BadInput, NotFound
from haizen.core.messages import Headers
from haizen.core.predictor import Description
from haizen.core.tensor_view import tensor_inputs, tensor_outputs
from haizen.core.tensors import TensorSpec
from haizen.protocols.tfserving.common import METHOD_PREFIX, TYPES, signatures_of
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server


@dataclass(frozen=True)
class ModelSpec:
    server: Server
    name: str
    version: int | None = None
    label: str | None = None

    def endpoint(self) -> Endpoint:
        if not self.name:
            raise BadInput("Missing model name in request.")
        try:
            return self.server.endpoint(self.name)
        except NotFound as error:
            raise self._not_found(str(error)) from None

    def choose(self, headers: Headers) -> Deployment:
        """Picks the version for a prediction: the one it names, or else by the endpoint's traffic split."""
        names_one = self.version is not None or self.label is not None
        return self.deployment() if names_one else self.endpoint().choose(headers)

    def deployment(self) -> Deployment:
        endpoint, number = self.endpoint(), self.version
        if self.label is not None:
            if self.label not in endpoint.labels:
                known = ", ".join(endpoint.labels) or "none"
                raise BadInput(
                    f"Unrecognized servable version label: {self.label[:100]}; the labels are: {known}"
                )
            number = int(endpoint.labels[self.label])
        found = endpoint.deployment if number is None else endpoint.numbered(number)
        if found is None:
            versions = ", ".join(str(each.number) for each in endpoint.deployments)
            raise self._not_found(f"there is no version {number}; the versions are: {versions}")
        return found

    def _not_found(self, detail: str) -> NotFound:
        name = self.name[:100]
        which = f"Latest({name})" if self.version is None else f"Specific({name}, {self.version})"
        return NotFound(f"Servable not found for request: {which}; {detail}")

    def status(self) -> list[dict[str, Any]]:
        """Returns each version's ModelVersionStatus in its JSON form, with the highest version first."""
        try:
            endpoint = self.endpoint()
        except NotFound:
            raise NotFound(f"Could not find any versions of model {self.name[:100]}") from None
        states = {int(version): ("END", error) for version, error in endpoint.ended.items()}
        states |= dict.fromkeys(endpoint.loading, ("LOADING", ""))
        states |= {
            d.number: ("AVAILABLE" if d.can_answer else "LOADING", "") for d in endpoint.deployments[::-1]
        }
        if self.version is not None and self.version not in states:
            raise NotFound(f"Could not find version {self.version} of model {self.name}")
        return [
            {
                "version": str(number),
                "state": state,
                "status": {"error_code": "UNKNOWN" if error else "OK", "error_message": error},
            }
            for number, (state, error) in sorted(states.items(), reverse=True)
            if self.version in (None, number)
        ]


def signature_defs(description: Description) -> dict[str, Any]:
    """Returns the model's SignatureDefMap in its JSON form."""
    return {
        "signature_def": {
            name: {
                "inputs": {spec.name: _tensor_info(spec) for spec in tensor_inputs(signature)},
                "outputs": {spec.name: _tensor_info(spec) for spec in tensor_outputs(signature)},
                "method_name": signature.method or f"{METHOD_PREFIX}predict",
                "defaults": {},
            }
            for name, signature in signatures_of(description).items()
        }
    }


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    sizes = [{"size": str(-1 if size is None else size), "name": ""} for size in spec.shape or ()]
    return {
        "dtype": TYPES[spec.dtype][0],
        "tensor_shape": {"dim": sizes, "unknown_rank": spec.shape is None},
        "name": spec.node or spec.name,
    }
