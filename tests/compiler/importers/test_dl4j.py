"""DL4J zips. The samples carry DL4J's own answers; the made-up networks are checked against NumPy."""

import shutil
import struct
import zipfile

import dl4j_networks as dl4j
import numpy as np
import onnxruntime
import pytest
from dl4j_networks import (
    ACTIVATIONS,
    activation,
    batch_norm,
    bidirectional,
    convolution,
    dense,
    depthwise,
    lstm,
    noise,
    plain,
    pooling,
    preprocessor,
    separable,
    sequential,
    simple_rnn,
    through,
    vertex,
    window,
)
from support import SHARED, error_line, library, message_of, need, serve

from haizen.artifacts.locate import locate
from haizen.compiler.importers.detect import find_recipe
from haizen.core.errors import BadInput, SetupError
from haizen.modalities.tensor.nd4j import read_nd4j, write_nd4j

SAMPLES = SHARED / "data/formats/dl4j"
ROWS, SEQUENCES, PICTURES = noise(4, 3), noise(2, 3, 7), noise(2, 3, 9, 8)


def sample(name):
    need((SAMPLES / name).is_file(), f"{name} is not in shared/data")
    return SAMPLES / name


def imported(path, shapes=()):
    return find_recipe(locate(str(path))).convert(shapes)


@pytest.fixture
def load(tmp_path):
    def session_of(network, shapes=(), **members):
        model = imported(dl4j.save(tmp_path / "model.zip", *network, **members), shapes).graph
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    return session_of


def output(session, x):
    return session.run(None, {"input": x})[0]


