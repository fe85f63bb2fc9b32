"""The loop behind a transformers model's `generate`, which the entries for text generation share."""
