"""Errors that users see. Each class knows its status, so nothing below the API imports HTTP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from haizen.core.redaction import text_without_url_secrets

# In a SetupError's message, what follows this is code for the user to copy, so its lines are kept.
CODE_BLOCK = ":\n\n"
KeyPath = tuple[str | int, ...]  # The keys and list positions that lead to a setting.


class HaizenError(Exception):
    """A failure whose message is written for the user: what arrived, what was expected, what to do."""

    status = 500
    code = "internal_error"
    key_path: KeyPath = ()  # The setting at fault. The code that read the file uses it to find the line.
    is_about_raw_input = False  # Whether a file or a text stood where a graph takes numbers.

    def __str__(self) -> str:
        """Redacts the message, because it may name a source that is a signed URL or holds a password."""
        return text_without_url_secrets(super().__str__())

    def at_instance(self, position: int, count: int) -> Self:
        """Say which of a request's instances is at fault, if it has several."""
        if count > 1:
            self.args = (f"instance {position}: {self}",)
        return self

    def at_key(self, *keys: str | int) -> Self:
        """Say that the setting at fault lies under these keys."""
        self.key_path = (*keys, *self.key_path)
        return self


@contextmanager
def under_key(*keys: str | int) -> Iterator[None]:
    """Prefixes these keys to the `key_path` of any HaizenError that the block raises."""
    try:
        yield
    except HaizenError as error:
        error.at_key(*keys)
        raise


class SetupError(HaizenError):
    """A source, file, flag or installation that cannot work."""

    code = "setup_error"


class MissingExtra(SetupError):
    def __init__(self, needed_for: str, extra: str) -> None:
        super().__init__(
            f"{needed_for} needs haizen's {extra} extra: install it again with [{extra}] after the wheel's "
            f'name, or in a clone run pip install ".[{extra}]"'
        )
        self.needed_for, self.extra = needed_for, extra


class BadInput(HaizenError):
    """The request is at fault. Raised by a served function, it answers 400 with its message."""

    status = 400
    code = "bad_input"


class Unauthorized(HaizenError):
    status = 401
    code = "unauthorized"


class Forbidden(HaizenError):
    status = 403
    code = "forbidden"


class NotFound(HaizenError):
    status = 404
    code = "not_found"


class MethodNotAllowed(HaizenError):
    status = 405
    code = "method_not_allowed"


class UploadStalled(HaizenError):
    status = 408
    code = "upload_stalled"


class Conflict(HaizenError):
    status = 409
    code = "conflict"


class TooLarge(HaizenError):
    status = 413
    code = "too_large"


class HeadersTooLarge(TooLarge):
    status = 431


class UnsupportedMedia(HaizenError):
    status = 415
    code = "unsupported_media"


class Overloaded(HaizenError):
    status = 429
    code = "overloaded"


class OverItsRate(Overloaded):
    code = "rate_limited"


class Cancelled(HaizenError):
    """The client left. Nobody reads this reply; the status shows in the metrics."""

    status = 499
    code = "cancelled"


class ModelError(HaizenError):
    code = "model_error"


class WorkerLost(HaizenError):
    code = "worker_lost"


class NotReady(HaizenError):
    status = 503
    code = "not_ready"


class StorageFull(HaizenError):
    status = 507
    code = "storage_full"


class DeadlineExceeded(HaizenError):
    status = 504
    code = "deadline_exceeded"


def one_line(error: BaseException, limit: int = 300) -> str:
    """Returns an exception's message as one line, followed by its `CODE_BLOCK` if it has one.

    Other libraries' messages are cut to `limit` characters.
    """
    # Secrets are removed before the text is cut, because a cut URL might no longer be recognised.
    text = text_without_url_secrets(str(error))
    text, *code = text.partition(CODE_BLOCK) if type(error) is SetupError else (text,)
    text = (" ".join(text.split()) + "".join(code)) or type(error).__name__
    if isinstance(error, HaizenError) or len(text) <= limit:
        return text
    return f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
