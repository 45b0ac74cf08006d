"""What a PMML file says of itself, read without Java."""

from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from haizen.core.errors import SetupError
from haizen.runtime.rows.pmml_elements import ELEMENTS

_NOT_MODELS = ("Header", "MiningBuildTask", "DataDictionary", "TransformationDictionary", "Extension")


class PmmlFile:
    """Elements are named without their namespace, which differs between versions."""

    def __init__(self, path: Path) -> None:
        self.root = _parse(path)
        if self.root.tag != "PMML":
            raise SetupError(f"it is not PMML: its root element is <{self.root.tag[:60]}>")
        _check_elements(self.root)
        self.fields = {each.get("name", ""): each for each in self.root.iterfind("DataDictionary/DataField")}
        models = [each for each in self.root if each.tag not in _NOT_MODELS]
        if len(models) != 1:
            found = ", ".join(each.tag for each in models[:8]) or "none"
            raise SetupError(f"a PMML file must hold one model; it has {found}")
        self.model = models[0]
        if self.model.get("isScorable") in ("false", "0"):
            raise SetupError(f'its {self.model.tag} is marked isScorable="false"')

    def has_any(self, *tags: str) -> bool:
        return any(each.tag in tags for each in self.model.iter())

    def declared_features(self) -> set[str]:
        """Returns the features of the final <Output> fields, such as "probability". A model chain without its
        own <Output> uses that of its last model.
        """
        features, model = set(), self.model
        while True:
            outputs = model.iterfind("Output/OutputField")
            final = (each for each in outputs if each.get("isFinalResult") not in ("false", "0"))
            features |= {each.get("feature", "predictedValue") for each in final}
            chain = model.findall("Segmentation[@multipleModelMethod='modelChain']/Segment")
            if model.find("Output") is not None or not chain:
                return features
            model = chain[-1][-1]

    def is_valid(self, name: str, value: object) -> bool:
        """Whether the value is allowed by the intervals and values that the field declares."""
        field = self.fields[name]
        if isinstance(value, int | float) and (intervals := field.findall("Interval")):
            return any(_is_within(value, each) for each in intervals)
        listed = self.categories(name)
        return not listed or not isinstance(value, str) or value in listed

    def categories(self, name: str) -> tuple[str, ...]:
        values = self.fields[name].iterfind("Value")
        return tuple(each.get("value", "") for each in values if each.get("property", "valid") == "valid")


def _check_elements(root: Element) -> None:
    """Refuses unknown elements, because pypmml would silently skip them and score what is left."""
    parents = [root]
    for parent in parents:
        for child in parent:
            if child.tag not in ELEMENTS:
                raise SetupError(
                    f"its <{parent.tag}> has a <{child.tag[:60]}>, which PMML 4.4 does not define"
                )
            if child.tag != "Extension" and (parent.tag, child.tag) != ("InlineTable", "row"):
                parents.append(child)


def _is_within(value: float, interval: Element) -> bool:
    left, right = float(interval.get("leftMargin", "-inf")), float(interval.get("rightMargin", "inf"))
    closure = interval.get("closure", "closedClosed")
    is_on_an_end = (value == left and closure.startswith("closed")) or (
        value == right and closure.endswith("Closed")
    )
    return is_on_an_end or left < value < right


def _refuse_doctype(*declaration: object) -> NoReturn:
    raise SetupError("it has a DOCTYPE, whose entities could read other files; PMML needs none, so remove it")


def _parse(path: Path) -> Element:
    builder, parser = TreeBuilder(), expat.ParserCreate(namespace_separator=" ")
    parser.StartDoctypeDeclHandler = _refuse_doctype
    parser.StartElementHandler = lambda tag, attributes: builder.start(tag.rpartition(" ")[2], attributes)
    parser.EndElementHandler = lambda tag: builder.end(tag.rpartition(" ")[2])
    try:
        with path.open("rb") as file:
            parser.ParseFile(file)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise SetupError(f"it is not valid XML: {error}") from None
    return builder.close()
