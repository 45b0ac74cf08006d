"""The proof that a module depends only on its arguments and on state that is seen to change.

`test_compiled_handlers.py` shows that a server acts on it. These cases need no build, so they run in here.
"""

import contextvars
import copy
import ctypes
import datetime
import functools
import io
import logging
import os
import string
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support import library

pytestmark = pytest.mark.slow

GAIN = contextvars.ContextVar("gain", default=1.0)
LOCAL, LOG, LIBC = threading.local(), logging.getLogger("forward"), ctypes.CDLL(None)
LOCAL.gain = 1.0
CHILD_LOG = logging.getLogger("handler").getChild("forward")
HUGE = np.zeros(2_000_000)


@pytest.fixture(scope="module")
def torch():
    torch = library("torch")
    from haizen.compiler.autotune.modules import writes

    yield torch
    writes.uninstall()


def proved(module, *arguments):
    """Its state, once a call has read nothing else. Raises LeftAlone, as a site would."""
    from haizen.compiler.autotune.modules.calls import LeftAlone
    from haizen.compiler.autotune.modules.state import State
    from haizen.compiler.autotune.modules.tracing import Trace

    module.forward(*arguments)  # The first call may import, or fill a cache.
    state = State(module, module.forward)
    for _ in range(2):
        (trace := Trace()).run(module.forward, *arguments)
        if trace.objection:
            raise LeftAlone(trace.objection)
        if state.covers(trace) and state.holds():
            return state
    raise LeftAlone("it changes what it reads")


def running(torch, body, **attributes):
    class Module(torch.nn.Module):
        def forward(self, x):
            return x * bool(self.body(self))

    module = Module()
    vars(module).update(body=body, **attributes)
    return module


def imported_clock(module):
    from time import monotonic

    return next(iter(monotonic, None))


def reading_a_file(module):
    with open(__file__) as file:  # noqa: PTH123
        return file.read()


def leaving_a_result(module):
    global FEATURES
    FEATURES = module.seen.copy()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m: time.time(), "calls time.time"),
        (lambda m: datetime.datetime.now(), "calls datetime.now"),
        (lambda m: m.clock(), "reads time.time"),
        (imported_clock, "reads time.monotonic"),
        (lambda m: LIBC.time(None), "whose changes cannot be seen"),
        (reading_a_file, "calls io.open"),
        (lambda m: list(io.FileIO(__file__)), "reads the class FileIO"),
        (lambda m: print(end=""), "calls print"),
        (lambda m: LOG.error("ran"), "may read or change more than its arguments"),
        (lambda m: m.seen.append(1), "changes what it reads"),
        (leaving_a_result, "changes what it reads"),
        (lambda m: np.random.rand(), "whose changes cannot be seen|may read or change"),
        (lambda m: next(m.steps), "reads a range_iterator"),
        (lambda m: LOCAL.gain, "reads a _local"),
        (lambda m: HUGE[7], "reads over 4 MB of NumPy arrays"),
        (lambda m: len(os.environ), "environment variables"),
        (lambda m: getattr(string, m.name), "reads the Python module string as a value"),
        (lambda m: globals()[m.name.replace("digits", "HUGE")] is None, "calls globals"),
    ],
)
def test_what_cannot_be_watched_is_named(torch, body, reason):
    from haizen.compiler.autotune.modules.calls import LeftAlone

    held = {"clock": functools.partial(time.time), "seen": [], "steps": iter(range(99)), "name": "digits"}
    with pytest.raises(LeftAlone, match=reason):
        proved(running(torch, body, **held), torch.ones(1))


def test_a_private_attribute_is_found_under_a_computed_name(torch):
    from haizen.compiler.autotune.modules.calls import LeftAlone

    module = running(torch, lambda m: getattr(m, f"_table_{m.n}")[7], _table_1=HUGE, n=1)
    with pytest.raises(LeftAlone, match="over 4 MB of NumPy arrays"):
        proved(module, torch.ones(1))
    module._table_1 = HUGE[:8]
    assert proved(module, torch.ones(1)).holds()


