"""Mosec around the hand-tuned models. SETTINGS and WORKERS come from the environment."""

import json
import os

import mosec
import orjson
import tuned

SETTINGS = json.loads(os.environ["SETTINGS"])


class Predict(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = tuned.load(**SETTINGS)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes | list[bytes]) -> object:
        return self.model(data) if SETTINGS["batch"] > 1 else self.model([data])[0]

    def serialize(self, data: object) -> bytes:
        return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        Predict, num=int(os.environ["WORKERS"]), max_batch_size=SETTINGS["batch"], max_wait_time=5
    )
    server.run()