def assert_close(actual, expected, tolerance=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def served(server, x):
    (answer,) = server.answer(json={"inputs": x.tolist()})["outputs"].values()
    return answer


@pytest.mark.parametrize("name", ["SyntheticCNN", "SyntheticBidirectionalRNNGraph"])
def test_a_sample_gives_dl4js_answers(name):
    x, y = (read_nd4j(sample(f"100b6/{name}_{part}_100b6.bin").read_bytes()) for part in ("Input", "Output"))
    with serve(sample(f"100b6/{name}_100b6.bin")) as server:
        assert_close(served(server, x), y, 1e-6)
        assert_close(served(server, x[2:3]), y[2:3], 1e-6)


def test_the_moon_sample_gives_dl4js_answers_from_its_folder():
    x = np.loadtxt(sample("MLPMoon/moon_data_eval_first10.csv"), delimiter=",")[:, 1:]
    with serve(SAMPLES / "MLPMoon") as server:
        assert_close(served(server, x), read_nd4j(sample("MLPMoon/output_1_0.bin").read_bytes()), 1e-6)
        assert_close(served(server, x[:1]), read_nd4j(sample("MLPMoon/output_0_0.bin").read_bytes()), 1e-6)
        assert "[?, 2]" in message_of(server.post(json={"inputs": [[1, 2, 3]]}), 400)


def test_a_served_network_with_biases_takes_any_length_and_no_other_picture(tmp_path):
    eyes = [
        convolution(1, 2, window((3, 3), mode="Same")),
        batch_norm(2, useLogStd=True),
        pooling("MAX", window((2, 2), (2, 2))),
    ]
    memory, head = lstm(3, 4, "GravesLSTM"), dense(16, 3, "Softmax", "OutputLayer")
    vertices = {
        "conv": (eyes[0], "picture"),
        "norm": (eyes[1], "conv"),
        "pool": (eyes[2], "norm"),
        "flat": (
            vertex("PreprocessorVertex", preProcessor=preprocessor("CnnToFeedForward", (2, 2, 3))),
            "pool",
        ),
        "lstm": (memory, "series"),
        "last": (vertex("LastTimeStepVertex", maskArrayInputName="series"), "lstm"),
        "both": (vertex("MergeVertex"), "flat", "last"),
        "out": (head, "both"),
    }
    path = dl4j.save(
        tmp_path / "trained", *dl4j.graph(["picture", "series"], vertices, ["out"], list(vertices))
    )
    with serve(path) as server:
        for batch, length in ((1, 1), (3, 11)):
            picture, series = noise(batch, 1, 4, 6), noise(batch, 3, length)
            features = np.hstack([through(eyes, picture).reshape(batch, -1), memory.forward(series)[..., -1]])
            inputs = {"picture": picture.tolist(), "series": series.tolist()}
            assert_close(server.answer(json={"inputs": inputs})["outputs"]["out"], head.forward(features))
        turned = server.post(json={"inputs": inputs | {"picture": picture.swapaxes(2, 3).tolist()}})
        assert "[?, 1, 4, 6]" in message_of(turned, 400)
        assert "Pictures of 4 to 5 by 6 to 7 fit 'picture'. It takes 4 by 6" in server.log


WINDOWS = [
    window((3, 2)),
    window((3, 2), (2, 3), (1, 1)),
    window((3, 2), (2, 2), (1, 1), mode="Strict"),
    window((2, 3), mode="Same"),
    window((4, 3), (2, 2), (1, 1), mode="Same"),
    window((1, 1), (2, 2), mode="Same"),
]
DILATED = [window((3, 2), (2, 1), (1, 0), (2, 3)), window((2, 3), dilation=(3, 2), mode="Same")]
NARROW = [window((3, 1), (2, 1), (1, 0)), window((2, 1), (2, 1), mode="Same")]
RECURRENT_ACTIVATIONS = list(ACTIVATIONS)[:9]
JOINS = {
    "CONCAT": lambda *both: np.hstack(both),
    "ADD": np.add,
    "MUL": np.multiply,
    "AVERAGE": lambda x, y: (x + y) / 2,
}
REDUCTIONS = {
    "MAX": np.max,
    "AVG": np.mean,
    "SUM": np.sum,
    "PNORM": lambda x, axes: np.cbrt((abs(x) ** 3).sum(axes)),
}
_inner = lstm(3, 4)
LAYERS = [
    *[(dense(3, 5, name), ROWS * 8) for name in ACTIVATIONS],
    (dense(3, 5, has_bias=False), ROWS),
    (dense(3, 5, "Softmax", "RnnOutputLayer"), SEQUENCES),
    (plain("CnnLossLayer", ACTIVATIONS["Softmax"], activationFn=activation("Softmax")), PICTURES),
    (plain("RnnLossLayer", ACTIVATIONS["Softmax"], activationFn=activation("Softmax")), SEQUENCES),
    (plain("LossLayer", np.tanh, activationFn=activation("TanH")), ROWS),
    (
        plain(
            "ActivationLayer", lambda x: np.maximum(x, x / 4), activationFn=activation("LReLU", alpha=0.25)
        ),
        ROWS,
    ),
    (plain("DropoutLayer", lambda x: x, activationFn=activation("Sigmoid"), idropout={"p": 0.5}), ROWS),
    *[(convolution(3, 4, each), PICTURES) for each in WINDOWS + DILATED],
    (convolution(3, 4, WINDOWS[0], has_bias=False), PICTURES),
    *[(depthwise(3, 2, each), PICTURES) for each in (WINDOWS[1], WINDOWS[4], DILATED[0])],
    *[(separable(3, 2, 5, each), PICTURES) for each in (WINDOWS[1], WINDOWS[4], DILATED[0])],
    *[(convolution(3, 4, each, "Convolution1DLayer"), SEQUENCES) for each in NARROW],
    (
        convolution(3, 4, window((3, 1), (2, 1), dilation=(2, 1), mode="Causal"), "Convolution1DLayer"),
        SEQUENCES,
    ),
    *[(pooling("MAX", each), PICTURES - 3) for each in WINDOWS + DILATED[:1]],
    *[(pooling("AVG", each), PICTURES) for each in WINDOWS],
    *[(pooling("AVG", each, avgPoolIncludePadInDivisor=False), PICTURES) for each in WINDOWS],
    *[(pooling(how, each, "Subsampling1DLayer"), SEQUENCES) for each in NARROW for how in ("MAX", "AVG")],
    *[
        (
            plain(
                "GlobalPoolingLayer",
                lambda x, f=reduce: f(x, tuple(range(2, x.ndim))),
                poolingType=how,
                pnorm=3,
            ),
            x,
        )
        for how, reduce in REDUCTIONS.items()
        for x in (SEQUENCES, PICTURES)
    ],
    (
        plain(
            "GlobalPoolingLayer",
            lambda x: x.max(2, keepdims=True),
            poolingType="MAX",
            collapseDimensions=False,
        ),
        SEQUENCES,
    ),
    (
        plain(
            "ZeroPaddingLayer", lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (3, 0)]), padding=[1, 2, 3, 0]
        ),
        PICTURES,
    ),
    (plain("ZeroPadding1DLayer", lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2)]), padding=[1, 2]), SEQUENCES),
    (plain("Cropping2D", lambda x: x[:, :, 1:-2, 3:], cropping=[1, 2, 3, 0]), PICTURES),
    (plain("Cropping1D", lambda x: x[:, :, 2:-1], cropping=[2, 1]), SEQUENCES),
    (plain("Upsampling2D", lambda x: x.repeat(2, 2).repeat(7, 3), size=[2, 7]), PICTURES),
    *[(batch_norm(3, useLogStd=form), x) for form in (False, True) for x in (ROWS, SEQUENCES, PICTURES)],
    (batch_norm(3, lockGammaBeta=True, gamma=1.0, beta=0.0), ROWS),
    *[
        (lstm(3, 4, kind, name), SEQUENCES)
        for kind in ("LSTM", "GravesLSTM")
        for name in RECURRENT_ACTIVATIONS
    ],
    (lstm(3, 4, act="LReLU", gate="HardSigmoid").but(rnnDataFormat="NCW"), SEQUENCES),
    *[(simple_rnn(3, 4, name), SEQUENCES) for name in RECURRENT_ACTIVATIONS],
    *[
        (bidirectional(lstm(3, 4, "GravesLSTM"), lstm(3, 4, "GravesLSTM"), *each), SEQUENCES)
        for each in JOINS.items()
    ],
    (bidirectional(simple_rnn(3, 4), simple_rnn(3, 4), "ADD", np.add), SEQUENCES),
    (_inner._replace(config=dl4j.of_class("FrozenLayer", layer=_inner.config)), SEQUENCES),
    (
        dl4j.Layer(
            dl4j.of_class("LastTimeStep", underlying=_inner.config),
            _inner.stored,
            lambda x: _inner.forward(x)[..., -1],
        ),
        SEQUENCES,
    ),
]


