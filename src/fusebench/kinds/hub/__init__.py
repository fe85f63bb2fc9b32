"""One forward pass of a pretrained model."""
