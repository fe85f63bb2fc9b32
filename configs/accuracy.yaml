# Compares two runs of a model tensor by tensor. Give your own folders:
#   fusebench run accuracy --set reference=cpu_npy --set actual=npu_dump
flow: accuracy
name: accuracy
description: Compare two folders of npy files or raw dumps, and name the operator where they part.
reference: ~/dumps/reference
actual: ~/dumps/actual
# graph: ge_proto_00000001_graph_1_Build.txt   # matches fused operators through their origin names
thresholds:
  fail_cosine: 0.99
  fail_relative_l2: 0.05
  warn_cosine: 0.999
  warn_relative_l2: 0.01