@pytest.mark.parametrize(
    ("layer", "x"), LAYERS, ids=[layer.config["@class"].rpartition(".")[2] for layer, _ in LAYERS]
)
def test_a_layer_with_random_weights_and_biases(load, layer, x):
    session = load(sequential([layer]), [{"input": x.shape}])
    assert_close(output(session, x), layer.forward(x.astype(np.float64)))


def test_a_flat_picture_may_also_come_whole(load):
    layers, x = [convolution(3, 2, window((3, 3))), dense(84, 2)], PICTURES
    between = {
        "0": preprocessor("FeedForwardToCnn", (3, 9, 8)),
        "1": preprocessor("CnnToFeedForward", (2, 7, 6)),
    }
    expected = layers[1].forward(layers[0].forward(x).reshape(2, -1))
    assert_close(output(load(sequential(layers, between)), x.reshape(2, -1)), expected)
    assert_close(output(load(sequential(layers, between), [{"input": x.shape}]), x), expected)


def test_a_picture_must_leave_what_is_flattened(load):
    layers = [
        plain("ZeroPaddingLayer", padding=[1, 2, 0, 0]),
        convolution(3, 2, window((3, 3), (2, 2), mode="Same")),
        plain("Upsampling2D", size=[1, 2]),
        plain("Cropping2D", cropping=[0, 0, 1, 1]),
        pooling("MAX", window((2, 2), (2, 2), mode="Strict")),
        dense(12, 2),
    ]
    network = sequential(layers, {"5": preprocessor("CnnToFeedForward", (2, 2, 3))})
    assert load(network).get_inputs()[0].shape == ["batch", 3, 4, 8]
    with pytest.raises(SetupError, match="takes pictures of 4 to 5 by 7 to 8"):
        load(network, [{"input": (1, 3, 6, 8)}])
    session = load(network, [{"input": (1, 3, 5, 7)}, {"input": (1, 3, 4, 8)}])
    assert output(session, noise(2, 3, 5, 7)).shape == (2, 2)
    with pytest.raises(Exception, match=r"a size that leaves \[2, 2, 3\] to flatten"):
        output(session, noise(2, 3, 9, 6))  # It leaves [2, 3, 2], which is as many values.


