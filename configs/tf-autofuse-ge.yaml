flow: autofuse
name: tf-autofuse-ge
description: Which of Ascend's automatic fusions help a TensorFlow model, and which hurt? Needs CANN 9.1.
engine: ge
# The interpreter with TensorFlow and its NPU adapter: --set python=/path/to/python3.7
capture:
  # For your own model: --set capture.script=train.py
  script: tf_autofuse_ge_script.py
  accuracy: true
whole_model: true
# Unless ExecuteGraph_C.so is on PYTHONPATH: --set replay.library=/path/to/ExecuteGraph_C.so
