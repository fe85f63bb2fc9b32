"""The model of the preset tf-autofuse-ge, and an example of a script that `fusebench_dump` instruments.

It runs on TensorFlow 1.15 with npu_bridge, and on 2.6.5 with npu_device.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

STEPS = 20
SHAPE = (512, 256)


def block(tf: Any, x: Any) -> Any:
    weight = tf.constant(np.random.RandomState(1).normal(0, 0.06, (SHAPE[1], SHAPE[1])), tf.float32)
    h = tf.matmul(tf.abs(x) + x, weight)
    h = h * tf.math.rsqrt(tf.reduce_mean(tf.square(h), axis=-1, keepdims=True) + 1e-6)
    h = tf.matmul(h, weight)
    return h * tf.sigmoid(h)


def on_tensorflow_1(tf: Any, fusebench_dump: Any, x: Any) -> Callable[[], object]:
    import_module("npu_bridge.npu_init")
    placeholder = tf.compat.v1.placeholder(tf.float32, SHAPE)
    output = block(tf, placeholder)
    session = tf.compat.v1.Session(config=fusebench_dump.session_config())
    return lambda: session.run(output, {placeholder: x})


def on_tensorflow_2(tf: Any, fusebench_dump: Any, x: Any) -> Callable[[], object]:
    fusebench_dump.configure_npu_device()
    import_module("npu_device").open().as_default()
    function = tf.function(lambda x: block(tf, x), autograph=False)
    return lambda: function(x).numpy()


def main() -> None:
    tf, fusebench_dump = import_module("tensorflow"), import_module("fusebench_dump")
    build = on_tensorflow_1 if tf.__version__.startswith("1.") else on_tensorflow_2
    run = build(tf, fusebench_dump, np.random.RandomState(0).normal(size=SHAPE).astype(np.float32))
    for _ in range(STEPS):
        with fusebench_dump.step():
            run()


if __name__ == "__main__":
    main()