def test_dense_layers_and_convolutions_run_on_every_step_of_a_sequence(load):
    layers = [
        convolution(2, 3, window((2, 2))),
        lstm(6, 4),
        dense(4, 5),
        dense(5, 2, "Softmax", "RnnOutputLayer"),
    ]
    kinds = [("RnnToCnn", (2, 2, 3)), ("CnnToRnn", (3, 1, 2)), ("RnnToFeedForward",), ("FeedForwardToRnn",)]
    session = load(sequential(layers, {str(at): preprocessor(*kind) for at, kind in enumerate(kinds)}))
    for batch, length in ((3, 5), (1, 2)):
        x = noise(batch, 12, length)
        frames = [
            layers[0].forward(x[..., time].reshape(-1, 2, 2, 3)).reshape(batch, 6) for time in range(length)
        ]
        assert_close(output(session, x), through(layers[1:], np.stack(frames, 2)))


def test_strict_mode_refuses_a_size_that_the_strides_do_not_fit(load):
    network = sequential([convolution(3, 2, window((3, 2), (2, 2), mode="Strict"))])
    with pytest.raises(SetupError, match="only some sizes of picture fit 'input'; give --input-shapes"):
        load(network)
    session = load(network, [{"input": PICTURES.shape}])
    assert output(session, PICTURES).shape == (2, 2, 4, 4)
    with pytest.raises(Exception, match="in Strict mode, the strides must fit"):
        output(session, PICTURES[:, :, :8])


VERTICES = [
    vertex("MergeVertex", lambda *all: np.hstack(all), mergeAxis=1, modified=False),
    vertex("ElementWiseVertex", lambda x, y, z: x + y + z, op="Add"),
    vertex("ElementWiseVertex", lambda x, y, z: x * y * z, op="Product"),
    vertex("ElementWiseVertex", lambda x, y, z: (x + y + z) / 3, op="Average"),
    vertex("ElementWiseVertex", lambda x, y, z: np.max([x, y, z], 0), op="Max"),
]


@pytest.mark.parametrize("join", VERTICES)
def test_a_graphs_weights_follow_its_stored_order(load, join):
    a, b, c = dense(3, 3), dense(3, 3), dense(3, 3)
    vertices = {
        "a": (a, "x"), "b": (b, "y"), "c": (c, "a"), "join": (join, "c", "b", "a"),
        "less": (vertex("ElementWiseVertex", op="Subtract"), "b", "a"),
        "some": (vertex("SubsetVertex", **{"from": 1, "to": 2}), "less"),
        "scaled": (vertex("ScaleVertex", scaleFactor=3.0), "some"),
        "shifted": (vertex("ShiftVertex", shiftFactor=0.5), "scaled"),
    }  # fmt: skip
    session = load(
        dl4j.graph(["x", "y"], vertices, ["shifted", "join"], ["b", "a", "c", *list(vertices)[3:]])
    )
    shifted, joined = session.run(None, {"x": ROWS, "y": ROWS[::-1].copy()})
    of_a, of_b = a.forward(ROWS), b.forward(ROWS[::-1])
    assert_close(joined, join.forward(c.forward(of_a), of_b, of_a))
    assert_close(shifted, (of_b - of_a)[:, 1:] * 3 + 0.5)


def test_with_no_stored_order_a_tie_falls_as_in_javas_hash_set(load):
    """The input's readers have the indexes 1 and 16, and a set of 16 buckets lists 16 first."""
    chain = [dense(3, 3) for _ in range(15)]
    vertices = {f"n{at}": (layer, f"n{at - 1}" if at else "input") for at, layer in enumerate(chain)}
    vertices |= {"side": (side := dense(3, 3), "input"), "out": (vertex("MergeVertex"), "n14", "side")}
    order = ["side", *(f"n{at}" for at in range(15)), "out"]
    session = load(dl4j.graph(["input"], vertices, ["out"], order, stores_order=False))
    assert_close(output(session, ROWS), np.hstack([through(chain, ROWS), side.forward(ROWS)]))


