"""Scored boxes: their overlap, suppression, and matching one set with another."""

from typing import NamedTuple

import numpy as np

from haizen.core.tensors import Array

_BLOCK = 256  # Boxes that are compared at once, which bounds the memory.


class Boxes(NamedTuple):
    """Scored boxes as parallel arrays, sorted with the best score first."""

    corners: Array  # [N, 4]: left, top, right and bottom.
    scores: Array
    classes: Array

    def at(self, positions: Array | slice) -> "Boxes":
        return Boxes(self.corners[positions], self.scores[positions], self.classes[positions])


def overlaps(some: Array, others: Array) -> Array:
    """The intersection over union of every pair. A box with no area overlaps nothing."""
    left, top, right, bottom = some.T[:, :, None]
    other_left, other_top, other_right, other_bottom = np.ascontiguousarray(others.T)
    shared = np.maximum(np.minimum(right, other_right) - np.maximum(left, other_left), 0)
    shared *= np.maximum(np.minimum(bottom, other_bottom) - np.maximum(top, other_top), 0)
    union = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top) - shared
    ratios: Array = shared / np.maximum(union, 1e-20)
    return ratios


def suppress(boxes: Boxes, iou: float, per_class: bool) -> Boxes:
    """Greedily drop each box that overlaps a better one, which was kept, by more than `iou`."""
    if iou >= 1 or len(boxes.scores) < 2:
        return boxes

    def clashes(some: Boxes, others: Boxes) -> Array:
        found: Array = overlaps(some.corners, others.corners) > iou
        return found & (some.classes[:, None] == others.classes) if per_class else found

    kept: list[int] = []
    for start in range(0, len(boxes.scores), _BLOCK):
        block = boxes.at(slice(start, start + _BLOCK))
        within = clashes(block, block)
        dropped = np.zeros(len(within), bool)
        if kept:
            dropped |= clashes(block, boxes.at(np.array(kept))).any(axis=1)
        for position in range(len(dropped)):
            if not dropped[position]:
                kept.append(start + position)
                dropped |= within[position]
    return boxes.at(np.array(kept))


class Twins(NamedTuple):
    """For each box, how its closest match of the same class differs. With no match, the overlap is 0."""

    overlap: Array
    score_gap: Array


def twins_of(boxes: Boxes, among: Boxes) -> Twins:
    overlap, score_gap = np.zeros(len(boxes.scores)), boxes.scores.astype(np.float64)
    for start in range(0, len(overlap) if len(among.scores) else 0, _BLOCK):
        block = boxes.at(part := slice(start, start + _BLOCK))
        ratios = overlaps(_with_area(block.corners), _with_area(among.corners))
        ratios *= block.classes[:, None] == among.classes
        gaps = np.abs(block.scores[:, None] - among.scores)
        likest = np.arange(len(gaps)), (ratios - gaps).argmax(axis=1)
        overlap[part], score_gap[part] = ratios[likest], gaps[likest]
    return Twins(overlap, score_gap)


def _with_area(corners: Array) -> Array:
    """Grows boxes by half a pixel all round, so that an empty or inverted box still overlaps its copy."""
    near, far = corners[:, :2], corners[:, 2:]
    return np.hstack([np.minimum(near, far) - 0.5, np.maximum(near, far) + 0.5])
