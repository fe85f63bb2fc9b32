"""The models on which recipes meet their peers, with their traffic."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": SENTIMENT,
}
IMAGES = {"resnet-50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
NAMES = ["sana-video", *IMAGES, "whisper-encoder", *TEXT]
_BATCHES, _ROWS = 5, 16

_THINGS = (
    *("film", "hotel", "soup", "camera"),
    *("album", "waiter", "ending", "battery"),
    *("novel", "flight", "keyboard", "garden"),
)
_GOOD = (
    *("was a delight", "works without a hitch", "is far better than I feared", "is not bad at all"),
    *("won me over", "is hard to fault", "never lets you down", "is worth the money"),
    *("was fine", "grows on you", "does its job"),
)
_BAD = (
    *("was a letdown", "broke within a week", "is worse than I feared", "is not good"),
    *("left me cold", "is hard to like", "could have been better", "is not worth the money"),
    *("was so-so", "wears thin", "tries too hard"),
)


def reviews(count, seed):
    """Make up reviews of log-normal length. The last clause gives the label, and others may disagree."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        label, clauses = rng.random() < 0.5, min(8, max(1, round(rng.lognormvariate(0.4, 0.7))))
        moods = [*(label if rng.random() < 0.7 else not label for _ in range(clauses - 1)), label]
        said = [f"the {rng.choice(_THINGS)} {rng.choice(_GOOD if mood else _BAD)}" for mood in moods]
        made.append((", ".join(said[:-1]) + ", and in the end " * (clauses > 1) + said[-1] + ".", int(label)))
    return made


@dataclass
class Case:
    model: torch.nn.Module
    batches: list[dict[str, torch.Tensor]]
    """The keywords of each call."""
    further: list[dict[str, torch.Tensor]]
    finish: Callable = lambda output, batch: output
    """What the program does with the model's first output."""

    @torch.no_grad()
    def call(self, model, batch):
        return self.finish(model(**batch)[0], batch)


def _tokens(name, texts):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    return [
        dict(
            tokenizer(texts[at : at + _ROWS], padding=True, return_tensors="pt", return_token_type_ids=False)
        )
        for at in range(0, len(texts), _ROWS)
    ]


def _mean_of_tokens(output, batch):
    mask = batch["attention_mask"][..., None]
    return (output * mask).sum(1) / mask.sum(1)


def _pretrained(name):
    import transformers

    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32).eval()


def _text(name):
    model = _pretrained(name)
    batches = _tokens(name, [text for text, _ in reviews(_BATCHES * _ROWS, seed=0)])
    pooling = {} if "Classification" in type(model).__name__ else {"finish": _mean_of_tokens}
    return Case(model, batches, [], **pooling)


def _images(name):
    """The inputs are parts of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    crops = [
        torch.nn.functional.interpolate(photo[None, :, :400, left : left + 400], 224, mode="area")
        for left in (0, 120, 240)
        for photo in photos
    ]
    batches = [{"pixel_values": ((crop - 0.45) / 0.25).contiguous()} for crop in crops]
    return Case(_pretrained(name), batches[:4], batches[4:])


def _whisper():
    """The inputs are chords in noise."""
    from transformers import AutoFeatureExtractor, WhisperModel

    name, seconds = "openai/whisper-tiny", torch.arange(16_000 * 20) / 16_000
    features, batches = AutoFeatureExtractor.from_pretrained(name), []
    for pitch in (110, 170, 230):
        tones = sum(torch.sin(6.283 * pitch * overtone * seconds) / overtone for overtone in range(1, 9))
        sound = 0.1 * tones * torch.sin(pitch / 10 * seconds).relu() + 0.003 * torch.randn(len(seconds))
        batches.append(dict(features(sound.numpy(), sampling_rate=16_000, return_tensors="pt")))
    return Case(
        WhisperModel.from_pretrained(name, dtype=torch.float32).encoder.eval(), batches[:2], batches[2:]
    )


def _sana_video():
    """The preset's sizes and random weights, at three timesteps."""
    from diffusers import SanaVideoTransformer3DModel

    heads = {"num_attention_heads": 2, "attention_head_dim": 112}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 112, "cross_attention_dim": 224}
    model = SanaVideoTransformer3DModel(
        16, 16, num_layers=2, caption_channels=256, mlp_ratio=3.0, **heads, **cross
    )
    batches = [
        {
            "hidden_states": torch.randn(2, 16, 3, 16, 16),
            "encoder_hidden_states": torch.randn(2, 32, 256),
            "timestep": torch.full((2,), timestep),
            "encoder_attention_mask": (torch.arange(32) < torch.tensor([[16], [32]])).long(),
        }
        for timestep in (900.0, 100.0, 500.0)
    ]
    return Case(model.eval(), batches[:2], batches[2:])


def case_of(name):
    """`name` is one of NAMES, or `text:MODEL` or `image:MODEL` for any model on the hub."""
    torch.manual_seed(0)
    kind, _, model = name.partition(":")
    if name in TEXT or kind == "text":
        return _text(model or TEXT[name])
    if name in IMAGES or kind == "image":
        return _images(model or IMAGES[name])
    return {"sana-video": _sana_video, "whisper-encoder": _whisper}[name]()


def build(device, name):
    case = case_of(name)

    def step(batch=case.batches[0]):
        return case.call(case.model, batch)

    step.timed_inputs, step.further_inputs = case.batches, case.further
    return step, case.model


def relative_l2(reference, actual):
    return float((actual.float() - reference).norm() / reference.norm())


@torch.no_grad()
def right_answers(model, count=400, seed=1):
    texts, labels = zip(*sorted(reviews(count, seed), key=lambda review: len(review[0])), strict=True)
    answers = torch.cat([model(**batch)[0].argmax(-1) for batch in _tokens(SENTIMENT, list(texts))])
    return (answers == torch.tensor(labels)).float()
