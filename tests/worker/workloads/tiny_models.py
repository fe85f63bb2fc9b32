"""Language models with random weights, saved as a folder with a tokenizer of single characters."""

import tokenizers
import torch
import transformers

from fusebench.config.kind import kind_of
from fusebench.worker.workloads import build_workload
from fusebench.worker.workloads.base import Request

_IDS = {"vocab_size": 128, "pad_token_id": 0, "eos_token_id": 1}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def saved(folder, name):
    torch.manual_seed(0)
    if name == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**_IDS, **sizes, decoder_start_token_id=0)
        )
    elif name == "bert":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**_IDS, **_SIZES))
    else:
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**_IDS, **_SIZES, max_position_embeddings=128, attention_dropout=0.1)
        )
    model.save_pretrained(folder / name)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(at): at for at in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder / name)
    return folder / name


def built(kind, model, scratch, rows=None, **params):
    settings = {"model": str(model), "rows": rows}
    return build_workload(kind, Request("cpu", kind_of(kind).complete(params), settings, None, scratch))
