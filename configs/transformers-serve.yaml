name: transformers-serve
description: Continuous batching in `transformers serve`, under four users. It needs fusebench[serving].
device: cpu
workload:
  kind: server
  command:
    - "{python}"
    - -m
    - transformers.cli.transformers
    - serve
    - distilbert/distilgpt2
    - --device={device}
    - --host=127.0.0.1
    - --port={port}
  env: {OMP_NUM_THREADS: 1, HF_HUB_DISABLE_UPDATE_CHECK: 1}
  prompts: server_prompts.txt
  new_tokens: 16
  concurrency: 4
  # This server refuses ignore_eos. No token has the id -1, so no answer ends early.
  body: {generation_config: '{"eos_token_id": -1}'}
variants:
  - name: continuous-batching
    # Without a number of blocks, its cache may take most of the memory.
    args: [--continuous-batching, --cb-num-blocks, 64, --cb-max-batch-tokens, 256]
measure: {budget_s: 90}
profile: {enabled: false}
