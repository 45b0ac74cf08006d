"""POST /, where X-Amz-Target names one of the control plane's operations."""

import functools
from collections.abc import Awaitable, Callable

from haizen.core.errors import HaizenError
from haizen.core.messages import Result, header, json_result
from haizen.platforms.sagemaker.front.aws import Invalid, aws_error, refusal_of_a_key
from haizen.platforms.sagemaker.front.compilations import Compilations
from haizen.platforms.sagemaker.front.definitions import Definitions, Json
from haizen.platforms.sagemaker.front.endpoints import Endpoints
from haizen.platforms.sagemaker.front.transforms import Transforms
from haizen.server.control.control import Control
from haizen.server.state.base import StateUnavailable
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import HttpCall, Routes
from haizen.server.transport.routing import Route

Operation = Callable[[Json], Awaitable[Json]]


def control_plane_route(control: Control) -> Route:
    operations = _operations(control)

    async def answer(call: HttpCall) -> Result:
        service, _, name = header(call.headers, b"x-amz-target").decode("latin-1").rpartition(".")
        # The SDK polls CloudWatch while it waits, and reads this error as "no logs yet".
        if service.startswith("Logs_"):
            return _error("ResourceNotFoundException", "haizen keeps no log groups; see `haizen logs`")
        if service != "SageMaker" or name not in operations:
            return _error(
                "UnknownOperationException", f"{name[:100]!r} is not one of: {', '.join(operations)}"
            )
        given = await call.json(Json)
        operation = control.looking_up(operations[name]) if name.startswith("Describe") else operations[name]
        is_a_reading = name.startswith(("Describe", "List"))
        reply = await (operation(given) if is_a_reading else control.change(lambda: operation(given)))
        return json_result(reply)._replace(headers=[(b"content-type", b"application/x-amz-json-1.1")])

    return Routes(BodyReader(control.server.limits), _as_aws_error, "manage")("POST", "/", answer)


def _operations(control: Control) -> dict[str, Operation]:
    definitions = Definitions(control.store)
    endpoints, transforms = Endpoints(control, definitions), Transforms(control, definitions)

    compilations = Compilations(control)

    async def no_tags(given: Json) -> Json:
        return {"Tags": []}

    verbs = {
        "Create{}": definitions.create,
        "Describe{}": definitions.describe,
        "Delete{}": definitions.delete,
    }
    verbs["List{}s"] = definitions.list
    return {
        **{
            verb.format(k): functools.partial(act, k)
            for k in ("Model", "EndpointConfig")
            for verb, act in verbs.items()
        },
        "CreateEndpoint": endpoints.create,
        "DescribeEndpoint": endpoints.describe,
        "UpdateEndpoint": endpoints.update,
        "UpdateEndpointWeightsAndCapacities": endpoints.reweigh,
        "DeleteEndpoint": endpoints.delete,
        "ListEndpoints": endpoints.list,
        "CreateTransformJob": transforms.create,
        "DescribeTransformJob": transforms.describe,
        "StopTransformJob": transforms.stop,
        "ListTransformJobs": transforms.list,
        "CreateCompilationJob": compilations.create,
        "DescribeCompilationJob": compilations.describe,
        "StopCompilationJob": compilations.stop,
        "DeleteCompilationJob": compilations.delete,
        "ListCompilationJobs": compilations.list,
        "ListTags": no_tags,
    }


def _error(code: str, message: str) -> Result:
    """Answers with status 400, since clients retry a call that gets a 500."""
    return aws_error(400, code, message, __type=code)


def _as_aws_error(error: HaizenError) -> Result:
    if isinstance(error, StateUnavailable):
        return aws_error(error.status, "ServiceUnavailable", str(error), __type="ServiceUnavailable")
    code = error.code if isinstance(error, Invalid) else Invalid.code
    return refusal_of_a_key(error) or _error(code, str(error))
