import torch
from tools.download import find_model


def _video_vae(path, z_dim, dim=96):
    encoder = torch.nn.ModuleDict({"conv1": torch.nn.Conv3d(3, dim, 1)})
    model = torch.nn.ModuleDict({"encoder": encoder, "decoder": torch.nn.Conv3d(z_dim, 3, 1)})
    model.load_state_dict(find_model(path))
    return model


class WanVAE:
    def __init__(self, z_dim, vae_pth, dtype, device):
        self.model = _video_vae(vae_pth, z_dim).to(device, dtype)

    def decode(self, latents):
        pixels = torch.nn.functional.interpolate(self.model.decoder(latents), scale_factor=(4, 8, 8))
        return list(pixels[:, :, 3:].tanh())
