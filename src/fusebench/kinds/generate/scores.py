"""Two language models that were fed the same tokens: KL divergence, top-1 agreement and perplexity."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.special import log_softmax

from fusebench.accuracy.outputs import Outputs
from fusebench.accuracy.scores import Pairs, Score
from fusebench.config.gate import Criteria
from fusebench.dumps.dtypes import Array

# The mean KL divergence in nats, by the lower precision. docs/benchmarks.md gives the measurements.
_MOST_KL = {"float8": 0.1, "bfloat16": 0.03, "float16": 0.005, "float32": 1e-4, "float64": 1e-4}
# A model that is unsure of every token, as one with random weights is, hardly moves whatever is done to it.
_OF_WHAT_IT_KNOWS = 0.01
_LEAST_KL = 1e-9
_OF_ONE_TOKEN = 30
_SIGMAS = 3
_CLEAR_AGREEMENT = 0.95
# The divergence grows with the square of the error, so this is a little under three times the drift.
_DRIFT_FACTOR = 8
_FEW_TOKENS = 64


def scores(pairs: Pairs, limits: Criteria, precision: str, drift: Callable[[], Pairs]) -> list[Score]:
    return token_scores(pairs, limits, precision, drift() if limits.max_kl is None else ())


def token_scores(pairs: Pairs, limits: Criteria, precision: str, drift: Pairs = ()) -> list[Score]:
    """Scores all calls together. `drift` pairs the reference with itself, rounded to `precision`."""
    places, (kl, agrees, lead, knows, loss, other_loss) = _all_tokens(pairs)
    most_kl = limits.max_kl
    if most_kl is None:
        most_kl = max(_LEAST_KL, min(_MOST_KL[precision], _OF_WHAT_IT_KNOWS * float(knows.mean())))
    # Noise of this size in a token's log probability gives that divergence.
    sigma = math.sqrt(2 * most_kl)
    least_agreement = limits.min_top1
    if least_agreement is None:
        least_agreement = _CLEAR_AGREEMENT * float((lead > 2 * _SIGMAS * sigma).mean())
    before, after = (math.exp(min(700, losses.mean())) for losses in (loss, other_loss))
    ratio = limits.max_perplexity_ratio or math.exp(min(700, most_kl + _SIGMAS * sigma / math.sqrt(len(kl))))
    worst = int(kl.argmax())
    most_mean = most_kl
    if drift and (usual := float(_all_tokens(drift)[1][0].mean())) > _LEAST_KL:
        # A few tokens hold most of the divergence, so a short text depends on luck.
        most_mean = min(most_kl, _DRIFT_FACTOR * usual * max(1, _FEW_TOKENS / len(kl)))
    return [
        Score("KL divergence", float(kl.mean()), max=most_mean, where=f"over {len(kl):,} tokens"),
        Score(
            "KL divergence of one token", float(kl[worst]), max=_OF_ONE_TOKEN * most_kl, where=places[worst]
        ),
        Score("top-1 agreement", float(agrees.mean()), min=least_agreement),
        Score("perplexity", after, max=ratio * before, baseline=before),
    ]


def _all_tokens(pairs: Pairs) -> tuple[Sequence[str], Array]:
    """Returns each token's place, and a row for each figure. Calls with the same logits count once."""
    distinct = {(pair[1]["output.logits"], pair[2]["output.logits"]): pair for pair in pairs}
    places, rows = zip(*(token for pair in distinct.values() for token in _by_token(*pair)), strict=True)
    return places, np.array(rows).T


def _by_token(call: str, ours: Outputs, theirs: Outputs) -> Iterator[tuple[str, list[float]]]:
    fed, places = (ours[f"output.{name}"].array() for name in ("fed", "places"))
    expected, found = (side["output.logits"].array() for side in (ours, theirs))
    for row, at in np.ndindex(fed.shape):
        where = f"at new token {places[at] + 1} of prompt {row + 1} in {call}"
        yield where, _figures(expected[row, at], found[row, at], int(fed[row, at]))


def _figures(expected: Array, found: Array, token: int) -> list[float]:
    ours, theirs = (log_softmax(np.asarray(logits, np.float64)) for logits in (expected, found))
    # The model's own settings may rule tokens out, with -Inf.
    allowed = np.isfinite(ours)
    logs, shares = ours[allowed], np.exp(ours[allowed])
    kl = (
        max(0.0, float(shares @ (logs - theirs[allowed]))) if np.isfinite(theirs[allowed]).all() else math.inf
    )
    second, first = np.partition(ours, -2)[-2:]
    knows = math.log(len(logs)) + float(shares @ logs)
    return [kl, float(ours.argmax() == theirs.argmax()), first - second, knows, -ours[token], -theirs[token]]
