"""A model by name and version, with TorchServe's errors."""

from haizen.platforms.torchserve.errors import Refusal
from haizen.serving.deployment import Deployment
from haizen.serving.server import Server


def find_deployment(server: Server, name: str, version: str) -> Deployment:
    """No version means the default one."""
    endpoint = server.endpoints.get(name)
    if endpoint is None:
        raise Refusal(404, "ModelNotFound", f"Model not found: {name}")
    deployment = endpoint.version(version) if version else endpoint.deployment
    if deployment is None:
        raise Refusal(
            404, "ModelVersionNotFound", f"Model version: {version} does not exist for model: {name}"
        )
    return deployment
