"""Every query of monitoring/, asked of a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
import subprocess

import pytest
import yaml
from managed import managed, model
from observability_support import HANDLER, MONITORING, pipeline, prometheus, rows, scorer, write_lines
from support import ROOT, free_port, need, wait_until

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
LEGENDS = {each["expr"]: each["legendFormat"] for p in DASHBOARD["panels"] for each in p.get("targets", ())}
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}

# Nothing is learnt here, so this one divides 0 by 0.
OF_NOTHING = {"Disagreement of learnt builds A"}


def as_grafana_asks(query, endpoint=".+"):
    return query.replace("$__rate_interval", "5m").replace("$instance", ".+").replace("$endpoint", endpoint)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """Endpoints that are healthy, failing and drifting, beside a server that is down."""
    folder = tmp_path_factory.mktemp("monitored")
    sources = f"failing={model(folder, HANDLER)}", f"graph={pipeline(folder / 'graph')}"
    with managed(folder / "home", *sources) as server:
        server.expects_tracebacks = True
        samples = write_lines(folder / "samples.jsonl", rows(60, 0))
        for name in ("steady", "drifting"):
            server.api.deploy(name, scorer(folder / "scorer.onnx"), samples=str(samples))
        server.api.deploy("steady", folder / "scorer.onnx", samples=str(samples), shadow=100)

        def traffic(seed):
            for like, shifted in zip(rows(30, seed), rows(30, seed, mean=3), strict=True):
                server.answer(json=like, path="/predict/steady")
                server.answer(json=shifted, path="/predict/drifting")
            server.answer("1", "/predict/graph")
            assert [server.post(x, "/predict/failing").status_code for x in ("1", "500")] == [200, 500]

        traffic(1)
        with prometheus(folder, [f"127.0.0.1:{port}" for port in (server.port, free_port())]) as running:
            wait_until(lambda: running.query("haizen_step_runs_total"))
            traffic(2)
            for _ in range(2):  # Each ends two workers, since it is retried.
                server.post("666", "/predict/failing")
                wait_until(lambda: server.post("1", "/predict/failing").status_code == 200)
            running.server = server
            yield running


@pytest.mark.parametrize("name", QUERIES)
def test_each_query_of_the_dashboard_finds_series(watched, name):
    def series():
        found = watched.query(as_grafana_asks(QUERIES[name]))
        return [labels for labels, value in found if name in OF_NOTHING or math.isfinite(value)]

    named = set(re.findall(r"{{(\w+)}}", LEGENDS[QUERIES[name]]))
    assert all(named <= labels.keys() for labels in wait_until(series))


def test_the_dashboard_tells_endpoints_apart(watched):
    def value(name, endpoint):
        return sum(number for _, number in watched.query(as_grafana_asks(QUERIES[name], endpoint)))

    wait_until(lambda: 0 < value("Failures A", "failing") < 1 and value("Input drift A", "drifting") > 0.2)
    assert value("Failures A", "steady") == value("Input drift A", "steady") == 0
    assert 0 < value("Time in each stage A", "steady") < math.inf


def test_the_dashboards_variables_have_choices(watched):
    choices = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        choices[variable["name"]] = watched.get(f"/label/{label}/values", **{"match[]": metric})
    assert choices == {
        "instance": [f"127.0.0.1:{watched.server.port}"],
        "endpoint": ["drifting", "failing", "graph", "graph/far", "steady"],
    }


@pytest.mark.parametrize("name", RULES)
def test_each_alert_measures_something(watched, name):
    measure, _ = re.split(r"\s(?:>|==) [\d.]+$", RULES[name]["expr"].strip())
    assert wait_until(lambda: [value for _, value in watched.query(measure) if math.isfinite(value)])


def test_alerts_are_raised_for_what_is_wrong_and_for_nothing_else(watched):
    expected = {
        ("HaizenDown", None),
        ("HaizenFailingRequests", "failing"),
        ("HaizenWorkersDying", "failing"),
        ("HaizenInputsDrifted", "drifting"),
        ("HaizenPredictionsDrifted", "drifting"),
    }
    of_time = {"HaizenSlowRequests", "HaizenLongQueue"}  # A busy machine may raise these.

    def raised():
        alerts = [each["labels"] for each in watched.get("/alerts")["alerts"]]
        return {
            (each["alertname"], each.get("endpoint")) for each in alerts if each["alertname"] not in of_time
        }

    wait_until(lambda: raised() >= expected)
    assert raised() == expected
    assert {rule["health"] for rule in watched.get("/rules")["groups"][0]["rules"]} == {"ok"}
    assert not any("error expanding" in str(each["annotations"]) for each in watched.get("/alerts")["alerts"])


def histogram(name, quick, slow):
    """Growth a minute, of those within 0.1 s and of those from there to 5 s."""
    return {
        f'{name}_bucket{{le="{le}",': f"0+{n}x60"
        for le, n in ((0.1, quick), (5, quick + slow), ("+Inf", quick + slow))
    }


# What would take a live server too long: an hour's series that raise each alert, and some that do not.
HOURS = {
    "HaizenSlowRequests": [histogram("haizen_request_seconds", 100, slow) for slow in (20, 1)],
    "HaizenLongQueue": [histogram("haizen_queue_seconds", 100, slow) for slow in (300, 50)],
    "HaizenBuildFellBack": [{"haizen_build_fallbacks_total{": each} for each in ("0x30 1x30", "1x60")],
    "HaizenInputsDrifted": [{"haizen_input_drift{": each} for each in ("0x20 0.5x40", "0x50 0.5x10")],
}


def test_alerts_fire_in_time(tmp_path):
    need(shutil.which("promtool"), "Prometheus is not installed")
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f'{start}endpoint="a"}}', "values": values} for start, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{name}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "1h",
                    "exp_samples": [{"labels": "{}", "value": count}],
                }
            ],
        }
        for name, hours in HOURS.items()
        for count, series in zip((1, 0), hours, strict=True)
    ]
    tests = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": cases}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    finished = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_the_manual_names_every_metric_and_alert(watched):
    wait_until(lambda: watched.query("haizen_input_drift"))  # The last to appear.
    metrics = re.findall(r"# TYPE (haizen_\w+)", watched.server.get("/metrics").text)
    manual = (ROOT / "docs/operate/observability.md").read_text()
    assert [name for name in (*metrics, *RULES) if f"`{name}" not in manual] == []
