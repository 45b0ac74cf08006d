"""LitServe with ONNX Runtime in float32. MODEL, WORKERS and PORT come from the environment."""

import os

import litserve
from common import CORES, preprocess, top_five

WORKERS = int(os.environ["WORKERS"])


class Classify(litserve.LitAPI):
    def setup(self, device: str) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, CORES // WORKERS)
        self.session = onnxruntime.InferenceSession(os.environ["MODEL"], options)

    def decode_request(self, request):
        return preprocess(request["file"].file.read())

    def predict(self, pixels):
        return top_five(self.session.run(None, {"x": pixels})[0])


if __name__ == "__main__":
    litserve.LitServer(Classify(), accelerator="cpu", workers_per_device=WORKERS, timeout=120).run(
        host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error", generate_client_file=False
    )
