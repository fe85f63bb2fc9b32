"""torch's fused form of the optimiser that the step uses: Adam, AdamW, SGD or Adagrad."""

from ..traits import Traits

TRAITS: Traits = {"precision": "same", "order": -1}
