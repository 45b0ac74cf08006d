"""Keys: how they are made and stored, and what each may do."""

import contextvars
import hashlib
import os
import secrets
import time
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from haizen.core.errors import BadInput, Conflict, Forbidden, HaizenError, NotFound, OverItsRate, Unauthorized
from haizen.core.specs import NewKey, checked_name
from haizen.core.strict import hint
from haizen.host.log import log
from haizen.server.state.base import State, StateUnavailable

VARIABLE = "HAIZEN_API_KEY"
REFRESH_SECONDS = 0.1
KIND = "key"

# "operate" needs no key while predictions need none, and otherwise needs a key that manages.
Need = Literal["nothing", "predict", "operate", "manage"]

# The endpoints that this request's key is limited to. `Server.endpoint` enforces it.
SCOPE: contextvars.ContextVar[tuple[str, ...] | None] = contextvars.ContextVar("scope", default=None)


class Key(Struct, frozen=True):
    """A stored key. Neither the key nor its AWS access key ID can be recovered from these fields."""

    name: str
    digest: bytes
    access_digest: bytes = b""
    sealed_signer: bytes = b""
    manage: bool = False
    endpoints: tuple[str, ...] = ()
    expires: float | None = None
    rate: float | None = None
    is_revoked: bool = False
    created: float = field(default_factory=time.time)

    @property
    def state(self) -> str:
        has_expired = self.expires is not None and time.time() >= self.expires
        return "revoked" if self.is_revoked else "expired" if has_expired else "active"

    def shown(self) -> dict[str, Any]:
        names = "name", "state", "manage", "endpoints", "rate", "expires", "created"
        return {name: getattr(self, name) for name in names}


def _digest(purpose: bytes, text: bytes) -> bytes:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(purpose + text).digest()


def _sealed(signer: bytes, access_id: bytes) -> bytes:
    """Masks the signer with a digest of the access ID. Applying this a second time unmasks it."""
    return bytes(a ^ b for a, b in zip(signer, _digest(b"seal", access_id), strict=True))


async def create_key(store: State, requested: NewKey) -> dict[str, Any]:
    checked_name(requested.name, "a key")
    if requested.manage and requested.endpoints:
        raise BadInput("a key that manages can load any code, so it cannot be limited to some endpoints")
    secret = f"hz_{secrets.token_hex(32)}".encode()
    access_id = f"HZ{secrets.token_hex(16).upper()}".encode()
    key = Key(
        requested.name,
        _digest(b"key", secret),
        _digest(b"access", access_id),
        # HMAC hashes a key of over 64 bytes before use, so this hash is all that checking SigV4 takes.
        _sealed(_digest(b"AWS4", secret), access_id),
        requested.manage,
        tuple(map(checked_name, requested.endpoints)),
        requested.expires_in and time.time() + requested.expires_in,
        requested.rate,
    )

    def in_place_of(earlier: Key | None) -> Key:
        if earlier and earlier.state == "active":
            raise Conflict(
                f"there is already a key named {requested.name!r}; revoke it, or choose another name"
            )
        return key

    await store.update(KIND, requested.name, Key, in_place_of)
    return key.shown() | {"key": secret.decode(), "aws_access_key_id": access_id.decode()}


def list_keys(store: State) -> list[dict[str, Any]]:
    return [key.shown() for key in store.all(KIND, Key).values()]


async def revoke_key(store: State, name: str) -> dict[str, Any]:
    """Marks a key as revoked. The record stays, so that revoking the last key does not open the server."""

    def revoked(key: Key | None) -> Key:
        if key is None:
            known = store.all(KIND, Key)
            raise NotFound(f"there is no key named {name[:100]!r}; {hint(name, known, 'keys')}")
        return replace(key, is_revoked=True)

    key = await store.update(KIND, name, Key, revoked)
    assert key
    return key.shown()


