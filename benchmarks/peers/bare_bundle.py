"""A batch job's ceiling: a bundle's decoder and engine on each core. Arguments: bundle, folder."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from haizen.core.model_spec import CompileOrder, ModelSpec
from haizen.core.predictor import Call, Launch
from haizen.host import child
from haizen.host.quiet import disable_telemetry
from haizen.runtime.bundles.predictor import BundlePredictor

disable_telemetry()
launch = child.call("prepare-model", CompileOrder("bare", ModelSpec(source=sys.argv[1])), Launch)
predictor = BundlePredictor(**launch.arguments)
signature, size = predictor.description.signatures[0], predictor.description.max_batch
photos = [path.read_bytes() for path in sorted(Path(sys.argv[2]).iterdir())]
batches = [
    [Call(signature, [photo], {}) for photo in photos[at : at + size]] for at in range(0, len(photos), size)
]

with ThreadPoolExecutor(launch.lanes) as pool:
    started = time.perf_counter()
    answers = list(pool.map(lambda calls: predictor.predict(calls, alone=False), batches))
    seconds = time.perf_counter() - started
assert all(isinstance(answer, list) for batch in answers for answer in batch)
print(len(photos) / seconds)
