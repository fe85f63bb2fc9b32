import torch


class RMSNorm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.eps = 1e-6
        self.norm_dim = -1

    def forward(self, x):
        power = x.float().square().mean(self.norm_dim, keepdim=True)
        return (x / (power + self.eps).sqrt() * self.weight).to(x.dtype)
