"""Replicas and jobs on Ray. It only ever starts inside network namespaces that have no route out."""

import importlib.util
import os
import shutil

import pytest
from managed import model, with_only_loopback
from postgres import postgres
from support import error_line, free_port, need

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _ray_and_iproute2():
    need(importlib.util.find_spec("ray"), "ray is not installed")
    need(shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"), "iproute2 is not installed")


def test_a_cluster_places_models_runs_jobs_and_loses_a_front_and_nodes(tmp_path):
    with postgres(unix_socket_only=True) as database:
        with_only_loopback("ray_cluster.py", tmp_path, database)


def test_ray_on_this_machine_serves_as_the_server_alone_does(tmp_path):
    with_only_loopback("ray_local.py", tmp_path)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:{port}", "cannot reach Ray's head at 127.0.0.1:{port}: Connection refused"),
        ("ray://127.0.0.1:{port}", "--ray takes the head's HOST:PORT"),
        ("127.0.0.1:head", "--ray takes the head's HOST:PORT"),
    ],
)
def test_a_bad_address_is_refused_before_ray_starts(tmp_path, address, cause):
    port = free_port()
    refusal = error_line("serve", model(tmp_path, "x"), "--port", 0, "--ray", address.format(port=port))
    assert cause.format(port=port) in refusal


def test_a_resource_needs_an_amount(tmp_path):
    assert "expected NAME=AMOUNT" in error_line("serve", model(tmp_path, "x"), "--resource", "GPU")
