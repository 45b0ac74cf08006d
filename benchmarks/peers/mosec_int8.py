"""Mosec with an OpenVINO int8 model. MODEL and WORKERS come from the environment."""

import os

import mosec
from common import CORES, compile_openvino, preprocess, top_five

WORKERS = int(os.environ["WORKERS"])


class Classify(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.request = compile_openvino(os.environ["MODEL"], max(1, CORES // WORKERS)).create_infer_request()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> list[dict[str, float]]:
        return top_five(self.request.infer(preprocess(data), share_inputs=True)[0])


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Classify, num=WORKERS)
    server.run()
