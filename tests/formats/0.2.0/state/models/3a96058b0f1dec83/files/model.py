import os


def predict(x: float):
    return x * int(os.environ["FACTOR"])
