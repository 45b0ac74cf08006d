"""Refuse a workload that could not work, whether it is a group file's or a release's."""

import re
from pathlib import PurePosixPath

from haizen.core import strict
from haizen.core.errors import BadInput, under_key
from haizen.core.specs import checked_name
from haizen.deploy.edge import topics
from haizen.deploy.edge.group import BROKER, SHADOW, Subscription, Workload
from haizen.deploy.edge.topics import BrokerLimits


def check_workload(workload: Workload, device: str, limits: BrokerLimits) -> None:
    names = [BROKER, SHADOW, *workload.models, *workload.functions, *workload.cameras]
    for section in ("models", "functions", "cameras"):
        for name in getattr(workload, section):
            with under_key(section, name):
                if names.count(checked_name(name, "a model, function or camera")) > 1:
                    raise BadInput(
                        f"the name {name!r} is taken; each model, function and camera needs its own"
                    )
    for name, spec in workload.models.items():
        with under_key("models", name):
            spec.order(name)
            spec.scaling()
    for name, function in workload.functions.items():
        if function.camera is not None and function.camera not in workload.cameras:
            advice = strict.hint(function.camera, workload.cameras, "cameras")
            raise BadInput(f"functions.{name}: there is no camera {function.camera[:60]!r}; {advice}").at_key(
                "functions", name, "camera"
            )
        for place in map(PurePosixPath, (*function.models, *function.volumes)):
            if not place.is_absolute() or not place.name or ".." in place.parts:
                raise BadInput(
                    f"functions.{name}: {str(place)!r} must be an absolute path, such as /ml_model"
                ).at_key("functions", name)
    subscriptions = [each.on(device) for each in workload.subscriptions]
    for number, subscription in enumerate(subscriptions, 1):
        try:
            _check_ends(subscription, workload)
            _check_topics(subscription, subscription.source in workload.cameras, limits)
            _check_it_ends(subscription, subscriptions)
        except BadInput as error:
            raise BadInput(f"subscription {number}: {error}").at_key(
                "subscriptions", number - 1, *error.key_path
            ) from None
    if (count := len({each.topic for each in subscriptions if each.source == BROKER})) > limits.subscriptions:
        raise BadInput(
            f"it subscribes to {count} topics, and {limits.owner} leaves room for {limits.subscriptions}"
        )


def _check_ends(subscription: Subscription, workload: Workload) -> None:
    source, to = subscription.source, subscription.to
    for key, given, known in (
        ("from", source, [BROKER, SHADOW, *workload.functions, *workload.cameras]),
        ("to", to, [*workload.models, *workload.functions, BROKER, SHADOW]),
    ):
        if given not in known:
            raise BadInput(
                f"`{key}` cannot be {given[:60]!r}; {strict.hint(given, known, 'choices')}"
            ).at_key(key)
    if source == to and to in (BROKER, SHADOW):
        raise BadInput(f"it goes from {to} to {to}")
    if to in (BROKER, SHADOW) and (subscription.reply or source in workload.cameras):
        raise BadInput("a `reply`, or a camera, needs a model or a function in `to`")
    if to in workload.models and not subscription.reply:
        raise BadInput(f"it needs `reply`, the topic for the answers of {to}")
    if (
        source in workload.cameras
        and to in workload.functions
        and workload.functions[to].encoding != "binary"
    ):
        raise BadInput(f"{to} needs `encoding: binary` to take a camera's frames")


def _example(subscription: Subscription) -> tuple[str, str | None]:
    """Returns an example of a topic that the subscription matches, and the topic of the reply to it."""
    topic = re.sub(r"[+#]", "x", subscription.topic or subscription.source)
    wildcards = topics.wildcards_in(subscription.topic, topic) or []
    return topic, subscription.reply and topics.reply_topic(subscription.reply, topic, wildcards)


def _check_topics(subscription: Subscription, is_from_a_camera: bool, limits: BrokerLimits) -> None:
    if not subscription.topic and not is_from_a_camera:
        raise BadInput("it needs a `topic`")
    if subscription.topic:
        (limits if subscription.source == BROKER else BrokerLimits()).check_filter(subscription.topic)
    if subscription.topic.startswith("$share/"):
        raise BadInput("shared subscriptions are not supported")
    topic, reply = _example(subscription)
    if unknown := topics.placeholder_in(f"{topic} {reply}"):
        raise BadInput(
            f"{unknown} stands for nothing; there is {{device}}, and in `reply` {{topic}} and {{1}}"
        )
    if reply is not None:
        limits.check_message(reply)


def _check_it_ends(first: Subscription, subscriptions: list[Subscription]) -> None:
    """Refuses a cycle of subscriptions. A device hears its own replies, so a cycle would never end."""
    reached, unfollowed = set(), [first]
    while unfollowed:
        reply = _example(unfollowed.pop())[1]
        for each in subscriptions if reply else ():
            if (
                each.source == BROKER
                and each not in reached
                and topics.wildcards_in(each.topic, reply or "") is not None
            ):
                reached.add(each)
                unfollowed.append(each)
    if first in reached:
        raise BadInput(f"its replies would come back to it through {first.topic!r}, without end")
