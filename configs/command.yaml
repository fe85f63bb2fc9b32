name: command
description: A program benchmarked by the latency that it prints, with its output file compared.
device: cpu
workload:
  kind: command
  # Put your own program here, such as [python, infer.py, --save, "{output}/y.npy"].
  command:
    - "{python}"
    - -c
    - |
      import sys, time
      import numpy as np

      def decomposed(x):
          return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)

      def one_pass(x):
          return x * (np.einsum("ij,ij->i", x, x)[:, None] / x.shape[-1] + 1e-6) ** -0.5

      norm = one_pass if "--one-pass" in sys.argv else decomposed
      x = np.random.default_rng(0).standard_normal((256, 2240), dtype=np.float32)
      for _ in range(30):
          start = time.perf_counter()
          y = norm(x)
          print(f"latency: {1000 * (time.perf_counter() - start):.4f} ms")
      np.save(sys.argv[1], y)
    - "{output}/y.npy"
  metric: {pattern: 'latency: (\S+) ms', unit: ms, pick: median}
  output: "{output}/y.npy"
variants:
  - name: one-pass
    args: [--one-pass]
profile: {enabled: false}
