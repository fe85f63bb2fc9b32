# Never run: no Ascend card was at hand. Its flags follow the source and manual of vllm-ascend at 182b75e.
name: vllm-ascend
description: "Never run. Decoding in one graph on vllm-ascend, and a space of its settings for `tune`."
device: npu:0
workload:
  kind: server
  # For several cards, add --tensor-parallel-size N below and set `ranks: N` here.
  command:
    - vllm
    - serve
    - Qwen/Qwen3-0.6B
    - --host=127.0.0.1
    - --port={port}
    - --max-model-len=4096
    - --gpu-memory-utilization=0.9
    - --enable-prompt-tokens-details
    - --profiler-config
    - '{"profiler": "torch", "torch_profiler_dir": "{output}", "torch_profiler_with_stack": false}'
  env: {VLLM_NO_USAGE_STATS: 1}
  # Put your own traffic here.
  prompts: server_prompts.txt
  new_tokens: 128
  concurrency: 32
  slo: {ttft_s: 1, tpot_s: 0.05}
variants:
  - name: full-decode-graph
    args: [--compilation-config, '{"cudagraph_mode": "FULL_DECODE_ONLY"}']
measure: {budget_s: 240, max_processes: 6}
tune:
  budget_s: 7200
  only: []
  space:
    args:
      --max-num-seqs: [32, 128]
      --max-num-batched-tokens: [4096, 16384]
      --no-async-scheduling: [true]
      --no-enable-prefix-caching: [true]
      --additional-config:
        - {weight_nz_mode: 2}
      --speculative-config:
        - {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 4}
    env:
      PYTORCH_NPU_ALLOC_CONF: ["expandable_segments:True"]
