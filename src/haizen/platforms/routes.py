"""The platforms' routes under `haizen serve`: those that clash with no other's."""

from haizen.api.routing import Route
from haizen.platforms.torchserve.front.inference import routes_beside_others
from haizen.serving.server import Server


def routes_in_the_default_profile(server: Server) -> list[Route]:
    return routes_beside_others(server)
