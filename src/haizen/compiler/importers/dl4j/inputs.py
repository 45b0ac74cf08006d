"""The shapes of a network's inputs. DL4J stores none, so they follow from the layers that read them."""

import math
from collections.abc import Iterator, Mapping, Sequence

from haizen.compiler.importers.dl4j.layers import LAYERS, WRAPPERS
from haizen.compiler.importers.dl4j.parts import Part
from haizen.compiler.importers.dl4j.preprocessors import PREPROCESSORS, picture_of
from haizen.compiler.importers.dl4j.steps import Network, at_step
from haizen.compiler.importers.dl4j.vertices import VERTICES
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes

Sizes = list[int | None]  # Of the axes after the batch; None is free.
_KINDS: dict[str, Mapping[str, object]] = {"layer": LAYERS, "preprocessor": PREPROCESSORS, "vertex": VERTICES}


def input_sizes(network: Network, shapes: Sequence[Shapes]) -> dict[str, Sizes]:
    """`shapes` are the user's. They settle only what the network leaves open."""
    if shapes and shapes[0].keys() != set(network.inputs):
        named, taken = (", ".join(map(repr, names)) for names in (shapes[0], network.inputs))
        raise SetupError(f"--input-shapes names {named}, but the model takes {taken}")
    return {
        name: _sizes_of(name, network, len(shapes[0][name]) if shapes else None) for name in network.inputs
    }


def _sizes_of(name: str, network: Network, given_rank: int | None) -> Sizes:
    parts = list(_readers(name, network))
    if parts and 4 in PREPROCESSORS.get(parts[0].kind, ()):
        return _picture_sizes(parts[0], given_rank)
    if (rank := _rank_taken_by(parts) or given_rank) not in (2, 3, 4):
        raise SetupError(f"the layers do not tell how many axes the input {name!r} has; give --input-shapes")
    return [_width_taken_by(parts), *[None] * (rank - 2)]


def _rank_taken_by(parts: list[Part]) -> int | None:
    for part in parts:
        if part.kind == "GlobalPoolingLayer":
            return 2 + len(axes) if (axes := part.get("poolingDimensions")) else None
        if part.kind == "LastTimeStepVertex":
            return 3
        if part.role == "preprocessor":
            return PREPROCESSORS[part.kind][0]
        if part.role == "layer" and LAYERS[part.kind].rank:
            return LAYERS[part.kind].rank
    return None


def _width_taken_by(parts: list[Part]) -> int | None:
    """The first layer with weights tells, unless something before it changes the width."""
    for part in parts:
        if part.kind in ("MergeVertex", "SubsetVertex") or 4 in PREPROCESSORS.get(part.kind, ()):
            break
        if part.role == "layer" and LAYERS[part.kind].has_weights:
            return part.size("nout" if part.kind == "BatchNormalization" else "nin")
    return None


def _picture_sizes(preprocessor: Part, given_rank: int | None) -> Sizes:
    """DL4J lets a picture come flat or whole where it would otherwise convert it."""
    picture, (takes, _) = picture_of(preprocessor), PREPROCESSORS[preprocessor.kind]
    if takes == 3:
        return [math.prod(picture), None]
    is_either = "FeedForward" in preprocessor.kind
    return [*picture] if (given_rank if is_either and given_rank else takes) == 4 else [math.prod(picture)]


def _readers(name: str, network: Network) -> Iterator[Part]:
    """One path from an input to an output."""
    for step in network.steps:
        if name in step.reads:
            name = step.name
            yield from map(_innermost, step.parts)


def _innermost(part: Part) -> Part:
    if part.kind == "PreprocessorVertex":
        return part.part("preProcessor", "preprocessor")
    key = "fwd" if part.kind == "Bidirectional" else WRAPPERS.get(part.kind)
    return _innermost(part.part(key, "layer")) if key else part


def refuse_unknown_kinds(network: Network) -> None:
    """Before anything else, since an unknown layer also throws off the shapes and the parameter count."""
    for step in network.steps:
        with at_step(step.name):
            for part in map(_innermost, step.parts):
                part.entry_in(_KINDS[part.role])
