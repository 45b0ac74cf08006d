"""The shapes of a network's inputs. DL4J stores none, so they follow from the layers that read them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from haizen.compiler.importers.dl4j.layers import LAYERS, WRAPPERS
from haizen.compiler.importers.dl4j.parts import Part
from haizen.compiler.importers.dl4j.picture_sizes import fitting_sizes, roundest
from haizen.compiler.importers.dl4j.preprocessors import PREPROCESSORS, picture_of
from haizen.compiler.importers.dl4j.steps import Network, at_step
from haizen.compiler.importers.dl4j.vertices import VERTICES
from haizen.core.errors import SetupError
from haizen.core.tensors import Shapes

Sizes = list[int | None]  # The sizes of the axes after the batch axis. None is a dynamic axis.
_KINDS: dict[str, Mapping[str, object]] = {"layer": LAYERS, "preprocessor": PREPROCESSORS, "vertex": VERTICES}


class Input(NamedTuple):
    sizes: Sizes
    note: str = ""


def inputs_of(network: Network, shapes: Sequence[Shapes]) -> dict[str, Input]:
    """Infers each input's sizes. The user's `shapes` settle only what the network leaves open."""
    if shapes and shapes[0].keys() != set(network.inputs):
        named, taken = (", ".join(map(repr, names)) for names in (shapes[0], network.inputs))
        raise SetupError(f"--input-shapes names {named}, but the model takes {taken}")
    return {name: _input(name, network, [each[name] for each in shapes]) for name in network.inputs}


def _input(name: str, network: Network, given: list[tuple[int, ...]]) -> Input:
    parts, given_rank = list(_readers(name, network)), len(given[0]) if given else None
    if parts and 4 in PREPROCESSORS.get(parts[0].kind, ()):
        return Input(_picture_sizes(parts[0], given_rank))
    if (rank := _rank_taken_by(parts) or given_rank) not in (2, 3, 4):
        raise SetupError(f"the layers do not tell how many axes the input {name!r} has; give --input-shapes")
    free: Sizes = [_width_taken_by(parts), *[None] * (rank - 2)]
    heights, widths = (fitting_sizes(parts, axis) if rank == 4 else None for axis in (0, 1))
    if not heights or not widths:
        if rank == 4 and not given and any(map(_has_strict_strides, parts)):
            raise SetupError(f"in Strict mode only some sizes of picture fit {name!r}; give --input-shapes")
        return Input(free)
    fitting = " by ".join(f"{min(each)}" + f" to {max(each)}" * (len(each) > 1) for each in (heights, widths))
    for shape in given:
        if len(shape) != 4 or shape[2] not in heights or shape[3] not in widths:
            raise SetupError(f"--input-shapes gives {list(shape)}, but {name!r} takes pictures of {fitting}")
    height, width = roundest(heights), roundest(widths)
    note = (
        f"Pictures of {fitting} fit {name!r}. It takes {height} by {width}; --input-shapes sets another size."
    )
    return Input(free) if given else Input([free[0], height, width], note * (len(heights + widths) > 2))


def _has_strict_strides(part: Part) -> bool:
    return part.has("stride") and part.get("convolutionMode") == "Strict" and max(part.get("stride")) > 1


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
    """Returns the input width of the first layer with weights, unless an earlier part changes the width."""
    for part in parts:
        if part.kind in ("MergeVertex", "SubsetVertex") or 4 in PREPROCESSORS.get(part.kind, ()):
            break
        if part.role == "layer" and LAYERS[part.kind].has_weights:
            return part.size("nout" if part.kind == "BatchNormalization" else "nin")
    return None


def _picture_sizes(preprocessor: Part, given_rank: int | None) -> Sizes:
    """Returns the input sizes that a picture preprocessor implies.

    Where DL4J converts between flat and whole pictures, it accepts either form.
    """
    picture, (takes, _) = picture_of(preprocessor), PREPROCESSORS[preprocessor.kind]
    if takes == 3:
        return [math.prod(picture), None]
    is_either = "FeedForward" in preprocessor.kind
    return [*picture] if (given_rank if is_either and given_rank else takes) == 4 else [math.prod(picture)]


def _readers(name: str, network: Network) -> Iterator[Part]:
    """Yields the parts along one path from an input to an output."""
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
    """Refuses unsupported parts.

    This runs first, since they would also cause misleading errors about shapes.
    """
    for step in network.steps:
        with at_step(step.name):
            for part in map(_innermost, step.parts):
                part.entry_in(_KINDS[part.role])
