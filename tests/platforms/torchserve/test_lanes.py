"""Under `haizen serve`, a built-in handler runs on every core at once, if its model keeps no state."""

import math
import os
import select
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import library, need, serve
from torchserve_support import archive

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # PyTorch deprecates TorchScript.


@pytest.fixture(scope="module")
def torch():
    return library("torch")


def scripted(torch, body):
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("held", torch.ones(2))
            self.calls, self.seen = 0, [0]

    module = torch.jit.script(Holder())
    module.define(f"def forward(self, x):\n    {body}\n")
    return module


@pytest.mark.parametrize(
    ("body", "is_safe"),
    [
        ("return (x * self.held).relu_().add_(self.held)", True),
        ("return self.held.copy_(x) * 2", False),
        ("self.held.view(-1)[:1].add_(1)\n    return x * 2", False),
        ("return (self.held if bool(x.sum() > 0) else x + 1).mul_(2)", False),
        ("self.calls += 1\n    return x * self.calls", False),
        ("self.seen.append(1)\n    return x * len(self.seen)", False),
    ],
)
def test_only_a_module_that_changes_nothing_of_its_own_is_shared(torch, body, is_safe):
    from haizen.compiler.autotune.modules.scripts import is_stateless

    assert is_stateless(scripted(torch, body)) == is_safe
    assert not is_stateless(torch.nn.Linear(2, 2))


def test_a_long_request_leaves_the_other_cores_to_other_requests(torch, tmp_path):
    need(len(os.sched_getaffinity(0)) > 1, "it needs two cores")
    body = "for _ in range(int(x[0, 0])):\n        x = x * self.held\n    return x"
    scripted(torch, body).save(tmp_path / "loop.pt")
    packed = archive(tmp_path, "loop", "image_classifier", "--serialized-file", tmp_path / "loop.pt")
    with serve(packed, "--no-compile-handler") as server:

        def is_its_own(number):
            found = server.answer(json=[2, number])
            return found["0"] == pytest.approx(1 / (1 + math.exp(number - 2)), abs=1e-5)

        with ThreadPoolExecutor(8) as clients:
            assert all(clients.map(is_its_own, [number / 50 for number in range(200)]))
        with server.send_raw(b"[1e15, 0]", "Content-Type: application/json\r\n") as endless:
            assert all(map(is_its_own, range(20)))
            assert not select.select([endless], [], [], 0)[0]