def old_array(values, shape):
    """As versions before 1.0 wrote one: 32-bit counts and sizes."""
    layout = [len(shape), *shape, 1, shape[0], 0, 1, ord("f")]
    head = b"\0\x07JAVACPP" + struct.pack(f">i5s{len(layout)}i", len(layout), b"\0\x03INT", *layout)
    return head + b"\0\x07JAVACPP" + struct.pack(f">i8s{len(values)}d", len(values), b"\0\x06DOUBLE", *values)


def test_the_format_of_version_0_8(load, tmp_path):
    layers = [convolution(3, 2, window((3, 3))), dense(84, 2, "Softmax")]
    config, row = sequential(
        layers, {"1": {"cnnToFeedForward": {"numChannels": 2, "inputHeight": 7, "inputWidth": 6}}}
    )
    for conf, kind, name in zip(config["confs"], ("convolution", "output"), ("TanH", "Softmax"), strict=True):
        training = {"updater": "ADAM", "learningRate": 0.1, "l2": 0.0, "dropOut": 0.5, "weightInit": "XAVIER"}
        options = {key: value for key, value in conf["layer"].items() if key not in ("@class", "hasBias")}
        conf["layer"] = {kind: options | training | {"activationFn": {name: {}}}}
    session = load((config, old_array(row.ravel(), row.shape)))
    assert_close(output(session, PICTURES), layers[1].forward(layers[0].forward(PICTURES).reshape(2, -1)))
    assert imported(tmp_path / "model.zip").notes == ("The weights are float64, and are served in float32.",)


def normalizer(kind, head, *arrays):
    start = b"\0\x0aNORMALIZER" + struct.pack(">iH", 1, len(kind)) + kind.encode()
    return start + head + b"".join(write_nd4j(np.float32([each])) for each in arrays)


LOW, HIGH = np.array([1, -2, 3]), np.array([2, 4, 9])


@pytest.mark.parametrize(
    ("stored", "before", "after"),
    [
        (normalizer("STANDARDIZE", b"\0", LOW, HIGH), lambda x: (x - LOW) / HIGH, lambda y: y),
        (
            normalizer("STANDARDIZE", b"\1", LOW, HIGH, HIGH, [3, 2, 1]),
            lambda x: (x - LOW) / HIGH,
            lambda y: y * [3, 2, 1] + HIGH,
        ),
        (
            normalizer("MIN_MAX", struct.pack(">?dd", True, -1, 1), LOW, HIGH, [0, 0, 1], HIGH),
            lambda x: (x - LOW) / (HIGH - LOW) * 2 - 1,
            lambda y: (y + 1) / 2 * [2, 4, 8] + [0, 0, 1],
        ),
        (normalizer("IMAGE_MIN_MAX", struct.pack(">3d", -1, 1, 255)), lambda x: x / 127.5 - 1, lambda y: y),
        (
            normalizer("STANDARDIZE", b"\1", LOW, [2, 1e-5, 0], HIGH, [1e-5, 0, 3]),
            lambda x: (x - LOW) / [2, 1, 1],
            lambda y: y * [1, 1, 3] + HIGH,
        ),
    ],
    ids=["standard", "standard with labels", "min-max with labels", "image", "constant columns"],
)
def test_a_normalizer_becomes_part_of_the_graph(load, tmp_path, stored, before, after):
    for layer, x in ((dense(3, 3), ROWS), (lstm(3, 3), SEQUENCES)):
        expected = after(layer.forward(before(x.swapaxes(1, -1)).swapaxes(1, -1)).swapaxes(1, -1))
        assert_close(output(load(sequential([layer]), normalizer=stored), x), expected.swapaxes(1, -1))
    assert "send raw features" in imported(tmp_path / "model.zip").notes[0]


def test_a_network_of_doubles_keeps_epoch_seconds_apart(load):
    layer, mean = dense(3, 3), np.array([1.7e9, 0, 0])
    config, row = sequential([layer])
    stored = normalizer("STANDARDIZE", b"\0") + write_nd4j(mean[None]) + write_nd4j(np.full((1, 3), 20.0))
    session, x = (
        load((config, row.astype(np.float64)), normalizer=stored),
        np.add(mean, [[7, 1, 2], [-31, 4, 0]]),
    )
    assert_close(session.run(None, {"input": x})[0], layer.forward((x - mean) / 20))


DENSE, CONV = dense(3, 2), convolution(3, 2, window((3, 3)))
CONFIG, ROW = sequential([DENSE])


def alone(layer, **options):
    return sequential([layer.but(**options)])