def test_what_it_holds_and_never_reads_does_no_harm(torch):
    held = {"lock": threading.Lock(), "table": HUGE, "clock": time.time}
    assert proved(running(torch, lambda m: LOG.debug("off"), **held), torch.ones(1)).holds()


@functools.lru_cache(8)
def cached_gain():
    return float(os.environ.get("CACHED_GAIN", 1))


def nested(depth):
    return SimpleNamespace(inner=nested(depth - 1), gain=1.0) if depth else None


CHANGES = {
    "a variable": (lambda m: os.getenv("GAIN"), lambda m, patch: patch.setenv("GAIN", "2")),
    "a package's global": (lambda m: string.digits, lambda m, patch: patch.setattr(string, "digits", "")),
    "a package's class": (
        lambda m: string.Template("a").delimiter,
        lambda m, patch: patch.setattr(string.Template, "delimiter", "%"),
    ),
    "a default": (
        lambda m: string.capwords("a b"),
        lambda m, patch: patch.setattr(string.capwords, "__defaults__", ("-",)),
    ),
    "six objects away": (
        lambda m: m.deep.inner.inner.inner.inner.inner.gain,
        lambda m, patch: setattr(m.deep.inner.inner.inner.inner.inner, "gain", 2.0),
    ),
    "part of an array": (lambda m: m.table[7], lambda m, patch: m.table.put(7, 1)),
    "an equal list": (lambda m: m.gains[0], lambda m, patch: setattr(m, "gains", [1.0])),
    "a context variable": (lambda m: GAIN.get(), lambda m, patch: GAIN.set(2.0)),
    "a cache": (lambda m: cached_gain(), lambda m, patch: cached_gain.cache_clear()),
    "a log's level": (lambda m: LOG.info("off"), lambda m, patch: LOG.setLevel(logging.WARNING)),
    "an inherited level": (
        lambda m: CHILD_LOG.getEffectiveLevel(),
        lambda m, patch: CHILD_LOG.parent.setLevel(logging.DEBUG),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_before_the_next_call(torch, change, monkeypatch):
    body, write = CHANGES[change]
    module = running(torch, body, deep=nested(6), table=np.zeros(100_000), gains=[1.0])
    state = proved(module, torch.ones(1))
    monkeypatch.setenv("UNREAD", "1")
    assert state.holds()
    write(module, monkeypatch)
    assert not state.holds()


def poke(address):
    ctypes.c_float.from_address(address + 4).value += 1


def test_a_write_to_one_weight_is_seen_whichever_way_it_comes(torch):
    array = np.ones((8, 8), np.float32)
    layers = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
    layers[0].weight.data = torch.from_numpy(array)
    view, address, alias = (
        layers[1].weight.detach().numpy(),
        layers[2].weight.data_ptr(),
        layers[3].weight.data,
    )
    layers.scale = 1.5
    state = proved(layers, torch.ones(1, 8))
    layers.to("cpu").eval().train()  # Nothing here changes it, down to the loop.
    layers.scale = float("1.5")
    torch.save(copy.deepcopy(layers).state_dict() | layers.state_dict(), io.BytesIO())
    # Each is undone before the next, but for the last, which PyTorch counts.
    for write, undo in [
        (lambda: array.put(1, 5), lambda: array.put(1, 1)),
        (lambda: view.put(1, 5), functools.partial(view.put, 1, view[0, 1])),
        (lambda: poke(address), functools.partial(ctypes.memmove, address, ctypes.string_at(address, 8), 8)),
        (lambda: alias[0, 1].add_(1), lambda: None),
    ]:
        assert state.holds()
        write()
        assert not state.holds()
        undo()


def test_a_view_that_is_taken_later_counts_as_a_change(torch):
    from haizen.compiler.autotune.modules import writes

    layer = torch.nn.Linear(8, 8)
    state = proved(layer, torch.ones(1, 8))
    for lend in (
        np.asarray,
        np.from_dlpack,
        torch.utils.dlpack.to_dlpack,
        lambda each: each.data_ptr(),
        lambda each: each.untyped_storage(),
    ):
        assert state.holds()
        lend(layer.state_dict()["weight"][2])
        assert not state.holds()
        writes._lent.clear()


def test_a_tensor_that_borrowed_a_weights_memory_earlier_is_found(torch):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    first, second = layers.state_dict()["0.weight"], layers.state_dict()["1.weight"]
    borrowers = [torch.from_dlpack(torch.utils.dlpack.to_dlpack(first)), torch.from_numpy(second.numpy())]
    state = proved(layers, torch.ones(1, 8))
    for each in borrowers:
        assert state.holds()
        each[0, 1].neg_()
        assert not state.holds()
        each[0, 1].neg_()


def test_large_weights_that_numpy_shares_are_left_alone(torch):
    from haizen.compiler.autotune.modules.calls import LeftAlone

    layer = torch.nn.Linear(1, 1)
    layer.weight.data = torch.from_numpy(HUGE.view(np.float32)).reshape(-1, 1)[:1_500_000]
    with pytest.raises(LeftAlone, match="over 4 MB of its weights could change unseen"):
        proved(layer.requires_grad_(False), torch.ones(1))


def test_a_replaced_function_of_pytorchs_is_seen(torch, monkeypatch):
    state = proved(torch.nn.ReLU(), torch.ones(1))
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.relu6)
    assert not state.holds()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_is_read_in_every_branch(torch):
    from haizen.compiler.autotune.modules.calls import LeftAlone
    from haizen.compiler.autotune.modules.state import State

    class Printing(torch.nn.Module):
        def forward(self, x):
            if len(x) > 8:
                print("large")
            return x

    class Recording(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sizes = [0]

        def forward(self, x):
            self.sizes.append(len(x))
            return x

    for kind, reason in ((Printing, "it calls prim::Print"), (Recording, "it changes its own attributes")):
        module = torch.jit.script(torch.nn.Sequential(kind()))
        with pytest.raises(LeftAlone, match=reason):
            State(module, module.forward)


def test_everyday_idioms_pass(torch):
    class Idioms(torch.nn.Module):
        table = torch.ones(2)

        @torch.inference_mode()
        def forward(self, x):
            x = x.cuda() if torch.cuda.is_available() else x
            scale = torch.FloatTensor([2]) * np.prod(x.shape) * self.table.data
            return [scale / row.norm().cpu() for row in x]

    assert proved(Idioms(), torch.ones(2, 2)).holds()


def test_a_module_without_weights_may_use_any_method_of_a_tensor(torch):
    assert proved(running(torch, lambda m: torch.ones(1).norm()), torch.ones(1)).holds()


def test_the_libraries_own_models_pass(torch):
    vision, timm, transformers = map(library, ("torchvision.models", "timm", "transformers"))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    of_pixels = [
        vision.resnet18(),
        vision.VisionTransformer(160, 32, 1, 2, 8, 8),
        *map(timm.create_model, ("test_vit", "test_convnext", "test_efficientnet")),
        transformers.ViTForImageClassification(transformers.ViTConfig(image_size=160, **sizes)),
        transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=160, **sizes)),
    ]
    of_tokens = [
        transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
        transformers.DistilBertModel(transformers.DistilBertConfig(dim=8, hidden_dim=8, n_heads=2)),
        transformers.MPNetModel(transformers.MPNetConfig(**sizes)),
        transformers.ModernBertModel(transformers.ModernBertConfig(**sizes)),
    ]

    class All(torch.nn.ModuleList):
        def forward(self, pixels, ids):
            return [each(pixels) for each in of_pixels], [each(ids, attention_mask=ids) for each in of_tokens]

    with torch.no_grad():
        arguments = torch.ones(1, 3, 160, 160), torch.ones(1, 4, dtype=torch.int64)
        assert proved(All(of_pixels + of_tokens).eval(), *arguments).holds()
