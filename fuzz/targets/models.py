"""Models whose formats we read ourselves: DL4J's, MXNet's and PMML's, and their labels and warm-up files."""

import struct
from pathlib import Path

import dl4j_networks as dl4j
import numpy as np
from mxnet_files import Symbol, params
from readers import Reader, as_bytes, from_a_file

from haizen.artifacts.files import ModelFiles
from haizen.compiler.importers.dl4j.formats import is_samediff
from haizen.compiler.importers.dl4j.network import import_dl4j
from haizen.compiler.importers.mxnet import import_mxnet
from haizen.modalities.tensor.nd4j import read_nd4j, write_nd4j
from haizen.protocols.protos import serving
from haizen.protocols.tfserving.front.warm_up import warm_up_requests
from haizen.runtime.rows.pmml_file import PmmlFile
from haizen.serialization.synset import read_synset

_DENSE, _WINDOW = dl4j.dense(2, 2), dl4j.window((2, 2))
_NETWORKS = [
    dl4j.sequential([_DENSE, dl4j.batch_norm(2), dl4j.dense(2, 2, "Softmax", "OutputLayer")]),
    dl4j.sequential(
        [dl4j.convolution(1, 2, _WINDOW), dl4j.pooling("MAX", _WINDOW), dl4j.dense(8, 2)],
        {"2": dl4j.preprocessor("CnnToFeedForward", (2, 2, 2))},
    ),
    dl4j.sequential([dl4j.separable(1, 1, 1, _WINDOW), dl4j.depthwise(1, 2, _WINDOW)]),
    dl4j.sequential([dl4j.lstm(2, 2), dl4j.bidirectional(*[dl4j.simple_rnn(2, 2)] * 2, "ADD", np.add)]),
    dl4j.graph(
        ["x"], {"a": (_DENSE, "x"), "b": (dl4j.vertex("MergeVertex"), "a", "x")}, ["b"], ["a", "b"], False
    ),
]
_NORMALIZER = b"\0\x0aNORMALIZER\0\0\0\x01\0\x0bSTANDARDIZE\0" + write_nd4j(np.ones((1, 2), "f")) * 2


def _dl4j(config: object, coefficients: object, **others: bytes) -> None:
    import_dl4j(dl4j.save(Path("network.zip"), config, coefficients, **others), "network.zip", [])


def _configuration_of(config: object, row: object) -> Reader:
    return Reader("DL4J's configuration", lambda data: _dl4j(data.decode("latin-1"), row), [as_bytes(config)])


def _mxnet_network() -> Symbol:
    net, ones = Symbol(), np.ones(2)
    kernel = {"weight": np.ones((2, 3, 1, 1)), "bias": ones}
    x = net.layer("Convolution", net.data, weights=kernel, kernel=(1, 1), stride=(1, 1), num_filter=2)
    x = net.layer("BatchNorm", x, weights=dict.fromkeys(("gamma", "beta", "moving_mean", "moving_var"), ones))
    x = net.layer("Pooling", net.layer("Activation", x, act_type="relu"), kernel=(2, 2), pool_type="max")
    x = net.layer("Flatten", net.layer("Pooling", x, global_pool=True, kernel=(1, 1), pool_type="avg"))
    x = net.layer("FullyConnected", x, weights={"weight": np.ones((2, 2)), "bias": ones}, num_hidden=2)
    net.layer("SoftmaxOutput", x, net.variable("softmax_label"))
    return net


_MXNET = _mxnet_network()
_MXNET_FILES = {name: as_bytes(content) for name, content in _MXNET.files().items()}
_SYMBOL, _PARAMS = _MXNET_FILES


def _mxnet(changed: dict[str, bytes]) -> None:
    for name, data in (_MXNET_FILES | changed).items():
        Path(name).write_bytes(data)
    import_mxnet(ModelFiles("model", Path.cwd(), (_SYMBOL, _PARAMS), True), _SYMBOL, _PARAMS, [])


_PMML = """<?xml version="1.0" encoding="UTF-8"?><PMML xmlns="http://www.dmg.org/PMML-4_4"><DataDictionary>
<DataField name="x"><Interval closure="openClosed" leftMargin="0"/><Value value="a"/></DataField>
</DataDictionary>
<MiningModel><Segmentation multipleModelMethod="modelChain"><Segment><TreeModel/></Segment></Segmentation>
</MiningModel></PMML>"""


def _pmml(path: Path) -> None:
    file = PmmlFile(path)
    file.declared_features()
    for name in file.fields:
        file.is_valid(name, 1.0)


def _warm_up(data: bytes) -> None:
    Path("assets.extra").mkdir(exist_ok=True)
    Path("assets.extra/tf_serving_warmup_requests").write_bytes(data)
    warm_up_requests(".")


_LOG = serving.PredictionLog(predict_log={"request": b"\x12\0"}).SerializeToString()
READERS = [
    *(_configuration_of(*each) for each in _NETWORKS),
    Reader("DL4J's normalizer", lambda data: _dl4j(*_NETWORKS[0], normalizer=data), [_NORMALIZER]),
    Reader("ND4J", read_nd4j, [write_nd4j(np.ones((2, 3), dtype)) for dtype in ("f2", "i8", "?")]),
    from_a_file(
        "graph.fb", lambda path: is_samediff(path, ()), struct.pack("<I8Hi4I", 20, *[14] * 8, 16, *[1] * 4)
    ),
    Reader("MXNet's symbol", lambda data: _mxnet({_SYMBOL: data}), [_MXNET_FILES[_SYMBOL]]),
    Reader(
        "MXNet's params", lambda data: _mxnet({_PARAMS: data}), [params(_MXNET.weights, n) for n in range(4)]
    ),
    from_a_file("model.pmml", _pmml, _PMML),
    Reader("synset.txt", read_synset, [b"# c\n{0: 'a', 1: u'b'}", b'{"0": ["n1", "a"]}', b"n01234567 a\r\n"]),
    Reader("warm-up requests", _warm_up, [struct.pack("<QI", len(_LOG), 0) + _LOG + bytes(4)]),
]
