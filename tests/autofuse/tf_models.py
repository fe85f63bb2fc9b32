"""Factories for engine xla. They run inside a worker, which is the only place that imports TensorFlow."""

import json
from pathlib import Path

import numpy as np


def branching(device):
    """bf16, a dynamic reshape, and a value that is both used inside its group and returned."""
    import tensorflow as tf

    @tf.function(jit_compile=True)
    def model(x, training):
        h = tf.abs(tf.reshape(x, [tf.shape(x)[0] * 2, -1])) + 1
        return {"h": h, "y": tf.cast(h * h, tf.float32) * (0 if training else 2)}

    return model, {"x": tf.cast(np.arange(-8, 8).reshape(2, 8), tf.bfloat16), "training": False}


def noisy(device):
    import tensorflow as tf

    return lambda x: tf.tanh(x + tf.random.normal([64])) * 2, np.ones(64, np.float32)


def no_op_arithmetic(device):
    import tensorflow as tf

    return lambda x: tf.exp(x * 1.0), [np.ones(64, np.float32)]


def nothing_to_fuse(device):
    return lambda x: x @ x, [np.ones((4, 4), np.float32)]


def training_step(device):
    import tensorflow as tf

    weight = tf.Variable(1.0)
    return lambda x: weight.assign_add(tf.reduce_sum(x * x)), [np.ones(4, np.float32)]


def compiled_inside(device):
    import tensorflow as tf

    inner = tf.function(lambda x: x * x + 1, jit_compile=True)
    return lambda x: inner(x) + 1, [np.ones(4, np.float32)]


def write_files(device, folder, on):
    """Saves a model, and what the helper makes of a real ConfigProto."""
    import tensorflow as tf
    from google.protobuf.json_format import MessageToDict

    from fusebench.worker import fusebench_dump

    module = tf.Module()
    module.table = tf.Variable(np.arange(12, dtype=np.float32).reshape(4, 3))
    specs = [tf.TensorSpec([None], tf.int32, "ids"), tf.TensorSpec([3], tf.float32, "shift")]
    serve = tf.function(
        lambda ids, shift: tf.square(tf.gather(module.table, ids) + shift), input_signature=specs
    )
    tf.saved_model.save(module, f"{folder}/saved", signatures=serve)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer").parameter_map["own"].i = 1
    made = fusebench_dump.session_config(config, f"{folder}/dump")
    Path(folder, "config.json").write_text(json.dumps(MessageToDict(made)))
    return lambda: None
