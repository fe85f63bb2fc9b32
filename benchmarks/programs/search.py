"""Finds passages with one model, and ranks them with another. Usage: search.py SENTENCES"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


class Search:
    def __init__(self, passages: list[str]) -> None:
        self.passages, self.tokenizer = passages, AutoTokenizer.from_pretrained(EMBEDDER)
        self.embedder = AutoModel.from_pretrained(EMBEDDER)
        self.ranker = AutoModelForSequenceClassification.from_pretrained(RANKER)
        self.index = torch.cat([self.embed(passages[at : at + 16]) for at in range(0, len(passages), 16)])

    def embed(self, texts: list[str]) -> torch.Tensor:
        hidden = self.embedder(**self.tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(hidden[:, 0], dim=-1)

    def best(self, query: str) -> str:
        found = [self.passages[at] for at in (self.index @ self.embed([query])[0]).topk(8).indices]
        pairs = self.tokenizer([query] * len(found), found, padding=True, return_tensors="pt")
        return found[self.ranker(**pairs).logits.argmax()]


with torch.inference_mode():
    sentences = Path(sys.argv[1]).read_text().splitlines()[:320]
    search = Search(sentences)
    for sentence in sentences[:20]:
        print(search.best(" ".join(sentence.split()[:5])))
