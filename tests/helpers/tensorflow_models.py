"""Builds models for the tests and benchmarks: python tensorflow_models.py small|resnet18|resnet50 FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

LABELS = Path(__file__).parents[2] / "src/haizen/tasks/common/classes/imagenet1k.txt"
IMAGES = tf.TensorSpec([None, None, None, 3], tf.uint8, "images")
TYPES = ("bool", "uint8", "int16", "int64", "uint64", "float16", "float32", "float64", "string")
random = np.random.default_rng(0)


def weights(*shape):
    return tf.Variable(random.normal(0, 0.2, shape).astype(np.float32))


def save(module, folder, **functions):
    signatures = {
        name: tf.function(function).get_concrete_function(*specs)
        for name, (function, *specs) in functions.items()
    }
    tf.saved_model.save(module, str(folder), signatures)


def top_five(logits, labels):
    """Looks the labels up with nested loops over strings, which only TensorFlow runs."""
    best = tf.math.top_k(tf.nn.softmax(logits), 5)
    names = tf.constant(labels)

    def name_each(row):
        return tf.map_fn(lambda index: names[index], row, fn_output_signature=tf.string)

    return {
        "labels": tf.map_fn(name_each, best.indices, fn_output_signature=tf.string),
        "confidences": best.values,
    }


def resnet(folder, name):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    module = tf.Module()
    module.held = held = {
        name: tf.Variable(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array, trainable=False)
        for name, array in stored.items()
        if array.ndim
    }

    blocks = sorted({".".join(key.split(".")[:2]) for key in held if key.startswith("layer")})

    def layer(x, conv, norm, stride=1):
        kernel = held[f"{conv}.weight"]
        margin = [kernel.shape[0] // 2] * 2
        x = tf.nn.conv2d(x, kernel, stride, [[0, 0], margin, margin, [0, 0]])
        numbers = (held[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return tf.compat.v1.nn.fused_batch_norm(x, *numbers, epsilon=1.001e-5, is_training=False)[0]

    def classify(images):
        x = tf.image.resize(images, (224, 224))
        x = (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        x = tf.nn.relu(layer(x, "conv1", "bn1", 2))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
        for at in blocks:
            stride = 2 if at.endswith(".0") and at != "layer1.0" else 1
            y, depth = x, 3 if f"{at}.conv3.weight" in held else 2
            for n in range(1, depth + 1):
                y = layer(y, f"{at}.conv{n}", f"{at}.bn{n}", stride if n == depth - 1 else 1)
                y = tf.nn.relu(y) if n < depth else y
            if f"{at}.downsample.0.weight" in held:
                x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = tf.nn.relu(y + x)
        logits = tf.matmul(tf.reduce_mean(x, (1, 2)), held["fc.weight"], transpose_b=True) + held["fc.bias"]
        return top_five(logits, [line.partition(",")[0] for line in LABELS.read_text().splitlines()])

    save(module, folder, serving_default=(classify, IMAGES))


def photos_model(folder):
    """Strings at both ends: JPEG files in, labels out."""
    module = tf.Module()
    module.kernel, module.dense = weights(3, 3, 3, 64), weights(64, 10)

    def classify(files):
        def decode(file):
            return tf.image.resize(tf.io.decode_jpeg(file, 3), (64, 64)) / 255

        x = tf.nn.relu(
            tf.nn.conv2d(tf.map_fn(decode, files, fn_output_signature=tf.float32), module.kernel, 1, "SAME")
        )
        return top_five(tf.reduce_mean(x, (1, 2)) @ module.dense, [f"種類 {n}" for n in range(10)])

    save(module, folder, serving_default=(classify, tf.TensorSpec([None], tf.string, "files")))
    return module, classify


def assorted_model(folder):
    module = tf.Module()
    (vocabulary := folder.with_name("words.txt")).write_text("red\ngreen\nblue\n")
    index = tf.lookup.TextFileIndex
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        ),
        -1,
    )
    module.count = tf.Variable(0.0)
    floats, strings = tf.TensorSpec([None], tf.float32, "x"), tf.TensorSpec([None], tf.string, "x")
    every_type = [tf.TensorSpec([None], name, name) for name in TYPES]
    save(
        module,
        folder,
        serving_default=(lambda x: {"y": x + module.count}, floats),
        add=(lambda x: {"total": module.count.assign_add(tf.reduce_sum(x))}, floats),
        look_up=(lambda x: {"index": module.table.lookup(x)}, strings),
        echo=(lambda x: {"text": x, "same_bytes": x}, strings),
        types=(lambda *xs: {spec.name: x for spec, x in zip(every_type, xs, strict=True)}, *every_type),
        complex=(lambda x: {"y": tf.complex(x, x)}, floats),
    )
    vocabulary.unlink()


def small(folder):
    """Writes expected.json too: TensorFlow's own answers."""
    import keras
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    dense = keras.Sequential(
        [keras.Input((4,), name="row"), keras.layers.Dense(8, "relu"), keras.layers.Dense(3, name="scores")]
    )
    dense.save(folder / "dense.keras")
    dense.save(folder / "dense.h5")
    function = tf.function(lambda row: dense(row)).get_concrete_function(tf.TensorSpec([None, 4], name="row"))
    frozen = convert_variables_to_constants_v2(function)
    (folder / "dense.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    dense.export(folder / "dense", verbose=False)
    (folder / "dense.tflite").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(folder / "dense")).convert()
    )
    rows = random.normal(size=(3, 4)).astype(np.float32)

    _, classify = photos_model(folder / "photos")
    photo = tf.io.encode_jpeg(random.integers(0, 256, (40, 50, 3), np.uint8))
    (folder / "photo.jpg").write_bytes(photo.numpy())
    answer = classify(photo[None])
    assorted_model(folder / "assorted")
    expected = {
        "rows": rows.tolist(),
        "scores": dense(rows).numpy().tolist(),
        "labels": [label.decode() for label in answer["labels"].numpy()[0]],
        "confidences": answer["confidences"].numpy()[0].tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    small(folder) if kind == "small" else resnet(folder, kind)
