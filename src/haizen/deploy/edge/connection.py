"""One MQTT connection, driven by the event loop. The caller holds any state that outlives it."""

import asyncio
import concurrent.futures
import contextlib
import functools
import importlib.util
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from haizen.core.errors import MissingExtra, SetupError, one_line
from haizen.deploy.edge.broker import Broker

OnMessage = Callable[[str, bytes, bool], None]  # The topic, the payload, and whether it was retained.
UserProperties = Sequence[tuple[str, str]]

_ANSWER_SECONDS = 20
_FILTERS_AT_ONCE = 8  # AWS IoT Core's limit.
_QOS = 1  # AWS IoT Core does not support QoS 2.
_UNSUPPORTED_VERSION = 0x84
_FOR_EVER = 0xFFFFFFFF  # This expiry interval keeps a session for ever, as MQTT 3.1.1 does.
# The broker may send us this many unacknowledged messages. Mosquitto's default is only 20.
MOST_UNACKNOWLEDGED = 20_000
_TLS_ALERT = re.compile(r"alert ([a-z ]*(?:certificate|unknown ca|handshake|access denied|decrypt)[a-z ]*)")


def require_the_extra() -> None:
    if not all(map(importlib.util.find_spec, ("paho", "cryptography"))):
        raise MissingExtra("MQTT", "edge")


class Delivery(NamedTuple):
    topic: str
    payload: bytes
    is_retained: bool
    id: int  # The id is 0 at QoS 0, where nothing is acknowledged.
    is_resent: bool
    acknowledge: Callable[[], bool]  # It returns False if its connection has ended.


class Refusal(NamedTuple):
    """Why the broker did not accept a message. Only MQTT 5 reports this."""

    code: int
    reason: str


