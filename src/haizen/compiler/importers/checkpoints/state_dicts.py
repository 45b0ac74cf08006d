"""Read a checkpoint without running its code, and find the one set of weights in it that fits a network."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from haizen.compiler.importers.checkpoints.formats import is_safetensors
from haizen.core.errors import SetupError, one_line

Weights = dict[str, Any]

_WRAPPERS = ("module", "_orig_mod")  # DataParallel and torch.compile put these into the names.
# These tensors serve only in training: a loss's class weights, a count of steps, and auxiliary heads.
_OF_TRAINING = re.compile(r"(^|\.)(\w*(loss|criterion)\w*|n_averaged|AuxLogits|aux[12]|aux_classifier)(\.|$)")
_NOT_THE_MODELS = re.compile(r"optim|sched|scaler|rng|callbacks|loops")
_AVERAGED = re.compile(r"(^|[_.])(ema|swa)($|[_.])", re.IGNORECASE)
_DEEPEST = 3


class Candidate(NamedTuple):
    key: str  # Where the weights lie in the file, as the user names them.
    weights: Weights
    strays: list[str]  # The tensors beside them that belong to no copy of the network.


class _Inert:
    """Stands in for an object that a checkpoint holds beside its weights, such as a script's arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # PyTorch's safe reader fills no other kind of mapping.


def read_checkpoint(path: Path) -> Any:
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        unsafe = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else ()
        )
        stand_ins = [(_InertMapping if "dict" in name.lower()[-6:] else _Inert, name) for name in unsafe]
        with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].partition(". ")[0].strip()
        raise SetupError(
            "it is corrupt, or cannot be read without running its code "
            f"({cause[:160] or one_line(error, 160)}); "
            "torch.save(model.state_dict(), FILE) writes one that can"
        ) from error


def state_dicts_in(value: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Weights]]:
    """Yields each mapping of names to tensors in a checkpoint, with the keys that lead to it."""
    if not isinstance(value, Mapping) or len(place) > _DEEPEST:
        return
    tensors = {key: each for key, each in value.items() if isinstance(key, str) and torch.is_tensor(each)}
    if any(key.endswith(("weight", "weight_v", "original1")) for key in tensors):
        yield ".".join(place), tensors
    for key, each in value.items():
        if isinstance(key, str) and not _NOT_THE_MODELS.search(key):
            yield from state_dicts_in(each, (*place, key))


def weights_for(names: Collection[str], checkpoint: Any, key: str | None, flag: str) -> Weights:
    """Returns the checkpoint's weights under the network's own `names`. They may still not fit it."""
    found = [
        each for place, weights in state_dicts_in(checkpoint) for each in _candidates(names, place, weights)
    ]
    if not found:
        raise SetupError("it holds no state_dict")
    # A checkpoint may also hold a loss's or another network's weights.
    fitting = [each for each in found if len(each.weights.keys() & names) > len(names) / 2] or found[:1]
    listed = " or ".join(f"{flag},key={each.key or '.'}" for each in fitting[:4])
    if key is not None:
        if not (fitting := [each for each in fitting if (each.key or ".") == key]):
            raise SetupError(f"it has no weights under the key {key!r}; give {listed}")
    elif not all(_are_equal(each.weights, fitting[0].weights) for each in fitting[1:]):
        raise SetupError(f"it holds {len(fitting)} different sets of weights; choose one with {listed}")
    elif not fitting[1:] and (average := _average_beside(checkpoint, fitting[0].key)):
        raise SetupError(
            f"it also holds averaged weights, {average!r}, which are no state_dict; give {listed}"
        )
    if strays := fitting[0].strays:
        raise SetupError(
            f"it holds {min(strays)} beside the network, so the model that was trained does more than the "
            "network does; save the whole model with torch.save, or export it"
        )
    return {name: each for name, each in fitting[0].weights.items() if not _OF_TRAINING.search(name)}


def _candidates(names: Collection[str], place: str, weights: Weights) -> list[Candidate]:
    """Finds each copy of the network in a state_dict, under whatever prefix a wrapper gave it."""
    dropped = set(_WRAPPERS) - {part for name in names for part in name.split(".")}
    plain = {".".join(p for p in name.split(".") if p not in dropped): each for name, each in weights.items()}
    if len(plain) < len(weights):
        raise SetupError("it holds a layer twice, once with a wrapper's prefix and once without")
    first = next(iter(names))
    prefixes = [
        prefix
        for prefix in (name.removesuffix(first) for name in plain if f".{name}".endswith(f".{first}"))
        if sum(prefix + name in plain for name in names) > len(names) / 2
    ] or [""]
    owned: dict[str | None, Weights] = {}
    for name, each in plain.items():
        owner = max(filter(name.startswith, prefixes), key=len, default=None)
        owned.setdefault(owner, {})[name.removeprefix(owner or "")] = each
    strays = [name for name in owned.pop(None, {}) if not _OF_TRAINING.search(name)]
    if len(owned) > 1:  # An average keeps its own counters beside its copy.
        strays = [name for name in strays if not _AVERAGED.search(name)]
    return [Candidate(f"{place}.{prefix}".strip("."), own, strays) for prefix, own in owned.items()]


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _average_beside(checkpoint: Mapping[Any, Any], chosen: str) -> str | None:
    others = (key for key in checkpoint if isinstance(key, str) and key != chosen.partition(".")[0])
    holders = (Mapping, list, _Inert)
    return next(
        (
            key
            for key in others
            if _AVERAGED.search(key) and isinstance(checkpoint[key], holders) and checkpoint[key]
        ),
        None,
    )


def load_strictly(model: Any, weights: Weights, noun: str) -> None:
    own = model.state_dict()
    # Files from before PyTorch 0.4.1 lack the batch norms' counters, on which no answer depends.
    missing = [name for name in own if name not in weights and not name.endswith("num_batches_tracked")]
    missing = [name for name in missing if not _OF_TRAINING.search(name)]
    extra = [name for name in weights if name not in own]
    if (
        missing
        and extra
        and extra[0].startswith(head := missing[0].partition(".")[0] + ".")
        and len(missing) < 7
    ):
        raise SetupError(
            f"its {head[:-1]} was replaced: it has {extra[0]} where {noun} has {missing[0]}. Weights do not "
            "show which activations lie around them, so save the whole model with torch.save, or export it"
        )
    faults = [f"it lacks {name}" for name in missing[:1]] + [f"it also has {name}" for name in extra[:1]]
    faults += [
        f"its {name} is {list(weights[name].shape)} and not {list(own[name].shape)}"
        for name in differing_shapes(own, weights)[:1]
    ]
    if faults:
        raise SetupError(f"its weights are not those of {noun}: {', and '.join(faults)}")
    own.update(weights)  # The model's own mapping carries the versions of its layers.
    model.load_state_dict(own, strict=True)


def differing_shapes(own: Weights, weights: Weights) -> list[str]:
    return [name for name in own if name in weights and own[name].shape != weights[name].shape]
