import torch


def get_weight_dtype(name):
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[name]


def prepare_prompt_ar(prompt, ratios, show):
    return (prompt.partition("--ar")[0],)


def set_fp32_attention(model):
    model.fp32_attention = True
