"""Time settings of the tuned peer on one core, with no server. Arguments: a JSON list of settings, bodies.

It prints each one's requests for a second of CPU time, at the better of two alternating rounds.
"""

import json
import sys
import time
from pathlib import Path

import tuned

candidates, bodies = json.loads(sys.argv[1]), [Path(each).read_bytes() for each in sys.argv[2:]]
models, rates = {}, [0.0] * len(candidates)
for turn in range(2):
    for number, settings in list(enumerate(candidates))[:: -1 if turn else 1]:
        key, batch = (settings["graph"], settings["batch"]), settings["batch"]
        if key not in models:
            models[key] = tuned.load(**settings)
            models[key](bodies[:1])
        models[key].tokens = settings["tokens"]
        started = time.process_time()
        for at in range(0, len(bodies), batch):
            models[key](bodies[at : at + batch])
        rates[number] = max(rates[number], len(bodies) / (time.process_time() - started))
print(json.dumps(rates))