class Keys:
    """Checks the keys of requests, for every listener of `haizen serve`."""

    def __init__(
        self, store: State, guards_predictions: bool | None = None, on_some: Callable[[], None] = lambda: None
    ) -> None:
        """If `guards_predictions` is None, predictions need a key once any key has been created.

        `on_some` is called whenever a refresh finds that the state has changed and holds keys.
        """
        self._on_some = on_some
        self._store, self._guards_predictions = store, guards_predictions
        self._given = os.environb.pop(VARIABLE.encode(), b"").strip()  # Workers must not inherit the key.
        self.local = secrets.token_hex(32)  # This key is for commands that the server's own user runs.
        own = {VARIABLE: self._given, "local": self.local.encode()}
        self._own = [Key(name, _digest(b"key", text), manage=True) for name, text in own.items() if text]
        # For each key, this holds the requests left in its token bucket, and the time of that count.
        self._allowances: dict[bytes, tuple[float, float]] = {}
        self._revision: object = None
        self._failure = ""  # Why the stored keys cannot be read now.
        self.refresh()

    def refresh(self) -> None:
        self._fresh_until = time.monotonic() + REFRESH_SECONDS
        if (revision := self._store.revision()) != self._revision:
            stored = list(self._store.all(KIND, Key).values())
            self._by_digest = {key.digest: key for key in (*stored, *self._own)}
            self._by_access = {key.access_digest: key for key in stored}
            self._revision = revision
            if stored:
                self._on_some()

    @property
    def are_needed(self) -> bool:
        return bool(self._by_access) if self._guards_predictions is None else self._guards_predictions

    def must_show_one(self, need: Need) -> bool:
        """Returns whether a request needs a key. Every request must call this first.

        While the stored keys cannot be read, it refuses any request that might need one.
        """
        if time.monotonic() > self._fresh_until:
            try:
                self.refresh()
                self._failure = ""
            except HaizenError as error:
                if self._failure != str(error):
                    self._failure = str(error)
                    log.warning(f"{error}; meanwhile, requests that may need a key get a 503")
        are_needed = self.are_needed
        if self._failure:  # A key may have been created or revoked meanwhile.
            are_needed = self._guards_predictions is not False
            if need == "manage" or (are_needed and need != "nothing"):
                raise StateUnavailable("the server cannot read its keys; its log says why")
        SCOPE.set(() if are_needed else None)
        return need == "manage" or (are_needed and need != "nothing")

    def bearer(self, authorization: bytes) -> Key:
        scheme, _, given = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and (key := self._by_digest.get(_digest(b"key", given.strip()))):
            return key
        if not (self._given or self._by_access or self.are_needed):
            raise Forbidden(
                "this call needs a key, and the server has none; "
                f"run `haizen keys create`, or start it with {VARIABLE} set"
            )
        got = "; it got another" if authorization else ""
        raise Unauthorized(f"this call needs the server's key, as 'Authorization: Bearer KEY'{got}")

    def signer(self, access_id: bytes) -> tuple[Key, bytes]:
        """The key that an AWS client claims, and the HMAC key that its signature must start from."""
        if key := self._by_access.get(_digest(b"access", access_id)):
            return key, _sealed(key.sealed_signer, access_id)
        if self._given:
            return self._own[0], b"AWS4" + self._given
        raise Unauthorized("the access key ID is not one of this server's; `haizen keys create` prints one")

    def admit(self, key: Key, need: Need) -> None:
        if (key.is_revoked or key.expires) and key.state != "active":
            raise Unauthorized(f"the key {key.name!r} is {key.state}")
        if need != "predict" and not key.manage:
            raise Forbidden(f"the key {key.name!r} may only predict")
        if key.rate:
            self._spend(key, key.rate)
        SCOPE.set(key.endpoints or None)

    def _spend(self, key: Key, rate: float) -> None:
        now, burst = time.monotonic(), max(rate, 1)
        left, then = self._allowances.get(key.digest, (burst, now))
        left = min(burst, left + (now - then) * rate)
        if left < 1:
            raise OverItsRate(f"the key {key.name!r} is limited to {rate:g} requests a second")
        self._allowances[key.digest] = left - 1, now
