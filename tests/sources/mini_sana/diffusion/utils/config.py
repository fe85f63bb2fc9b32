from dataclasses import dataclass, field


@dataclass
class Data:
    num_frames: int = 9


@dataclass
class Model:
    model: str = "SanaMSVideo_Mini"
    image_size: int = 32
    mixed_precision: str = "fp32"


@dataclass
class Vae:
    vae_type: str = "WanVAE"
    weight_dtype: str = "fp32"
    vae_latent_dim: int = 4
    vae_downsample_rate: int = 8
    vae_stride: tuple[int, int, int] = (4, 8, 8)


@dataclass
class TextEncoder:
    text_encoder_name: str = "gemma-2-2b-it"
    caption_channels: int = 32
    model_max_length: int = 12
    chi_prompt: list[str] = field(default_factory=list)


@dataclass
class Scheduler:
    vis_sampler: str = "flow_dpm-solver"


@dataclass
class SanaVideoConfig:
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    vae: Vae = field(default_factory=Vae)
    text_encoder: TextEncoder = field(default_factory=TextEncoder)
    scheduler: Scheduler = field(default_factory=Scheduler)
    task: str = "t2v"


def model_video_init_config(config, latent_size):
    channels = {"in_channels": config.vae.vae_latent_dim, "text_dim": config.text_encoder.caption_channels}
    return {"linear_head_dim": 8, **channels}
