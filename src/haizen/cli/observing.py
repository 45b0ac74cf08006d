"""The flags for traces, logs and capture."""

import argparse


def add_observing_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def start_observing(arguments: argparse.Namespace) -> None:
    """Before the front runs. `haizen torchserve` forks after this."""
