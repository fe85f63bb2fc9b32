flow: autofuse
name: tf-autofuse
description: Which of XLA's fusions help a TensorFlow model, and which hurt? Runs on a CPU or GPU.
engine: xla
model:
  # For your own model: --set model.saved_model=DIR
  factory: tf_autofuse_model.py:build
  params: {tokens: 1024, width: 256}
whole_model: true
