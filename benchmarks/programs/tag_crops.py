"""Tag random crops of two photographs with a flip-averaged ResNet-50."""

from collections import Counter

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForImageClassification

PHOTOS = ["china.jpg", "flower.jpg"]
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


class Crops(Dataset):
    def __init__(self, count):
        self.count = count
        self.images = [Image.fromarray(load_sample_image(name)) for name in PHOTOS]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        source = index % len(self.images)
        image = self.images[source]
        side = rng.integers(260, image.height)
        x, y = rng.integers(image.width - side), rng.integers(image.height - side)
        crop = image.crop((x, y, x + side, y + side)).resize((224, 224))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 255
        return (pixels - MEAN) / STD, source


class FlipAverage(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, x):
        logits = self.backbone(x).logits + self.backbone(x.flip(-1)).logits
        return (logits / 2).softmax(dim=-1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    resnet = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model = FlipAverage(resnet).to(device).eval()
    votes = [Counter() for _ in PHOTOS]
    with torch.no_grad():
        for batch, sources in DataLoader(Crops(20), batch_size=8):
            top = model(batch.to(device)).argmax(dim=-1)
            for source, label in zip(sources.tolist(), top.tolist(), strict=True):
                votes[source][resnet.config.id2label[label].split(",")[0]] += 1
    for name, counts in zip(PHOTOS, votes, strict=True):
        print(name, counts.most_common(3))
