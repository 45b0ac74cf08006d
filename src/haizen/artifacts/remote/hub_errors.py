"""What a user is told when the Hugging Face Hub refuses a repository."""

import contextlib
import re
from typing import TYPE_CHECKING

from haizen.core.errors import SetupError
from haizen.core.redaction import HIDDEN, text_without_keys

if TYPE_CHECKING:
    import httpx

_LONGEST_MESSAGE = 400
_ANY_TOKEN = re.compile(r"\bhf_\w{20,}")


def hub_refusal(source: str, reply: "httpx.Response", token: str | None) -> SetupError:
    """Words a 401, 403 or 404. `token` is the one that was sent."""
    status = reply.status_code
    is_gated = reply.headers.get("X-Error-Code") == "GatedRepo"
    if is_gated:
        problem = "is gated on Hugging Face"
        remedy = "accept its terms on its page"
    else:
        # The hub answers 401 both for a private repository and for one that does not exist.
        problem = (
            "was not found on Hugging Face" if status == 404 else "is private, gated or not on Hugging Face"
        )
        remedy = "check the name"
    if token:
        remedy += ". A token was sent, from HF_TOKEN or `hf auth login`; check that it may read this model"
    else:
        remedy += ". No token was sent; set HF_TOKEN" + (
            "" if is_gated else " if the model is private or gated"
        )
    message = _plain(_message_in(reply), token)
    return SetupError(
        f"{source} {problem} (status {status}); {remedy}{message and '. The hub says: '}{message}"
    )


def _message_in(reply: "httpx.Response") -> str:
    if message := reply.headers.get("X-Error-Message"):
        return str(message)
    # httpx raises a RuntimeError for a body that was too long to be read. A proxy's HTML page is left out.
    with contextlib.suppress(RuntimeError, ValueError, TypeError, LookupError):
        is_plain = reply.headers.get("Content-Type", "").startswith("text/plain")
        return reply.text if is_plain else str(reply.json()["error"])
    return ""


def _plain(message: str, token: str | None) -> str:
    """Makes another machine's text safe for a terminal and a log: one short line, with no secret."""
    message = _ANY_TOKEN.sub(HIDDEN, message.replace(token, HIDDEN) if token else message)
    start = text_without_keys(message[: 10 * _LONGEST_MESSAGE])
    line = " ".join("".join(each if each.isprintable() else " " for each in start).split())
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]} ..."
