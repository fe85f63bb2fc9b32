"""The changes to Sana-Video, flan-t5-small and ResNet-50 that `blind.py` lists. Each works in place.

A model wrote them without sight of the gate's code, and they are model-labelled.
"""

import torch
from torch import nn


def around(module, change):
    """Makes `module(...)` call `change(its former forward, ...)`."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward, *args, **kwargs)


def named(model, kind):
    return [module for module in model.modules() if type(module).__name__ == kind]


# Sana-Video: mistakes


def timestep_cast_to_bf16(model):
    """A port casts every input to bf16, so a timestep is off by up to two before its sinusoids are taken."""
    around(model.time_embed.emb.time_proj, lambda forward, timestep: forward(timestep.bfloat16()))


def branches_joined_in_time(model):
    """The last temporal convolution takes the batch as further frames, so the branches of guidance touch."""

    def joined(forward, video):
        result = forward(video.transpose(0, 1).flatten(1, 2)[None])
        return result[0].unflatten(1, (len(video), -1)).transpose(0, 1)

    around(model.transformer_blocks[-1].ff.conv_temp, joined)


def prompt_length_rounded_up(model):
    """Cross-attention masks whole blocks of four keys, so it sees the padding in a prompt's last block."""

    def by_blocks(forward, *args, encoder_attention_mask, **kwargs):
        mask = encoder_attention_mask
        lengths = (mask.sum(1, keepdim=True) + 3) // 4 * 4
        kept = torch.arange(mask.shape[1], device=mask.device) < lengths
        return forward(*args, encoder_attention_mask=kept.to(mask.dtype), **kwargs)

    around(model, by_blocks)


def rope_table_cut_from_larger_video(model):
    """The rotary table is cached as for text, so a smaller video gets the first rows of a larger grid."""
    table = []

    def cached(forward, latents):
        tokens = latents.shape[2:].numel() // torch.Size(model.config.patch_size).numel()
        if not table or table[0].shape[1] < tokens:
            table[:] = forward(latents)
        return tuple(part[:, :tokens] for part in table)

    around(model.rope, cached)


def gate_with_gelu(model):
    """The feed-forward layers get a fused GEGLU kernel, so a GELU takes the place of each SiLU."""
    for block in model.transformer_blocks:
        block.ff.nonlinearity = nn.GELU()


# Sana-Video: sound


def patches_by_matrix_product(model):
    """The patches do not overlap, so their convolution is a reshape and a matrix product."""
    convolution = model.patch_embedding

    def forward(latents):
        for axis, size in enumerate(convolution.kernel_size, 2):
            latents = latents.unfold(axis, size, size)
        patches = latents.movedim(1, 4).flatten(4)
        return nn.functional.linear(patches, convolution.weight.flatten(1), convolution.bias).movedim(-1, 1)

    convolution.forward = forward


def masked_prompt_tail_cut(model):
    """Each branch's cross-attention gets only the tokens that its mask keeps, and no mask."""

    def unpadded(forward, hidden, encoder_hidden_states, attention_mask):
        rows = zip(hidden, encoder_hidden_states, attention_mask, strict=True)
        return torch.cat(
            [
                forward(video[None], encoder_hidden_states=text[bias[0] == 0][None])
                for video, text, bias in rows
            ]
        )

    for block in model.transformer_blocks:
        around(block.attn2, unpadded)


# flan-t5-small: mistakes


def final_norm_subtracts_mean(model):
    """The decoder's last norm becomes a fused layer norm, which subtracts a mean that T5 keeps."""
    norm = model.decoder.final_layer_norm
    norm.forward = lambda hidden: nn.functional.layer_norm(
        hidden.float(), norm.weight.shape, norm.weight, eps=norm.variance_epsilon
    )


def int8_peak_wraps_around(model):
    """An encoder weight is quantised with 128 steps to a row's peak, so a positive peak turns negative."""
    weight = model.encoder.block[3].layer[1].DenseReluDense.wi_1.weight
    scale = weight.data.abs().amax(1, keepdim=True) / 128
    weight.data = (weight.data / scale).round().int().to(torch.int8) * scale


def cross_attention_mask_of_first_row(model):
    """Cross-attention reads its mask with a batch stride of zero, so every row gets the first's padding."""

    def shared(forward, *args, encoder_attention_mask, **kwargs):
        mask = encoder_attention_mask
        return forward(*args, encoder_attention_mask=mask[:1].expand_as(mask), **kwargs)

    around(model.decoder, shared)


def scores_soft_capped(model):
    """The encoder gets another model's attention kernel, which still caps its scores softly at 30."""

    def capped(attention):
        def forward(hidden, mask=None, position_bias=None, **_):
            query, key, value = (
                linear(hidden).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
                for linear in (attention.q, attention.k, attention.v)
            )
            if position_bias is None:
                position_bias = attention.compute_bias(hidden.shape[1], hidden.shape[1])
            scores = 30 * torch.tanh(((query @ key.mT).float() + position_bias) / 30)
            if mask is not None:
                scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
            mixed = scores.softmax(-1).to(value.dtype) @ value
            return attention.o(mixed.transpose(1, 2).flatten(2)), position_bias, None

        return forward

    for attention in named(model.encoder, "T5Attention"):
        attention.forward = capped(attention)


