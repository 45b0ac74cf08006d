"""Inline a TensorFlow signature's functions, so that its operations stand in one graph."""

from typing import Any

from haizen.core.predictor import Signature
from haizen.runtime.engines.tensorflow import library


def node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def with_functions_inlined(meta_graph: Any, signature: Signature) -> Any:
    from tensorflow.python.grappler import tf_optimizer

    tf = library()
    given = tf.compat.v1.MetaGraphDef(graph_def=meta_graph.graph_def)
    kept = [spec.node for spec in (*signature.inputs, *signature.outputs)]
    # Grappler treats this collection as the fetches.
    given.collection_def["train_op"].node_list.value.extend(kept)
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers.append("function")
    options.min_graph_nodes, options.function_optimization = -1, options.AGGRESSIVE
    inlined = tf_optimizer.OptimizeGraph(config, given)
    for node in inlined.node:
        node.device = ""
        node.attr.pop("_class", None)  # This attribute may name a node that is about to be removed.
    return tf.compat.v1.graph_util.extract_sub_graph(inlined, list(map(node_name, kept)))
