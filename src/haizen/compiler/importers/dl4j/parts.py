"""One object of configuration.json: a layer, a vertex, a preprocessor or an activation."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from haizen.core.errors import SetupError
from haizen.serialization.text import preview

Entry = TypeVar("Entry")

_OWN_PACKAGES = ("org.deeplearning4j.", "org.nd4j.")
# Before 1.0, an object was wrapped in a short name. The last four are subclasses that add nothing.
_OTHER_NAMES = {
    "dense": "DenseLayer", "output": "OutputLayer", "rnnoutput": "RnnOutputLayer", "loss": "LossLayer",
    "convolution": "ConvolutionLayer", "convolution1d": "Convolution1DLayer", "gravesLSTM": "GravesLSTM",
    "subsampling": "SubsamplingLayer", "subsampling1d": "Subsampling1DLayer", "dropout": "DropoutLayer",
    "batchNormalization": "BatchNormalization", "activation": "ActivationLayer",
    "GlobalPooling": "GlobalPoolingLayer", "zeroPadding": "ZeroPaddingLayer",
    "Convolution2D": "ConvolutionLayer", "Convolution1D": "Convolution1DLayer",
    "Pooling2D": "SubsamplingLayer", "Pooling1D": "Subsampling1DLayer",
}  # fmt: skip
# Options that only training or the choice of a backend reads.
_NO_EFFECT = re.compile(
    r"@class|layerName|dataType|modified|defaultValueOverriden|outputVertex|helperAllowFallback|cudnn\w+"
    r"|(bias|gain|forgetGateBias)Init|weightInit\w*|dist(Recurrent)?|(i|bias)?updater|(bias)?learningRate\w*"
    r"|regularization(Bias)?|(bias)?l[12](Bias)?|constraints|gradientNormalization\w*|i?dropOut|weightNoise"
    r"|momentum\w*|adam\w+|rho|rmsDecay|epsilon|decay|minibatch|lossFn|lossFunction|customLossFunction|pretrain",
    re.IGNORECASE,
)
# Options that layers inherit, and that the layers which do not read them ignore in DL4J too.
_INHERITED = ("nin", "nout", "activationFn", "eps", "pnorm", "gamma", "beta", "avgPoolIncludePadInDivisor")
_CHANNELS_FIRST = ("NCHW", "NCW")


class Part:
    """A configuration object that records which options are read, so that any other can be refused."""

    def __init__(self, stored: Any, role: str) -> None:
        if isinstance(stored, dict) and isinstance(path := stored.get("@class"), str):
            kind = path.rpartition(".")[2] if path.startswith(_OWN_PACKAGES) else f"{path} (a custom class)"
        elif isinstance(stored, dict) and len(stored) == 1 and isinstance(next(iter(stored.values())), dict):
            ((kind, stored),) = stored.items()
        else:
            raise SetupError(f"expected a {role} with its class, got {preview(stored)}")
        self.kind, self.role = _OTHER_NAMES.get(kind, kind), role
        if role == "activation":
            self.kind = kind.removeprefix("Activation")
        elif role == "preprocessor" and kind[:1].islower() and "." not in kind:
            self.kind = f"{kind[0].upper()}{kind[1:]}PreProcessor"
        self._options: dict[str, Any] = stored
        self._read = set(_INHERITED)

    def entry_in(self, table: Mapping[str, Entry]) -> Entry:
        if self.kind not in table:
            raise SetupError(f"haizen does not support DL4J's {self.role} {self.kind[:160]}")
        return table[self.kind]

    def refusal(self, key: str, beside: str = "") -> SetupError:
        value = self._options.get(key)
        shown = value if isinstance(value, list) and len(value) < 7 else preview(value)
        return SetupError(f"haizen does not support DL4J's {self.kind} with {key[:60]}={shown}{beside}")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self._options.get(key) is None else self._options[key]

    def has(self, key: str) -> bool:
        return self._options.get(key) is not None

    def part(self, key: str, role: str) -> "Part":
        return Part(self.get(key), role)

    def one_of(self, key: str, *allowed: Any) -> Any:
        """Returns an option, which must be one of `allowed`. The first of those is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise self.refusal(key)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not abs(value) < math.inf:
            raise self._fault(key, "a number")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value < 2**31:
            raise self._fault(key, f"a whole number from {least}")
        return value

    def sizes(self, key: str, count: int, default: int | None = None, least: int = 1) -> list[int]:
        """Returns the first `count` sizes of a list option.

        A one-dimensional layer may store a spare second one.
        """
        values = self.get(key, [default] * count)
        is_valid = isinstance(values, list) and count <= len(values) <= max(count, 2)
        if not is_valid or not all(type(each) is int and least <= each <= 2**16 for each in values):
            raise self._fault(key, f"{count} whole numbers from {least} to {2**16}")
        return list(values[:count])

    def refuse_the_rest(self) -> None:
        for key, value in self._options.items():
            is_usual_format = key.lower().endswith("format") and value in _CHANNELS_FIRST
            if (
                value is not None
                and key not in self._read
                and not is_usual_format
                and not _NO_EFFECT.fullmatch(key)
            ):
                raise self.refusal(key)

    def _fault(self, key: str, expected: str) -> SetupError:
        return SetupError(f"{key} of {self.kind} must be {expected}, not {str(self._options.get(key))[:40]}")
