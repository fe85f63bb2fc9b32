"""Summarise the sentiment of a week's product reviews, by product."""

import random
from collections import defaultdict

from transformers import pipeline

PRODUCTS = ["kettle", "backpack", "desk lamp", "keyboard"]
OPENERS = [
    "I love this {}.",
    "The {} broke after two days.",
    "Honestly the best {} I have ever owned.",
    "Not sure this {} is worth the money.",
    "Bought the {} as a gift for my sister and she uses it every day.",
]
DETAILS = [
    "Delivery was quick.",
    "The box arrived crushed and support never answered my emails.",
    "It feels solid and looks just like the photos.",
    "The instructions were confusing.",
    "Would order again!",
]

random.seed(7)
reviews = []
for _ in range(100):
    product = random.choice(PRODUCTS)
    sentences = [random.choice(OPENERS).format(product)]
    sentences += random.sample(DETAILS, random.randint(0, 3))
    reviews.append((product, " ".join(sentences)))

classifier = pipeline(
    "sentiment-analysis",
    model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)

labels = defaultdict(list)
for product, text in reviews:
    result = classifier(text, truncation=True)[0]
    labels[product].append(result["label"])

for product, found in sorted(labels.items()):
    print(f"{product:10} {found.count('POSITIVE'):3} of {len(found)} positive")
