"""A scikit-learn forest of 100 trees, one row a request, against the same model behind FastAPI."""

import contextlib
import json
import statistics
import sys
from pathlib import Path

import joblib
import servers
from load import MODELS, WORK, Workload, run_wrk, turns
from results import TARGET_COLUMNS, markdown, ratio_row
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

CLIENTS, TARGET = 8, 5.0
FOREST = MODELS / "forest" / "model.joblib"
_TRAINED_ON, _ASKED = 5000, 200
_JSON = "application/json"


def write_model_and_rows() -> list[Path]:
    table, classes = make_classification(
        _TRAINED_ON + _ASKED, 20, n_informative=10, n_classes=3, random_state=0
    )
    FOREST.parent.mkdir(parents=True, exist_ok=True)
    forest = RandomForestClassifier(100, random_state=0).fit(table[:_TRAINED_ON], classes[:_TRAINED_ON])
    joblib.dump(forest, FOREST)
    files = [FOREST.with_name(f"row-{number}.json") for number in range(_ASKED)]
    for file, row in zip(files, table[_TRAINED_ON:].tolist(), strict=True):
        file.write_text(json.dumps(row))
    return files


def fastapi(workers: int) -> servers.Server:
    port, name = servers.free_port(), f"FastAPI, {workers} worker{'s' * (workers > 1)}"
    command = [sys.executable, "-m", "uvicorn", "fastapi_forest:app", "--app-dir", str(servers.PEERS)]
    command += ["--port", str(port), "--workers", str(workers), "--no-access-log"]
    url, folder = f"http://127.0.0.1:{port}/predict", WORK / "run" / f"fastapi-forest-{workers}"
    return servers.Server(name, command, url, folder, workers, {"MODEL": str(FOREST), "OMP_NUM_THREADS": "1"})


def compare(rounds: int, seconds: int) -> str:
    files = write_model_and_rows()
    workload = Workload("one row", CLIENTS, files, _JSON)
    ours, *peers = contenders = [servers.haizen("haizen", WORK, str(FOREST)), fastapi(1), fastapi(2)]
    figures: dict[str, list[dict]] = {server.name: [] for server in contenders}
    with contextlib.ExitStack() as started:
        for server in contenders:
            print(f"starting {server.name}", file=sys.stderr)
            started.callback(server.stop)
            server.start(files[0], _JSON)
            run_wrk(server, workload, 2)
        for file in files:
            if json.loads(ours.post(file, _JSON)) != json.loads(peers[0].post(file, _JSON)):
                raise RuntimeError(f"haizen and scikit-learn answer {file.name} differently")
        for server in turns(contenders, rounds, "forest"):
            figures[server.name].append(run_wrk(server, workload, seconds))

    def median(name: str, key: str = "per_second") -> float:
        return statistics.median(each[key] for each in figures[name])

    table = [["entry", "per second", "p50 ms"]]
    table += [[name, f"{median(name):,.1f}", f"{median(name, 'p50_ms'):.2f}"] for name in figures]
    peer = max((each.name for each in peers), key=median)
    rates = ([each["per_second"] for each in figures[name]] for name in (ours.name, peer))
    rows = [TARGET_COLUMNS, ratio_row(f"haizen / {peer}", *rates, TARGET)]
    return f"{markdown(table)}\n\n{markdown(rows)}"
