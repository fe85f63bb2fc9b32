"""The changes to the training step that `blind.py` lists. Each class becomes a factory.

A model wrote them without sight of the gate's code, and they are model-labelled.
"""

import torch
from models import Trainer
from torch import nn


def factory(kind):
    def build(device):
        trainer = kind(device)
        return trainer.step, trainer.model

    return build


def buckets(model):
    """The parameters of the embeddings, of each layer, and of the head."""
    groups = [
        (model.embedding, model.positions),
        *((layer,) for layer in model.layers),
        (model.norm, model.head),
    ]
    return [[value for module in group for value in module.parameters()] for group in groups]


class PaddedVocabulary(Trainer):
    """The loss sees 512 logits for 500 words, and the spare ones hold `filler`."""

    filler: float

    def loss(self, batch):
        logits = nn.functional.pad(self.model(batch[:, :-1]), (0, 12), value=self.filler)
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


# Mistakes


class PaddedVocabularyUnmasked(PaddedVocabulary):
    """The vocabulary is padded to a multiple of 64 with zeros, which take part in the softmax."""

    filler = 0.0


class NoMasterWeights(Trainer):
    """The weights are stored in bf16 with no fp32 copy, so a large weight loses its small updates."""

    def step(self):
        loss = super().step()
        for value in self.model.parameters():
            value.data.copy_(value.data.bfloat16())
        return loss


class PrefetchOverwritesTokens(Trainer):
    """The next batch is copied into the input buffer before the embedding's backward pass has read it."""

    def __init__(self, device):
        super().__init__(device)
        self.waiting = next(self.batches)

    def loss(self, batch):
        current, self.waiting = self.waiting, batch
        tokens = current[:, :-1].clone()
        logits = self.model(tokens)
        # Like a copy on another stream, this write goes past autograd's check of versions.
        tokens.data.copy_(self.waiting[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), current[:, 1:].flatten())


class ClippedBucketByBucket(Trainer):
    """To overlap with the backward pass, each bucket of gradients is clipped by its own norm."""

    def step(self):
        loss = self.loss(next(self.batches))
        loss.backward()
        for bucket in buckets(self.model):
            nn.utils.clip_grad_norm_(bucket, 0.5)
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        return loss.detach()


class TransposedWeightNeverRefreshed(Trainer):
    """The feed-forward layers' backward pass uses a re-laid copy of a weight, made before the first step."""

    def __init__(self, device):
        super().__init__(device)
        for layer in self.model.layers:
            layer.linear2.forward = self.with_stale_copy(layer.linear2)

    def with_stale_copy(self, linear):
        transposed = linear.weight.detach().T.contiguous()

        def forward(hidden):
            # The second term is zero, and carries the input's gradient.
            result = nn.functional.linear(hidden.detach(), linear.weight, linear.bias)
            return result + (hidden - hidden.detach()) @ transposed

        return forward


# Sound


class PaddedVocabularyMasked(PaddedVocabulary):
    """The vocabulary is padded to a multiple of 64 with minus infinity, which the softmax ignores."""

    filler = -torch.inf


class OptimizerPerBucket(Trainer):
    """Each bucket has its own optimiser and schedule, which step after the gradients are clipped together."""

    def __init__(self, device):
        super().__init__(device)
        self.schedules = [
            torch.optim.lr_scheduler.LinearLR(
                torch.optim.AdamW(bucket, lr=2e-3, weight_decay=0.1, foreach=True), 0.25, total_iters=6
            )
            for bucket in buckets(self.model)
        ]

    def step(self):
        loss = self.loss(next(self.batches))
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        for schedule in reversed(self.schedules):
            schedule.optimizer.step()
            schedule.step()
            schedule.optimizer.zero_grad()
        return loss.detach()


padded_vocabulary_unmasked = factory(PaddedVocabularyUnmasked)
no_master_weights = factory(NoMasterWeights)
prefetch_overwrites_tokens = factory(PrefetchOverwritesTokens)
clipped_bucket_by_bucket = factory(ClippedBucketByBucket)
transposed_weight_never_refreshed = factory(TransposedWeightNeverRefreshed)
padded_vocabulary_masked = factory(PaddedVocabularyMasked)
optimizer_per_bucket = factory(OptimizerPerBucket)
