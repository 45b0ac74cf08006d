"""What DL4J puts between layers of rows, sequences and pictures."""

import math

from haizen.compiler.importers.dl4j.builder import Builder, Value, integers
from haizen.compiler.importers.dl4j.parts import Part

# The ranks that each takes and gives.
PREPROCESSORS = {
    "FeedForwardToRnnPreProcessor": (2, 3),
    "FeedForwardToCnnPreProcessor": (2, 4),
    "RnnToFeedForwardPreProcessor": (3, 2),
    "RnnToCnnPreProcessor": (3, 4),
    "CnnToFeedForwardPreProcessor": (4, 2),
    "CnnToRnnPreProcessor": (4, 3),
}


def picture_of(preprocessor: Part) -> list[int]:
    return [preprocessor.size(key) for key in ("numChannels", "inputHeight", "inputWidth")]


def build_preprocessor(graph: Builder, preprocessor: Part, x: Value) -> Value:
    """Builds a preprocessor by flattening to rows and reshaping. A sequence has a row for each time step."""
    takes, gives = preprocessor.entry_in(PREPROCESSORS)
    picture = picture_of(preprocessor) if 4 in (takes, gives) else []
    preprocessor.refuse_the_rest()
    if x.rank == gives and {takes, gives} == {2, 4}:
        return x
    x.expect(takes, preprocessor)
    if takes == 3:
        x = graph.node("Flatten", graph.node("Transpose", x, perm=[2, 0, 1]), axis=2, rank=2)
    elif takes == 4:
        misfits = graph.node("Sub", graph.sizes_of(x, 1, 4), integers(*picture))
        x = graph.only_if_zero(x, misfits, f"the input must be of a size that leaves {picture} to flatten")
        x = graph.node("Reshape", x, integers(0, math.prod(picture)), rank=2)
    if gives == 3:
        sizes = integers(-1), graph.sizes_of(graph.first_input, 0, 1), graph.sizes_of(x, 1, 2)
        steps = graph.node("Reshape", x, graph.node("Concat", *sizes, axis=0), rank=3)
        return graph.node("Transpose", steps, perm=[1, 2, 0])
    return graph.node("Reshape", x, integers(0, *picture), rank=4) if gives == 4 else x
