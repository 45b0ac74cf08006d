"""Reads the warm-up requests that a SavedModel includes."""

import struct
from pathlib import Path

from haizen.core.errors import SetupError
from haizen.core.messages import Request, Target
from haizen.core.settings import Limits
from haizen.protocols.tfserving.common import GRPC_CODEC

_FILE = "assets.extra/tf_serving_warmup_requests"
_MAX_RECORDS = 1000
# A TFRecord is its length and a checksum, its data, then another checksum.
_HEAD, _TAIL_BYTES = struct.Struct("<QI"), 4


def warm_up_requests(source: str) -> list[Request]:
    path = Path(source, _FILE)
    if not path.is_file():
        return []
    from google.protobuf.message import DecodeError

    from haizen.protocols.protos import serving

    data, position, requests = path.read_bytes(), 0, []
    try:
        for _ in range(_MAX_RECORDS):
            if position == len(data):
                break
            start = position + _HEAD.size
            position = start + _HEAD.unpack_from(data, position)[0] + _TAIL_BYTES
            if position > len(data):
                raise DecodeError
            log = serving.PredictionLog.FromString(data[start : position - _TAIL_BYTES])
            if kind := log.WhichOneof("log_type"):
                target = Target("", 0, kind.removesuffix("_log"), Limits.body_bytes)
                requests.append(Request(getattr(log, kind).request, [], target.packed(), GRPC_CODEC))
    except (struct.error, DecodeError):
        raise SetupError(f"{path} is cut short, or is not an uncompressed TFRecord file") from None
    return requests
