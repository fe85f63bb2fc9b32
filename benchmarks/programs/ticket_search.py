"""Find similar support tickets: retrieve by embedding, then rerank with a cross-encoder."""

import random

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SYSTEMS = ["The VPN", "Email", "The payroll portal", "The office printer", "The wiki", "Video chat"]
FAULTS = ["rejects my password", "is very slow", "keeps disconnecting", "shows a certificate error"]
NOTES = [
    "It began after Monday's update.",
    "Restarting did not help.",
    "My whole team sees it.",
    "I am working from home on a company laptop.",
    "Please treat this as urgent.",
]
QUERIES = [
    "vpn connection drops",
    "cannot log in to payroll",
    "printing takes forever",
    "ssl warning on the wiki",
    "video calls cut out at home",
    "mail slow since the update",
]


class TicketIndex:
    def __init__(self, tickets: list[str]) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self.encoder = AutoModel.from_pretrained(ENCODER).eval()
        self.pair_tokenizer = AutoTokenizer.from_pretrained(RERANKER)
        self.reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()
        self.tickets = tickets
        self.vectors = torch.cat([self.embed(tickets[i : i + 32]) for i in range(0, len(tickets), 32)])

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        hidden = self.encoder(**inputs).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1)
        return F.normalize((hidden * mask).sum(1) / mask.sum(1), dim=-1)

    @torch.inference_mode()
    def search(self, query: str, shortlist: int = 30) -> tuple[str, float]:
        nearest = (self.vectors @ self.embed([query])[0]).topk(shortlist).indices
        candidates = [self.tickets[i] for i in nearest.tolist()]
        pairs = self.pair_tokenizer([query] * shortlist, candidates, padding=True, return_tensors="pt")
        scores = self.reranker(**pairs).logits.squeeze(-1)
        return candidates[scores.argmax().item()], scores.max().item()


def make_ticket(rng: random.Random) -> str:
    notes = " ".join(rng.sample(NOTES, rng.randint(1, 4)))
    return f"{rng.choice(SYSTEMS)} {rng.choice(FAULTS)}. {notes}"


def main() -> None:
    rng = random.Random(42)
    index = TicketIndex([make_ticket(rng) for _ in range(200)])
    for query in QUERIES:
        ticket, score = index.search(query)
        print(f"{query:28} {score:6.2f}  {ticket[:60]}")


if __name__ == "__main__":
    main()
