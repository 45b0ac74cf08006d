"""A model by name and version, with TorchServe's errors."""

from haizen.core.messages import Headers
from haizen.platforms.torchserve.errors import Refusal
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.server import Server


def find_deployment(server: Server, name: str, version: str, headers: Headers | None = None) -> Deployment:
    """Finds a version. If none is named it picks the default, or given `headers`, by the traffic split."""
    server.check_scope(name)
    endpoint = server.endpoints.get(name)
    if endpoint is None:
        raise Refusal(404, "ModelNotFound", f"Model not found: {name}")
    if not version:
        return endpoint.deployment if headers is None else endpoint.choose(headers)
    deployment = endpoint.version(version)
    if deployment is None:
        raise Refusal(
            404, "ModelVersionNotFound", f"Model version: {version} does not exist for model: {name}"
        )
    return deployment