class Connection:
    """A connection that speaks MQTT 5, and falls back to 3.1.1 for an older broker."""

    def __init__(
        self, broker: Broker, client_id: str, on_message: OnMessage | None = None, keeps_session: bool = False
    ) -> None:
        self._broker, self._loop = broker, asyncio.get_running_loop()
        self._client_id, self._keeps_session, self._on_message = client_id, keeps_session, on_message
        # A caller replaces this callback in order to acknowledge messages later than on arrival.
        self.on_delivery: Callable[[Delivery], None] = self._take_at_once
        self.most_in_flight = 65_535  # The broker's limit for our unacknowledged messages.
        self._new_client(speaks_5=True)

    def _new_client(self, speaks_5: bool) -> None:
        from paho.mqtt.client import MQTT_LOG_ERR, Client
        from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

        self.speaks_5, broker = speaks_5, self._broker
        self._client = client = Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            clean_session=None if speaks_5 else not self._keeps_session,
            protocol=MQTTProtocolVersion.MQTTv5 if speaks_5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self._socket: Any = None
        self._is_waiting_to_write = False
        self._answers: dict[int, Callable[[Any], None]] = {}  # The keys are packet ids.
        self._events: list[Callable[[], None]] = []
        self._accepted: asyncio.Future[Any] = self._loop.create_future()
        self._last_error, self._has_timed_out = "", False
        self.closed: asyncio.Future[str] = self._loop.create_future()  # Its result is the cause.

        def on_log(_client: Any, _data: Any, level: int, text: str) -> None:
            self._last_error = text if level == MQTT_LOG_ERR else self._last_error

        # paho holds its locks while it runs callbacks, so the events are handled after it returns.
        later = self._events.append
        client.on_message = lambda _c, _d, message: later(lambda: self._arrived(message))
        client.on_publish = lambda _c, _d, id_, reason, _p: later(lambda: self._answered(id_, reason))
        client.on_subscribe = lambda _c, _d, id_, reasons, _p: later(lambda: self._answered(id_, reasons))
        client.on_connect = lambda _c, _d, _flags, *answer: self._accepted.set_result(answer)
        client.on_log = on_log
        client.max_inflight_messages_set(0)
        client.connect_timeout = _ANSWER_SECONDS
        if broker.user:
            client.username_pw_set(broker.user, broker.password)

    async def open(self, last_will: tuple[str, bytes] | None = None, has_spoken_5: bool = False) -> None:
        """Connects, or raises a SetupError that names the cause.

        An old broker may simply hang up on MQTT 5, so a hang-up makes us try 3.1.1. If the broker
        `has_spoken_5` before, the hang-up is raised as a temporary failure.
        """
        try:
            reason = await self._connect(last_will)
            is_old = reason == _UNSUPPORTED_VERSION
        except SetupError:
            if not (is_old := self.closed.done() and not self._has_timed_out and not has_spoken_5):
                raise
        if is_old:
            self.close()
            self._new_client(speaks_5=False)
            reason = await self._connect(last_will)
        if reason.is_failure:
            self.close()
            raise SetupError(f"the broker {self._broker} refused this client: {reason}")

    async def _connect(self, last_will: tuple[str, bytes] | None) -> Any:
        """Returns the broker's reason code."""
        broker, client, options = self._broker, self._client, dict[str, Any]()
        if self.speaks_5:
            expiry = _FOR_EVER if self._keeps_session else 0
            options["clean_start"] = not self._keeps_session
            options["properties"] = _properties(
                "CONNECT", SessionExpiryInterval=expiry, ReceiveMaximum=MOST_UNACKNOWLEDGED
            )
        if context := broker.context():
            client.tls_set_context(context)
        if last_will:
            client.will_set(*last_will, _QOS, retain=True)
        try:
            await _in_a_daemon_thread(
                lambda: client.connect(broker.host, broker.port, broker.keep_alive, **options)
            )
        except ssl.SSLCertVerificationError as error:
            trusted = broker.tls and broker.tls.ca
            raise SetupError(
                f"the certificate of the broker {broker} is not trusted: {error.verify_message.rstrip('.')} "
                f"(checked against {trusted or 'the authorities of this system, since there is no tls.ca'})"
            ) from None
        except ssl.SSLError as error:
            raise SetupError(self._explained(str(error))) from None
        except OSError as error:
            advice = (
                "; does that port speak TLS?" if context and isinstance(error, ConnectionResetError) else ""
            )
            raise SetupError(
                f"cannot reach the broker {broker}: {error.strerror or one_line(error)}{advice}"
            ) from None
        self._socket = client.socket()
        if self._socket is None:
            raise SetupError(self._explained(self._last_error))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_socket_close = lambda *_: self._let_go()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._tick()
        reason, properties = await self._outcome(self._accepted, self._explained)
        self.most_in_flight = getattr(properties, "ReceiveMaximum", self.most_in_flight)
        return reason

    def _explained(self, error: str) -> str:
        """Explains why the broker may have hung up before it answered."""
        broker = self._broker
        if not broker.tls:
            return f"{broker} hung up without answering; if that port speaks TLS, write mqtts://"
        if "WRONG_VERSION" in error:
            return f"{broker} does not speak TLS on that port"
        alert = _TLS_ALERT.search(error)
        verb = f"refused the connection ({alert[1].strip()})" if alert else "hung up without answering"
        if broker.tls.cert:
            return f"the broker {broker} {verb}: it does not seem to accept the certificate {broker.tls.cert}"
        return f"the broker {broker} {verb}: it may want a client certificate, in tls.cert and tls.key"

    async def _outcome(self, answer: "asyncio.Future[Any]", explain: Callable[[str], str]) -> Any:
        await asyncio.wait(
            [answer, self.closed], timeout=_ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if answer.done():
            return answer.result()
        if self.closed.done():
            raise SetupError(explain(self._last_error))
        self._has_timed_out = True
        self.close()
        raise SetupError(f"the broker {self._broker} did not answer within {_ANSWER_SECONDS} s")

    async def subscribe(self, patterns: Iterable[str], wants_retained: bool = True) -> None:
        """Only MQTT 5 can decline the retained messages."""
        from paho.mqtt.subscribeoptions import SubscribeOptions

        ordered = sorted(patterns)
        options: Any = _QOS
        if self.speaks_5 and not wants_retained:
            options = SubscribeOptions(_QOS, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)
        for start in range(0, len(ordered), _FILTERS_AT_ONCE):
            some, answer = ordered[start : start + _FILTERS_AT_ONCE], self._loop.create_future()
            self._expect(self._client.subscribe([(each, options) for each in some])[1], answer.set_result)
            lost = f"the broker {self._broker} hung up on a subscription to {', '.join(some)}"
            for pattern, reason in zip(some, await self._outcome(answer, lambda _: lost), strict=False):  # noqa: B023
                if reason.is_failure:
                    raise Refused(f"the broker {self._broker} does not allow a subscription to {pattern}")

    def _arrived(self, message: Any) -> None:
        id_ = message.mid if message.qos else 0
        acknowledge = functools.partial(self._acknowledge, id_)
        flags = bool(message.retain), id_, bool(message.dup)
        self.on_delivery(Delivery(message.topic, bytes(message.payload), *flags, acknowledge))

    def _take_at_once(self, delivery: Delivery) -> None:
        delivery.acknowledge()
        if self._on_message:
            self._on_message(delivery.topic, delivery.payload, delivery.is_retained)

    def _acknowledge(self, id_: int) -> bool:
        if id_ and not self.closed.done():
            self._client.ack(id_, _QOS)
            self._settle()
        return not self.closed.done()

    def unsubscribe(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            self._client.unsubscribe(pattern)
        self._settle()

    def publish(
        self,
        topic: str,
        payload: bytes,
        then: Callable[[Refusal | None], None] = lambda refusal: None,
        retain: bool = False,
        user_properties: UserProperties = (),
    ) -> None:
        """Publishes, and calls `then` if the broker answers. MQTT 3.1.1 drops `user_properties`."""
        if self.closed.done():
            return
        has_some = user_properties and self.speaks_5
        properties = _properties("PUBLISH", UserProperty=list(user_properties)) if has_some else None
        self._expect(
            self._client.publish(topic, payload, _QOS, retain, properties).mid,
            lambda reason: then(Refusal(reason.value, str(reason)) if reason.is_failure else None),
        )

    async def deliver(self, topic: str, payload: bytes, retain: bool = False) -> None:
        answer = self._loop.create_future()
        self.publish(topic, payload, answer.set_result, retain)
        lost = f"the broker {self._broker} hung up on a message to {topic}"
        if refusal := await self._outcome(answer, lambda _: lost):
            raise Refused(f"the broker {self._broker} refused a message to {topic}: {refusal.reason}")

    def close(self, cause: str = "it was closed") -> None:
        """Disconnects cleanly, so that the broker does not publish the last will."""
        if not self.closed.done():
            self.closed.set_result(cause)
            if held := self._socket:
                self._client.disconnect()
                self._let_go()
                held.close()

    def _expect(self, id_: int | None, then: Callable[[Any], None]) -> None:
        self._answers[id_ or 0] = then
        self._settle()

    def _answered(self, id_: int, reason: Any) -> None:
        if self._socket and hasattr(socket, "TCP_QUICKACK"):
            # A broker that uses Nagle's algorithm holds its next message until TCP has acknowledged this one.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        if then := self._answers.pop(id_, None):
            then(reason)

    def _read(self) -> None:
        try:
            self._client.loop_read()
            while isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                self._client.loop_read()
        except ValueError as error:  # paho raises this for a reason code that the packet may not have.
            self.close(f"it sent what is not valid MQTT: {one_line(error)}")
        events, self._events[:] = self._events[:], []
        self._settle()
        for event in events:
            try:
                event()
            except Exception as error:  # One failing handler must not lose the other messages.
                self._loop.call_exception_handler({"message": "in a message's handler", "exception": error})

    def _tick(self) -> None:
        """Keeps the connection alive, and notices when it is not."""
        if self._socket:
            self._client.loop_misc()
            self._settle()
            self._loop.call_later(1, self._tick)

    def _settle(self) -> None:
        if self._socket and self._client.want_write():
            self._client.loop_write()
        if self._socket and self._client.want_write() != self._is_waiting_to_write:
            self._is_waiting_to_write = not self._is_waiting_to_write
            if self._is_waiting_to_write:
                self._loop.add_writer(self._socket.fileno(), self._settle)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _let_go(self) -> None:
        if held := self._socket:
            self._socket = None
            self._loop.remove_reader(held.fileno())
            self._loop.remove_writer(held.fileno())
        if not self.closed.done():
            self.closed.set_result(self._last_error or "it hung up, or stopped answering")


class Refused(SetupError):
    """The broker refused a subscription or a message, and the connection is still open."""


def _properties(packet: str, **values: Any) -> Any:
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    properties = Properties(getattr(PacketTypes, packet))  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def _in_a_daemon_thread(work: Callable[[], object]) -> "asyncio.Future[None]":
    """Runs `work` in a daemon thread. Python waits for the loop's executor at exit, and connecting to an
    unreachable host can block for a long time.
    """
    done: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                work()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)
