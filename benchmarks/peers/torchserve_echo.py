"""A TorchServe handler that answers with what it was sent."""


def handle(data, context):
    return None if data is None else [row["body"] for row in data]
