"""A workflow's functions, and the handler of its models. Each says what it was given."""

import json
import time


def _text(value):
    return value.decode() if isinstance(value, bytes | bytearray) else value


def prepare(data, context):
    if data:
        given = {name: [type(each).__name__, _text(each)] for name, each in data[0].items()}
        return [json.dumps({"given": given, "mine": context.get_request_header(0, "X-Mine")})]
    return None


def handle(data, context):
    if data is None:
        return None
    if any(b"fail" in row["body"] for row in data):
        raise ValueError("it was asked to fail")
    time.sleep(2 * any(b"late" in row["body"] for row in data))
    mine = context.get_request_header(0, "X-Mine")
    return [{"kind": type(row["body"]).__name__, "of": json.loads(row["body"]), "mine": mine} for row in data]


def join(data, context):
    return data and [{name: json.loads(each) for name, each in sorted(data[0].items())}]


def words(data, context):
    return data and ["plain words"]
