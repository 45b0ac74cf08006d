"""How a model's labels mark where an entity begins and ends."""

import re
from collections.abc import Sequence

import numpy as np

from haizen.core.tensors import Array

OUTSIDE = "O"
_UNNAMED = "ENTITY"  # The kind of entity, for a model whose labels are only marks, as B, I and O.
# B begins an entity, I and M are inside it, E and L end it, and S and U are a whole one.
_FORMS = tuple(
    re.compile(form, re.IGNORECASE)
    for form in (r"(?P<mark>[BIMELSU])[-_](?P<kind>.+)", r"(?P<kind>.+)[-_](?P<mark>[BIMELSU])")
)


class Scheme:
    """IOB, BIOES, BILOU or BMES, with the mark before or after the kind; or labels with no marks."""

    def __init__(self, labels: Sequence[str]) -> None:
        marks, kinds = zip(*_marked(labels), strict=True)
        self.kinds: tuple[str, ...] = kinds  # Each label without its mark.
        self._kinds = np.array([kinds.index(kind) for kind in kinds])
        self._begins = np.isin(marks, list("BSU"))
        self._ends = np.isin(marks, list("ELSU"))
        # Without marks or a label for the outside, every word has a label of its own, such as its part of
        # speech. Two nouns in a row are then not one noun.
        self._labels_words = not any(marks) and OUTSIDE not in labels

    def beginnings(self, labels: Array, continues_a_word: Array) -> Array:
        """Returns the positions at which a new group begins, in a row of labelled tokens or words."""
        before, after = labels[:-1], labels[1:]
        is_new = (self._kinds[before] != self._kinds[after]) | self._ends[before] | self._begins[after]
        if self._labels_words:
            is_new |= ~continues_a_word[1:]
        return np.flatnonzero(np.concatenate([[True], is_new]))


def _marked(labels: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each label's mark, which may be empty, and its kind."""
    if set(labels) <= set("BIMELSUO") and _are_marks(labels):
        return [("", label) if label == OUTSIDE else (label, _UNNAMED) for label in labels]
    for form in _FORMS:
        matches = map(form.fullmatch, labels)
        marked = [
            (found["mark"].upper(), found["kind"]) if found else ("", label)
            for found, label in zip(matches, labels, strict=True)
        ]
        if _are_marks([mark for mark, _ in marked]):
            return marked
    return [("", label) for label in labels]


def _are_marks(letters: Sequence[str]) -> bool:
    """Every scheme has a B or an I. Without either, a label such as E-MAIL is only a name."""
    return "B" in letters or "I" in letters
