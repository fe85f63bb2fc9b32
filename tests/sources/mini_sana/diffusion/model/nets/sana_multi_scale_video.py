import torch
from diffusion.model.builder import MODELS
from diffusion.model.nets.sana_blocks import Block, Rotary
from diffusion.model.norms import RMSNorm
from timm.models.vision_transformer import Mlp


@MODELS.register_module()
class SanaMSVideo(torch.nn.Module):
    def __init__(self, depth, hidden_size, num_heads, linear_head_dim, in_channels, text_dim):
        super().__init__()
        self.register_buffer("pos_embed", torch.zeros(hidden_size))
        self.embed = torch.nn.Linear(in_channels, hidden_size)
        self.caption = Mlp(text_dim, hidden_size, hidden_size)
        self.caption_norm = RMSNorm(hidden_size)
        self.rope = Rotary()
        self.blocks = torch.nn.ModuleList(Block(hidden_size, num_heads) for _ in range(depth))
        self.out = torch.nn.Linear(hidden_size, in_channels)

    def __call__(self, *args, **kwargs):
        return self.forward(*args, **kwargs)

    def forward(self, x, timestep, y, mask, data_info):
        tokens = self.rope(self.embed(x.flatten(2).mT)) + timestep[:, None, None] / 1000
        text = self.caption_norm(self.caption(y[:, 0]))
        for block in self.blocks:
            tokens = block(tokens, text, mask.bool()[:, None, None])
        return self.out(tokens).mT.reshape(x.shape)


@MODELS.register_module()
def SanaMSVideo_Mini(**keywords):
    return SanaMSVideo(depth=3, hidden_size=24, num_heads=3, **keywords)
