"""Mistakes and sound changes that a model wrote without sight of the gate's code. They are model-labelled.

`MISTAKES` change what a user would get, and `SOUND` changes keep it, up to rounding. Each is a key of
`models.WORKLOADS` and a variant, and runs both in fp32 and under bf16 autocast. The changes are in
`blind_inference.py` and `blind_training.py`.
"""


def changes(model, *names):
    return [(model, {"name": name, "optimizations": [f"blind_inference.py:{name}"]}) for name in names]


def trainers(*names):
    return [("training", {"name": name, "factory": f"blind_training.py:{name}"}) for name in names]


MISTAKES = [
    *changes(
        "sana",
        "timestep_cast_to_bf16",
        "branches_joined_in_time",
        "prompt_length_rounded_up",
        "rope_table_cut_from_larger_video",
        "gate_with_gelu",
    ),
    *changes(
        "t5",
        "final_norm_subtracts_mean",
        "int8_peak_wraps_around",
        "cross_attention_mask_of_first_row",
        "scores_soft_capped",
        "encoder_buffer_keeps_old_tail",
    ),
    *changes(
        "resnet",
        "epilogue_with_relu6",
        "bias_added_by_each_split",
        "border_reads_clamped",
        "fold_loses_sign_of_scale",
        "int8_range_of_first_image",
    ),
    *trainers(
        "padded_vocabulary_unmasked",
        "no_master_weights",
        "prefetch_overwrites_tokens",
        "clipped_bucket_by_bucket",
        "transposed_weight_never_refreshed",
    ),
]

SOUND = [
    *changes("sana", "patches_by_matrix_product", "masked_prompt_tail_cut"),
    *changes("t5", "heads_reordered", "gated_products_merged"),
    *changes("resnet", "stem_by_space_to_depth", "shortcuts_subsampled_first"),
    *trainers("padded_vocabulary_masked", "optimizer_per_bucket"),
]
