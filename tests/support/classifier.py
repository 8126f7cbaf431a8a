"""Tiny random classifiers, and transformers' answers for them."""

import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from support.handlers import make_handler

FOLDER = "bert_oja_skillless"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
KNOWN = ("bert", "distilbert", "roberta", "xlm-roberta")

SENTENCES = [
    "You know Python and SQL.",
    "Apply now",
    "We offer free fruit, a pension and 30 days of holiday.",
    "",
    "Sehr gute Kenntnisse in Java; expérience souhaitée 😀",
    "The <pad> and [SEP] and </s> marks",
    "Plan, build and test the systems that our customers rely on. " * 2,
    "You know Python and SQL.",
    *(f"{years} years of welding" for years in range(2, 7)),
]
PAIRS = [
    {"text": "Which skills?", "text_pair": "Welding and driving."},
    {"text": SENTENCES[6], "text_pair": "Short"},
    {"text": SENTENCES[6][:110], "text_pair": SENTENCES[6]},  # nearly all of a pass
    {"text": "", "text_pair": "Only the second"},
    {"text": "Only the first", "text_pair": ""},
]

_SCRATCH = tempfile.TemporaryDirectory(prefix="classifiers-")
_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def _tokenizer(kind):
    """WordPiece, byte-level BPE or Unigram, as the real model of this kind has."""
    if kind in ("roberta", "gpt2", "modernbert"):
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=_SPECIALS, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator(SENTENCES, trainer)
    else:
        words = sorted(set(" ".join(SENTENCES[:3]).lower().split()) | set(string.printable[:94]))
        if kind == "xlm-roberta":
            pieces = [*_SPECIALS, "▁", *words, *(f"▁{word}" for word in words)]
            core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
            core.pre_tokenizer = pre_tokenizers.Metaspace()
        else:
            pieces = [*_SPECIALS, *words, *(f"##{letter}" for letter in string.ascii_lowercase)]
            vocabulary = {piece: number for number, piece in enumerate(pieces)}
            core = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
            core.normalizer = normalizers.BertNormalizer()
            core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if kind == "gpt2":
        return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    types = ["token_type_ids"] if kind in ("bert", "electra") else []
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=["input_ids", *types, "attention_mask"],
    )


@functools.cache
def tiny(kind="bert", seed=0, **changes):
    """A checkpoint's folder. Copy it before changing it."""
    tokenizer = _tokenizer(kind)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 128
    if "roberta" in kind:
        sizes |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    if kind == "modernbert":  # a global layer and a local one, whose window most texts pass
        sizes |= {"local_attention": 16, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
        sizes |= {f"{name}_token_id": 0 for name in ("bos", "eos", "cls", "sep")}
    config = AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        max_position_embeddings=202 if "roberta" in kind else 200,
        pad_token_id=tokenizer.pad_token_id,
        **({"num_labels": 3} | sizes | changes),
    )
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # fresh biases are 0, which would hide a lost one
            parameter.add_(torch.randn_like(parameter), alpha=0.12)
    folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def start(weights, **environment):
    """A handler on the CPU, by default torch in float32."""
    usual = {"BACKEND": "torch", "DTYPE": "float32", "DEVICE": "cpu", "THREADS": "1"}
    cache = {"GRAPH_CACHE": f"{_SCRATCH.name}/graphs"}
    return make_handler(FOLDER, weights, **(usual | cache | environment))


@functools.cache
def stock(weights):
    model = AutoModelForSequenceClassification.from_pretrained(weights)
    return AutoTokenizer.from_pretrained(weights), model.eval()


@torch.inference_mode()
def reference_logits(weights, inputs, max_length=None):
    """Float32 transformers, one text at a time."""
    tokenizer, model = stock(weights)
    texts = [item if isinstance(item, dict) else {"text": item} for item in inputs]
    options = {"truncation": bool(max_length), "max_length": max_length, "return_tensors": "pt"}
    return torch.cat([model(**tokenizer(**text, **options)).logits for text in texts])


def reference(weights, inputs, max_length=None):
    return reference_logits(weights, inputs, max_length).softmax(-1).numpy()


def scores(handler, inputs, **parameters):
    reply = handler({"inputs": inputs, "parameters": parameters})
    return np.array([[entry["score"] for entry in row] for row in reply])


def changed_copy(weights, parent, **config):
    """A copy of a checkpoint, with these entries in its config.json."""
    folder = Path(shutil.copytree(weights, parent / "repo"))
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder
