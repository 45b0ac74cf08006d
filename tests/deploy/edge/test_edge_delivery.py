"""No result is lost between the broker and the spool: refusals, late acknowledgements, and old brokers."""

import asyncio
import contextlib
import signal
import time

import pytest
from edge_support import Agent, Listener, Mosquitto, hanging_up_on, write_group
from support import free_port

from haizen.core.errors import SetupError
from haizen.core.messages import Result
from haizen.deploy.edge.broker import Broker
from haizen.deploy.edge.connection import Connection
from haizen.deploy.edge.group import Group
from haizen.deploy.edge.link import Link
from haizen.deploy.edge.outbox import Outbox
from haizen.deploy.edge.replies import Replies
from haizen.deploy.edge.spool import Spool


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def linked(url, folder, **keys):
    """The agent's link and spool. Each message on `in` waits in `link.taken` for the test to answer it."""
    group = Group(broker=url, name="device", **keys)
    broker, taken = Broker.of(group, folder), []
    with contextlib.closing(Spool(folder / "spool.db", 1_000_000)) as spool:
        replies = Replies((outbox := Outbox(spool, broker.limits)).send, spool.has_room)
        link = Link(
            broker,
            group,
            outbox,
            lambda _, payload, __, receipt: taken.append((payload, replies.reserve(0, "m", "out", receipt))),
        )
        link.taken, connected = taken, asyncio.Event()
        link.on_connected = connected.set
        await link.listen_to({"in"})
        tasks = [asyncio.create_task(link.run()), asyncio.create_task(outbox.watch())]
        try:
            await until(connected.is_set)
            yield link, outbox
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def numbers(count):
    return [b"%d" % number for number in range(count)]


def test_what_the_acl_refuses_is_kept_blocks_nothing_and_arrives_once_it_is_allowed(tmp_path, capfd):
    (acl := tmp_path / "acl").write_text("topic readwrite in\ntopic readwrite open\n")

    async def main(broker, client):
        async with linked(broker.url, tmp_path) as (link, outbox):
            for payload in numbers(50):
                outbox.send("closed", payload), outbox.send("open", payload)
            await until(lambda: client.on("open") == numbers(50) and outbox.waiting == 50)
            assert outbox.problems == ["the broker refuses messages to closed: Not authorized"]
            with pytest.raises(SetupError, match="refused a message to closed: Not authorized"):
                await link.connection.deliver("closed", b"")
            await outbox.flush()
        async with linked(broker.url, tmp_path) as (link, outbox):
            await until(lambda: outbox.refused_topics)
            await outbox.flush()
            publish, tries, started = link.connection.publish, [], time.monotonic()
            link.connection.publish = lambda *message: (tries.append(message), publish(*message))
            await until(lambda: tries)
            assert (outbox.waiting, outbox.dropped) == (50, 0)
            assert len(tries) <= 1 + time.monotonic() - started
            acl.write_text("topic readwrite #\n")
            broker.process.send_signal(signal.SIGHUP)
            await until(lambda: not outbox.waiting and len(client.on("closed")) >= 50)
            assert (client.on("closed"), outbox.problems) == (numbers(50), [])

    with Mosquitto(tmp_path, f"acl_file {acl}") as broker, Listener(broker) as client:
        asyncio.run(main(broker, client))
    assert "refuses messages to closed: Not authorized; they stay in the spool" in capfd.readouterr().err


def test_a_message_is_sent_again_until_its_reply_is_in_the_spool_and_is_run_once(tmp_path):
    async def main(broker, client):
        async with linked(broker.url, tmp_path, keep_session=True) as (link, _):
            for payload in numbers(30):
                client.send("in", payload)
            await until(lambda: len(link.taken) == 30)
            link.taken[0][1](Result(200, [], b"0"))
            await until(lambda: client.on("out"))
        async with linked(broker.url, tmp_path, keep_session=True) as (link, _):
            await until(lambda: len(link.taken) == 29)
            link.connection.close("as ordered")
            for payload, answer in link.taken[:10]:  # The others are still running when it is back.
                answer(Result(200, [], payload))
            await until(lambda: len(client.on("out")) >= 11)
            for payload, answer in link.taken[10:]:
                answer(Result(200, [], payload))
            await until(lambda: b"29" in client.on("out"))
            assert [payload for payload, _ in link.taken] == numbers(30)[1:]
        async with linked(broker.url, tmp_path, keep_session=True) as (link, _):
            client.send("in", b"last")
            await until(lambda: link.taken)
            assert [payload for payload, _ in link.taken] == [b"last"]

    with Mosquitto(tmp_path) as broker, Listener(broker) as client:
        asyncio.run(main(broker, client))


def test_a_notice_waits_in_the_spool_and_arrives_as_a_user_property(tmp_path):
    async def main(broker):
        with contextlib.closing(Spool(tmp_path / "spool.db", 1000)) as spool:
            outbox = Outbox(spool, broker.limits)
            Replies(outbox.send, spool.has_room).publish(
                "m", "out", Result(200, [(b"x-haizen-truncated", b"8 tokens")], b"1")
            )
        heard = []
        with contextlib.closing(Connection(broker, "listener")) as listener:
            await listener.open()
            listener._client.on_message = lambda _, __, message: heard.append(message.properties.UserProperty)
            await listener.subscribe(["out"])
            async with linked(str(broker), tmp_path):
                await until(lambda: heard)
        assert heard == [[("x-haizen-truncated", "8 tokens")]]

    with Mosquitto(tmp_path) as mosquitto:
        asyncio.run(main(Broker.of(Group(broker=mosquitto.url), tmp_path)))


def test_a_function_that_asks_for_an_exception_loses_nothing_to_a_full_spool(tmp_path):
    code = """
        import greengrasssdk
        try:
            for count in range(100):
                greengrasssdk.client("iot-data").publish(
                    topic="t", payload=bytes(300_000), queueFullPolicy="AllOrException"
                )
        except ValueError as error:
            print(f"after {count}: {error}")
        def handler(event, context): ...
    """
    keys = {"functions": {"f": {"code": "f.py", "pinned": True}}, "spool_mb": 1}
    with Agent(
        write_group(tmp_path / "a", f"mqtt://127.0.0.1:{free_port()}", {"f.py": code}, **keys)
    ) as agent:
        assert "dropped" not in agent.says("after 3: the spool is full").log


@pytest.mark.parametrize("answer", [b"\x20\x02\x00\x01", b""], ids=["says so", "hangs up"])
def test_a_broker_without_mqtt_5_gets_3_1_1(tmp_path, capfd, answer):
    async def main(url, client):
        async with linked(url, tmp_path) as (link, _):
            client.send("in", b"1")
            await until(lambda: link.taken)
            link.taken[0][1](Result(200, [(b"x-haizen-truncated", b"8 tokens")], b"2"))
            await until(lambda: client.on("out") == [b"2"])

    with (
        Mosquitto(tmp_path) as broker,
        Listener(broker) as client,
        hanging_up_on(b"MQTT\x05", broker, answer) as url,
    ):
        asyncio.run(main(url, client))
    log = capfd.readouterr().err
    assert "speaks only MQTT 3.1.1" in log
    assert "x-haizen-truncated: 8 tokens" in log
