from collections.abc import Mapping
from typing import Any

from haizen.platforms.torchserve.worker.context import Context


def send_intermediate_predict_response(
    ret: Any, req_id_map: Mapping[int, str], message: str, code: int, context: Context
) -> None:
    """Sends `ret[i]` to request `i` now. Once every client has left, it raises, to end the work."""
    context.send_pieces(ret, req_id_map)
