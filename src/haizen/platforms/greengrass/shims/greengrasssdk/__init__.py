"""The Greengrass Core SDK, answered by the agent of `haizen edge`."""

from typing import Any

from . import IoTDataPlane, Lambda

__version__ = "1.6.1"


def client(client_type: str, *arguments: Any) -> Any:
    if client_type == "iot-data":
        return IoTDataPlane.Client()
    if client_type == "lambda":
        return Lambda.Client()
    raise ValueError(f"haizen has the clients 'iot-data' and 'lambda', and not {client_type!r}")
