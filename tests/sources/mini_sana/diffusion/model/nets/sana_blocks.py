import torch
import torch.nn.functional as F
from diffusion.model.norms import RMSNorm
from timm.models.vision_transformer import Attention


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.freqs = torch.exp(1j * torch.arange(4096, dtype=torch.float64))

    def forward(self, x):
        return x * self.freqs[: x.shape[1], None].real.to(x)


class Mixer(Attention):
    def __init__(self, width, heads):
        super().__init__(width, num_heads=heads, qkv_bias=False)
        self.q_norm, self.k_norm = RMSNorm(width), RMSNorm(width)

    def forward(self, x, context, mask=None):
        q = self.q_norm(self.qkv(x).chunk(3, -1)[0])
        _, k, v = self.qkv(context).chunk(3, -1)
        heads = [part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in (q, self.k_norm(k), v)]
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask)
        return self.proj(mixed.transpose(1, 2).view(x.shape))


class Block(torch.nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attn, self.cross_attn = Mixer(width, heads), Mixer(width, heads)
        self.point_conv = torch.nn.Conv1d(width, width, 1)

    def forward(self, x, text, mask):
        x = x + self.attn(x, x)
        x = x + self.cross_attn(x, text, mask)
        return x + F.silu(self.point_conv(x.mT)).mT