def two_vertices(second, *reads):
    return dl4j.graph(["input"], {"a": (DENSE, "input"), "b": (second, *reads)}, ["b"], ["a", "b"], False)


REFUSED = {
    "layer LocalResponseNormalization (at layer 1)": sequential([CONV, plain("LocalResponseNormalization")]),
    "layer com.example.DenseLayer (a custom class)": alone(DENSE, **{"@class": "com.example.DenseLayer"}),
    "layer EmbeddingLayer": alone(plain("FrozenLayer", layer=plain("EmbeddingLayer").config)),
    "LastTimeStep inside Bidirectional": alone(
        plain("Bidirectional", fwd=plain("LastTimeStep", underlying=_inner.config).config)
    ),
    "activation RationalTanh": alone(DENSE, activationFn=activation("RationalTanh")),
    "activation Swish in LSTM": alone(_inner, activationFn=activation("Swish")),
    "ReLU with max=6.0": alone(DENSE, activationFn=activation("ReLU", max=6.0, threshold=None)),
    "Softmax in ConvolutionLayer": alone(CONV, activationFn=activation("Softmax")),
    "before 0.7.2": alone(DENSE, activationFn=None, activationFunction="relu"),
    "DenseLayer with hasLayerNorm=true": alone(DENSE, hasLayerNorm=True),
    "DenseLayer with fromTheFuture=1": alone(DENSE, fromTheFuture=1),
    "cnn2dDataFormat='NHWC'": alone(CONV, cnn2dDataFormat="NHWC"),
    "rnnDataFormat='NWC'": alone(_inner, rnnDataFormat="NWC"),
    "convolutionMode='Causal'": alone(CONV, convolutionMode="Causal"),
    "stride=[4, 1], the kernel [3, 3]": alone(CONV, convolutionMode="Same", stride=[4, 1]),
    "poolingType='PNORM'": alone(pooling("PNORM", WINDOWS[0])),
    "dilation=[2, 3] and poolingType=AVG": alone(pooling("AVG", DILATED[0])),
    "poolingDimensions=[1]": sequential([_inner, plain("GlobalPoolingLayer", poolingDimensions=[1])]),
    "gamma=2.0": sequential([DENSE, batch_norm(2, lockGammaBeta=True, gamma=2.0)]),
    "preprocessor ComposableInputPreProcessor": sequential([DENSE], {"0": preprocessor("ComposableInput")}),
    "vertex StackVertex (at b)": two_vertices(vertex("StackVertex"), "a"),
    "MergeVertex with mergeAxis=3": two_vertices(vertex("MergeVertex", mergeAxis=3), "a"),
    "'b' is in a cycle": two_vertices(vertex("MergeVertex"), "a", "b"),
    "the vertex 'c', which it does not define": two_vertices(DENSE, "c"),
    "DenseLayer takes [batch, features], but gets [batch, channels": sequential([CONV, DENSE]),
    "sizes of its layers do not fit": sequential([DENSE, DENSE]),
    "give --input-shapes": alone(batch_norm(3)),
    "has 9 parameters, but the layers need 8": (CONFIG, noise(1, 9)),
    "has 7 parameters, but the layers need more": (CONFIG, noise(1, 7)),
    "need more: 6,000,000,000 so far": alone(DENSE, nout=2_000_000_000),
    "nin of DenseLayer must be a whole number from 1, not -3": alone(DENSE, nin=-3),
    "kernelSize of ConvolutionLayer must be 2 whole numbers": alone(CONV, kernelSize=[3]),
    "must be one row of floats": (CONFIG, noise(2, 4)),
    "coefficients.bin: the ND4J array is cut short": (CONFIG, write_nd4j(ROW)[:-3]),
    "configuration.json: not valid JSON": ('{"confs": [', ROW),
    "describes no network": ({"confs": []}, ROW),
    "configuration.json is corrupt or not DL4J's": ({"confs": [7]}, ROW),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_reproduced_is_refused_by_name(load, cause):
    with pytest.raises(SetupError) as refusal:
        load(REFUSED[cause])
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"normalizer": normalizer("MULTI_HYBRID", b"")}, "DL4J's normalizer MULTI_HYBRID"),
        ({"normalizer": normalizer("STANDARDIZE", b"\0", LOW)}, "normalizer.bin: expected an ND4J array"),
        (
            {"normalizer": normalizer("STANDARDIZE", b"\0", [0], [1])},
            "fitted to 1 features, but the input has 3",
        ),
        ({"normalizer": b"\xac\xed\0\5"}, "does not start as NormalizerSerializer"),
        ({"preprocessor": b"\xac\xed\0\5"}, "preprocessor.bin, which is a serialised Java object"),
        ({"normalizer": bytes(40 << 20)}, "as a zip bomb does"),
    ],
)
def test_a_member_that_is_not_reproduced_is_refused(load, members, cause):
    with pytest.raises(SetupError, match=cause):
        load((CONFIG, ROW), **members)