def encoder_buffer_keeps_old_tail(model):
    """The decoder's static mask is never cleared, so it still sees the tail of an earlier, longer input."""
    states = model.lm_head.weight.new_zeros(4, 64, model.config.d_model)
    visible = torch.zeros(4, 64, dtype=torch.long, device=states.device)

    def static(forward, *args, encoder_hidden_states, encoder_attention_mask, **kwargs):
        rows, length = encoder_attention_mask.shape
        states[:rows, :length] = encoder_hidden_states
        visible[:rows, :length] = encoder_attention_mask
        return forward(
            *args, encoder_hidden_states=states[:rows], encoder_attention_mask=visible[:rows], **kwargs
        )

    around(model.decoder, static)


# flan-t5-small: sound


def heads_reordered(model):
    """The heads are dealt out in another order, as for sharding, and their position biases go with them."""
    for attention in named(model, "T5Attention"):
        for linear, axis in ((attention.q, 0), (attention.k, 0), (attention.v, 0), (attention.o, 1)):
            linear.weight.data = linear.weight.data.roll(2 * attention.key_value_proj_dim, axis)
        if attention.has_relative_attention_bias:
            table = attention.relative_attention_bias.weight
            table.data = table.data.roll(2, 1)


def gated_products_merged(model):
    """Both products of a gated layer become a single product with interleaved rows, and its GELU is fused."""

    def merged(layer):
        weight = torch.stack([layer.wi_0.weight.data, layer.wi_1.weight.data], 1).flatten(0, 1)

        def forward(hidden):
            gate, value = nn.functional.linear(hidden, weight).unflatten(-1, (-1, 2)).unbind(-1)
            return layer.wo(nn.functional.gelu(gate, approximate="tanh") * value)

        return forward

    for layer in named(model, "T5DenseGatedActDense"):
        layer.forward = merged(layer)


# ResNet-50: mistakes


def epilogue_with_relu6(model):
    """The last stage's inner convolutions get a mobile kernel whose fused ReLU stops at six."""
    for block in model.resnet.encoder.stages[-1].layers:
        for layer in block.layer[:2]:
            layer.activation = nn.ReLU6()


def bias_added_by_each_split(model):
    """The classifier's product is split in eight along its inner axis, and every part adds the bias."""
    head = model.classifier[1]

    def forward(features):
        parts = zip(features.chunk(8, 1), head.weight.chunk(8, 1), strict=True)
        return sum(nn.functional.linear(part, weight, head.bias).float() for part, weight in parts)

    head.forward = forward


def border_reads_clamped(model):
    """An early 3x3 kernel clamps its indices at the border, where it should read zeros."""
    model.resnet.encoder.stages[0].layers[1].layer[1].convolution.padding_mode = "replicate"


def fold_loses_sign_of_scale(model):
    """A stage's norms are folded as the root of gamma squared over variance, which loses gamma's sign."""
    for layer in named(model.resnet.encoder.stages[1], "ResNetConvLayer"):
        layer.normalization.weight.data.abs_()
        layer.convolution = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = nn.Identity()


def int8_range_of_first_image(model):
    """The last stage's 8-bit range is a percentile of a single image, so stronger features saturate."""
    peak = []

    def quantised(forward, hidden):
        result = forward(hidden)
        if not peak:
            peak.append(float(result[0].float().quantile(0.999)))
        scale = peak[0] / 255
        return ((result.float() / scale).round().clamp(0, 255) * scale).to(result.dtype)

    around(model.resnet.encoder.stages[-1], quantised)


# ResNet-50: sound


def stem_by_space_to_depth(model):
    """The strided 7x7 stem becomes a 4x4 convolution on an image whose 2x2 patches are channels."""
    stem = model.resnet.embedder.embedder.convolution
    weight = nn.functional.pixel_unshuffle(nn.functional.pad(stem.weight.data, (1, 0, 1, 0)), 2)
    stem.forward = lambda images: nn.functional.conv2d(
        nn.functional.pixel_unshuffle(nn.functional.pad(images, (4, 2, 4, 2)), 2), weight
    )


def shortcuts_subsampled_first(model):
    """Each shortcut drops the pixels that its stride skips, and is then a matrix product."""

    def product(convolution):
        stride, weight = convolution.stride[0], convolution.weight.flatten(1)
        return lambda hidden: nn.functional.linear(
            hidden[..., ::stride, ::stride].movedim(1, -1), weight
        ).movedim(-1, 1)

    for shortcut in named(model, "ResNetShortCut"):
        shortcut.convolution.forward = product(shortcut.convolution)
