"""A handler gets one value for each name, so TorchServe's gRPC API refuses a key that is given twice."""

import grpc
import pytest
from torchserve_support import TorchServe, grpc_modules


def test_a_key_that_is_repeated_over_grpc_is_refused(tmp_path):
    messages, _ = grpc_modules("inference")
    # A stub's map cannot hold a key twice, but two messages in a row are read as one that does.
    twice = b"".join(
        messages.PredictionsRequest(model_name="m", input={"data": each}).SerializeToString()
        for each in (b"a", b"b")
    )
    service, server = messages.DESCRIPTOR.services_by_name["InferenceAPIsService"], TorchServe(tmp_path)
    with (
        server.started(),
        grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc_inference']}") as channel,
        pytest.raises(grpc.RpcError, match="'data' is given twice"),
    ):
        channel.unary_unary(f"/{service.full_name}/Predictions")(twice, timeout=60, wait_for_ready=True)
