flow: kernel
name: kernel
description: One kernel under msprof op, with its pipes, memory and bound. Needs an Ascend NPU.
# Put your own program here, such as [./add_custom], or ["{python}", add.py, -r, NPU] for pyasc.
command: ["{python}", -m, fusebench.configs.kernel_example]
kernel_name: [MatMul]
launch_count: 3
# Without an NPU, name a chip. A pyasc program then takes: -r Model -v Ascend910B2
# simulator: Ascend910B2
