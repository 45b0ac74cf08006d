"""The graphs of BERT, DistilBERT, RoBERTa and MPNet, with their heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from haizen.compiler.importers.encoders.architecture import NO_HEAD, Architecture
from haizen.compiler.importers.encoders.builder import Builder, Output
from haizen.compiler.importers.encoders.checkpoint import Checkpoint
from haizen.compiler.importers.encoders.text_weights import CLASSIFIERS, LANGUAGE_HEADS, LAYERS

_INT64, _BOOL = onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_TOKENS = ("batch", "tokens")
_WORDS = "embeddings.word_embeddings.weight"
_MPNET_PAD = 1  # transformers' MPNet counts its positions from this, whatever its config says.
_MPNET_REACH = 128  # Tokens that are further apart than this share one bias.


@dataclass(frozen=True)
class _Tokens:
    """The tensors that the encoder reads."""

    ids: str
    types: str | None  # None if every token is of type 0.
    positions: str  # Indices into the table of positions.
    visible: str | None  # True where a token may be attended to, as [rows, 1, 1, tokens]. None if all may.
    firsts: str  # A list that holds the place of a row's first token.


def has_token_types(architecture: Architecture) -> bool:
    return architecture.family.layout in ("bert", "roberta")


def _first_position(architecture: Architecture) -> int:
    """Returns the position of a text's first token. RoBERTa and MPNet count on from their padding's id."""
    pads = {"roberta": architecture.settings.pad_token_id, "mpnet": _MPNET_PAD}
    pad = pads.get(architecture.family.layout)
    return 0 if pad is None else pad + 1


def padded_graph(
    architecture: Architecture, weights: Checkpoint, inputs: Sequence[str], outputs: int | None = None
) -> onnx.ModelProto:
    """Returns the graph with transformers' names for its inputs and outputs, which takes a text a row.

    `inputs` are input_ids, and any of attention_mask and token_type_ids. `outputs` is how many to keep.
    """
    builder = Builder(weights, architecture.settings)
    given = {name: builder.input(name, _INT64, _TOKENS) for name in inputs}
    visible = None
    if mask := given.get("attention_mask"):
        visible = builder.node("Unsqueeze", builder.node("Cast", mask, to=_BOOL), builder.integers([1, 2]))
    positions = _positions(builder, given["input_ids"], _first_position(architecture))
    tokens = _Tokens(
        given["input_ids"], given.get("token_type_ids"), positions, visible, builder.integers([0])
    )
    return builder.finish(_Encoder(builder, architecture, tokens).outputs(outputs))


def _positions(builder: Builder, ids: str, first: int) -> str:
    """Returns the positions that transformers gives padded rows.

    They come from a constant as long as the longest text, so a longer row fails on its shape. An index past
    the table would not do that, since OpenVINO answers it with zeros.
    """
    node, longest = builder.node, builder.settings.max_position_embeddings - first
    base = np.full(longest, first - 1) if first else np.arange(longest)
    length = node("Shape", ids, start=1, end=2)
    positions = node("Slice", builder.integers([base]), builder.integers([0]), length, builder.integers([1]))
    if not first:
        return positions
    is_text = node("Cast", node("Not", node("Equal", ids, builder.integers(first - 1))), to=_INT64)
    return node("Add", node("Mul", node("CumSum", is_text, builder.integers(1)), is_text), positions)


class _Encoder:
    def __init__(self, builder: Builder, architecture: Architecture, tokens: _Tokens) -> None:
        self._builder, self._architecture, self._tokens = builder, architecture, tokens
        self._settings, self._layout = architecture.settings, architecture.family.layout

    def outputs(self, count: int | None) -> dict[str, Output]:
        builder, width, labels = self._builder, self._builder.width, self._settings.num_labels
        head = self._architecture.head
        x = self._layers(self._embeddings(), firsts_only=head == "ForSequenceClassification")
        if head == NO_HEAD:
            outputs = {"last_hidden_state": Output(x, (*_TOKENS, width))}
            if count != 1 and "pooler.dense.weight" in builder.weights and self._layout != "distilbert":
                pooled = builder.linear(builder.as_rows(builder.pick(x, self._tokens.firsts)), "pooler.dense")
                outputs["pooler_output"] = Output(builder.node("Tanh", pooled), ("batch", width))
            return outputs
        if head == "ForSequenceClassification":
            hidden, activation, last = CLASSIFIERS[self._layout]
            x = builder.node(activation.capitalize(), builder.linear(builder.as_rows(x), hidden))
            return {"logits": Output(builder.linear(x, last, (width, labels)), ("batch", labels))}
        if head == "ForTokenClassification":
            logits = builder.linear(x, "classifier", (width, labels))
            return {"logits": Output(logits, (*_TOKENS, labels))}
        if head == "ForQuestionAnswering":
            both = builder.linear(x, "qa_outputs", (width, 2))
            return {
                name: Output(builder.node("Gather", both, builder.integers(index), axis=2), _TOKENS)
                for index, name in enumerate(("start_logits", "end_logits")[:count])
            }
        return {"logits": Output(self._language_head(x), (*_TOKENS, self._settings.vocab_size))}

    def _embeddings(self) -> str:
        builder, settings, tokens, width = self._builder, self._settings, self._tokens, self._builder.width
        words = _WORDS
        if words not in builder.weights and settings.tie_word_embeddings:
            # Of two tied weights, a file may hold either.
            decoder = f"{LANGUAGE_HEADS[self._layout][2]}.weight"
            words = decoder if decoder in builder.weights else words
        table = builder.constant(builder.weights.read(words, settings.vocab_size, width), _WORDS)
        x = builder.node("Gather", table, tokens.ids)
        if has_token_types(self._architecture):
            table = builder.weight("embeddings.token_type_embeddings.weight", settings.type_vocab_size, width)
            x = builder.node("Add", x, builder.node("Gather", table, tokens.types or builder.integers(0)))
        table = builder.weight(
            "embeddings.position_embeddings.weight", settings.max_position_embeddings, width
        )
        x = builder.node("Add", x, builder.node("Gather", table, tokens.positions))
        return builder.norm(x, "embeddings.LayerNorm")

    def _layers(self, x: str, firsts_only: bool) -> str:
        """With `firsts_only`, the last layer computes and returns only each text's first token."""
        builder, names, count = self._builder, LAYERS[self._layout], self._settings.num_hidden_layers
        bias, firsts = self._attention_bias(), self._tokens.firsts
        for number in range(count):
            layer, asking = f"{names.stack}.{number}.", x
            if firsts_only and number == count - 1:
                asking = builder.pick(x, firsts)
                bias = bias and builder.node("Gather", bias, firsts, axis=2)
            gathered = builder.attention(asking, x, [layer + name for name in names.projections], bias)
            x = builder.node("Add", builder.linear(gathered, layer + names.mix), asking)
            x = builder.norm(x, layer + names.first_norm)
            fed = builder.feed_forward(
                x, layer + names.up, layer + names.down, self._settings.intermediate_size
            )
            x = builder.norm(builder.node("Add", fed, x), layer + names.second_norm)
        return x

    def _attention_bias(self) -> str | None:
        builder, visible = self._builder, self._tokens.visible
        bias = self._distance_bias() if self._layout == "mpnet" else None
        if visible is None:
            return bias
        hidden = builder.number(float(np.finfo(np.float32).min))
        return builder.node("Where", visible, bias or builder.number(0), hidden)

    def _distance_bias(self) -> str:
        """Returns MPNet's bias, [1, heads, tokens, tokens], which depends on how far apart two tokens are."""
        builder, heads = self._builder, self._settings.num_attention_heads
        node, integers = builder.node, builder.integers
        by_bucket = builder.weights.read("encoder.relative_attention_bias.weight", 32, heads)
        buckets = [_bucket(offset) for offset in range(-_MPNET_REACH, _MPNET_REACH + 1)]
        table = builder.constant(by_bucket[buckets].T[None], "encoder.relative_attention_bias.weight")
        length = node("Gather", node("Shape", self._tokens.ids), integers(1))
        places = node("Range", integers(0), length, integers(1))
        offsets = node(
            "Sub", node("Add", places, integers(_MPNET_REACH)), node("Unsqueeze", places, integers([1]))
        )
        return node("Gather", table, node("Clip", offsets, integers(0), integers(2 * _MPNET_REACH)), axis=2)

    def _language_head(self, x: str) -> str:
        builder, settings, size = self._builder, self._settings, self._settings.vocab_size
        hidden, norm, decoder, shared_bias = LANGUAGE_HEADS[self._layout]
        activation = settings.hidden_act if self._layout in ("bert", "distilbert") else "gelu"
        x = builder.norm(builder.activation(builder.linear(x, hidden), activation), norm)
        # As in transformers, a decoder that the file holds is used, even if the config says that it is tied.
        if f"{decoder}.weight" in builder.weights or not settings.tie_word_embeddings:
            matrix = builder.weight(f"{decoder}.weight", size, builder.width)
        else:
            matrix = _WORDS
        is_its_own = f"{decoder}.bias" in builder.weights or not settings.tie_word_embeddings
        bias = builder.weight(f"{decoder}.bias" if is_its_own else shared_bias, size)
        return builder.node(
            "Add", builder.node("MatMul", x, builder.node("Transpose", matrix, perm=[1, 0])), bias
        )


def _bucket(offset: int) -> int:
    """Returns MPNet's bucket for a key that is `offset` tokens after the query.

    Each direction has 16: one for each distance under 8, and then two for each doubling of the distance.
    """
    distance = abs(offset)
    far = min(7 + (distance * distance // 64).bit_length(), 15)
    return 16 * (offset > 0) + (distance if distance < 8 else far)
