"""Errors as AWS's clients read them."""

from haizen.core.errors import Forbidden, HaizenError, OverItsRate, Unauthorized
from haizen.core.messages import Result, json_result


class Invalid(HaizenError):
    """The control plane's usual error. SageMaker's SDK matches on the wording of some messages."""

    status, code = 400, "ValidationException"


class NoSuchResource(Invalid):
    code = "ResourceNotFound"


class ResourceInUse(Invalid):
    code = "ResourceInUse"


def aws_error(status: int, code: str, message: str, **more: object) -> Result:
    result = json_result({"Message": message, **more}, status)
    return result._replace(headers=[*result.headers, (b"x-amzn-errortype", code.encode())], has_failed=True)


def refusal_of_a_key(error: HaizenError) -> Result | None:
    for kind, status, code in (
        (Unauthorized, 403, "UnrecognizedClientException"),
        (Forbidden, 403, "AccessDeniedException"),
        (OverItsRate, 429, "ThrottlingException"),
    ):
        if isinstance(error, kind):
            return aws_error(status, code, str(error), __type=code)
    return None


def arn(kind: str, name: str) -> str:
    return f"arn:aws:sagemaker:local:000000000000:{kind}/{name}"