def test_a_damaged_zip_is_called_so(tmp_path):
    whole = dl4j.save(path := tmp_path / "model.zip", CONFIG, ROW).read_bytes()
    for damaged in (whole[:-30], whole[:60] + bytes(20) + whole[80:]):
        path.write_bytes(damaged)
        with pytest.raises(SetupError, match="corrupt"):
            imported(path)


def test_a_folder_with_two_networks_asks_for_one(tmp_path):
    shutil.copy(dl4j.save(tmp_path / "best.zip", CONFIG, ROW), tmp_path / "latest.bin")
    with pytest.raises(SetupError, match=r"give one of: best\.zip, latest\.bin"):
        imported(tmp_path)


def test_samediff_is_refused_by_name(tmp_path):
    flatbuffers = library("flatbuffers")
    builder = flatbuffers.Builder()
    vectors = [builder.CreateByteVector(b"") for _ in range(3)]
    builder.StartObject(6)
    settings = builder.EndObject()
    builder.StartObject(9)  # FlatGraph: id, variables, nodes, outputs, configuration and four more.
    for field, offset in enumerate([*vectors, settings], start=1):
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    builder.Finish(builder.EndObject())
    (tmp_path / "flat").mkdir()
    (tmp_path / "flat/model.zip").write_bytes(builder.Output())
    with zipfile.ZipFile(tmp_path / "zipped.bin", "w") as archive:
        archive.writestr("samediff.fb", bytes(builder.Output()))
    assert "model.zip is a SameDiff graph" in error_line("serve", tmp_path / "flat/model.zip")
    for name in ("flat", "zipped.bin"):
        with pytest.raises(SetupError, match=f"{name} is a SameDiff graph"):
            imported(tmp_path / name)


def test_an_nd4j_array_is_written_as_nd4j_writes_it():
    stored = sample("100b6/SyntheticCNN_Output_100b6.bin").read_bytes()
    assert write_nd4j(read_nd4j(stored)) == stored


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", ">f8"]
)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 4)])
def test_an_nd4j_array_comes_back(dtype, shape):
    array = np.asarray(noise(*shape).T * 9).astype(dtype)
    back = read_nd4j(write_nd4j(array))
    assert back.dtype.name == array.dtype.name
    assert back.tolist() == array.tolist()


def test_an_nd4j_array_in_fortran_order():
    assert read_nd4j(old_array(range(6), (2, 3))).tolist() == [[0, 2, 4], [1, 3, 5]]


def with_number(position, number):
    """In a [4, 3] array, position -1 is the shape buffer's count, and its numbers start at 0."""
    data, start = write_nd4j(ROWS), 32 + 8 * position if position >= 0 else 18
    return data[:start] + struct.pack(">q", number) + data[start + 8 :]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "expected an ND4J array"), (b"\x93NUMPY", "expected an ND4J array"),
        (write_nd4j(ROWS)[:-1], "cut short"), (write_nd4j(ROWS) + b"xy", "2 more bytes"),
        (with_number(-1, 2**60), "cut short"), (with_number(-1, -1), "cut short"),
        (with_number(0, 2**40), "shape is corrupt"), (with_number(1, 2**62), "impossible shape"),
        (with_number(1, -4), "impossible shape"), (with_number(1, 5), "holds 12 values"),
        (with_number(3, 2**50), "strides"), (write_nd4j(ROWS).replace(b"\5FLOAT", b"\4UTF8"), "'UTF8'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_nd4j_array_is_bad_input(data, cause):
    with pytest.raises(BadInput, match=cause):
        read_nd4j(data)
