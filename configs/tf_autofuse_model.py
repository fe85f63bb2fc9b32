"""The model of the preset tf-autofuse: a transformer block with pointwise, reducing and normalising parts."""

from typing import Any


def build(device: str, tokens: int = 1024, width: int = 256, seed: int = 0) -> tuple[Any, list[Any]]:
    """Returns a tf.function and its example inputs."""
    import tensorflow as tf

    random = tf.random.Generator.from_seed(seed)

    def weight(*shape: int) -> Any:
        return tf.Variable(random.normal(shape) * shape[0] ** -0.5)

    query, key, value, up, down = (weight(width, width) for _ in range(5))
    gamma, beta, bias, scale = (tf.Variable(1 + 0.1 * random.normal([width])) for _ in range(4))

    def block(x: Any) -> Any:
        with tf.name_scope("layer_norm"):
            centred = x - tf.reduce_mean(x, axis=-1, keepdims=True)
            variance = tf.reduce_mean(tf.square(centred), axis=-1, keepdims=True)
            h = centred * tf.math.rsqrt(variance + 1e-5) * gamma + beta
        with tf.name_scope("attention"):
            scores = tf.matmul(h @ query, h @ key, transpose_b=True)
            h = tf.nn.softmax(scores * width**-0.5) @ (h @ value)
        with tf.name_scope("rms_norm"):
            h = x + h
            h = h * tf.math.rsqrt(tf.reduce_mean(tf.square(h), axis=-1, keepdims=True) + 1e-6) * scale
        with tf.name_scope("gelu"):
            h = tf.nn.gelu(h @ up + bias, approximate=True)
        with tf.name_scope("l1_loss"):
            return tf.reduce_sum(tf.abs(h @ down - x), axis=0)

    return tf.function(block, autograph=False), [random.normal([tokens, width])]
