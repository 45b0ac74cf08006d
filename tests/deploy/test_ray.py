"""Replicas and jobs on Ray. It only ever starts inside network namespaces that have no route out."""

import importlib.util
import os
import shutil

import pytest
from managed import model, with_only_loopback
from postgres import postgres
from scenario_steps import failures_in, steps_of
from support import error_line, free_port, need

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _ray_and_iproute2():
    need(importlib.util.find_spec("ray"), "ray is not installed")
    need(shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"), "iproute2 is not installed")


@pytest.fixture(scope="module")
def cluster_failures(tmp_path_factory):
    with postgres(unix_socket_only=True) as database:
        with_only_loopback("ray_cluster.py", folder := tmp_path_factory.mktemp("cluster"), database)
    return failures_in(folder)


@pytest.fixture(scope="module")
def local_failures(tmp_path_factory):
    with_only_loopback("ray_local.py", folder := tmp_path_factory.mktemp("local"))
    return failures_in(folder)


@pytest.mark.parametrize("step", steps_of("ray_cluster.py"))
def test_on_a_cluster(cluster_failures, step):
    assert not cluster_failures[step], cluster_failures[step]


@pytest.mark.parametrize("step", steps_of("ray_local.py"))
def test_ray_on_this_machine_serves_as_the_server_alone_does(local_failures, step):
    assert not local_failures[step], local_failures[step]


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
