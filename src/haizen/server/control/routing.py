"""Make a live endpoint follow its record."""

from collections.abc import Callable, Mapping

from haizen.server.scheduler.canary import CanaryObserver, Judge, Mirror
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.split import Split
from haizen.server.state.records import EndpointRecord


def route(
    endpoint: Endpoint,
    record: EndpointRecord,
    running: Mapping[int, Deployment],
    roll_back: Callable[[int, str], None],
) -> None:
    """Routes among the `running` versions. A shadow or canary that continues keeps its counts."""
    traffic = record.traffic
    weights = {running[n]: weight for n, weight in traffic.weights.items() if weight and n in running}
    endpoint.deployment = max(weights, key=weights.__getitem__)
    endpoint.split = Split(weights, traffic.sticky) if len(weights) > 1 else None
    endpoint.labels = {v.alias: str(v.number) for v in record.versions if v.alias and v.number in running}
    endpoint.labels |= {label: str(number) for label, number in traffic.labels.items() if number in running}

    mirror, judge, shadow, canary = endpoint.mirror, endpoint.judge, traffic.shadow, traffic.canary
    if not shadow or shadow.version not in running:
        mirror = None
    elif mirror and mirror.candidate is running[shadow.version]:
        mirror.percent = shadow.percent
    else:
        mirror = Mirror(running[shadow.version], shadow.percent)
    if not canary or canary.version not in running:
        judge = None
    elif not judge or (judge.canary, judge.deployment) != (canary, running[canary.version]):
        judge = Judge(canary, running[canary.version], lambda why: roll_back(canary.version, why))
    if judge:
        judge.second_opinion = next((each for each in weights if each is not judge.deployment), None)
    if mirror:
        mirror.judge = judge if judge and judge.deployment is mirror.candidate else None
    endpoint.mirror, endpoint.judge = mirror, judge
    for deployment in endpoint.deployments:
        copies = mirror if mirror and mirror.candidate is not deployment else None
        judges = judge if judge and judge.deployment is deployment else None
        deployment.watch = CanaryObserver(copies, judges) if copies or judges else None
