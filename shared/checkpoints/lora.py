"""Merge a PEFT LoRA adapter into its base model's tensors, each as it is read."""

import functools
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from shared.checkpoints.adapter_config import ADAPTER_CONFIG, AdapterConfig
from shared.checkpoints.tensors import Tensors, modern_name
from shared.errors import StartupError

Readers = dict[str, Callable[[], Tensor]]

# Output matrices, and the embeddings that they are tied to.
TIED = {
    "lm_head.weight": "transformer.wte.weight",
    "proj_out.weight": "model.decoder.embed_tokens.weight",
}
_LLAMA_EMBEDDING = "model.embed_tokens.weight"
# transformers' GPT-2 stores these layers as [inputs, outputs].
_CONV1D = ("c_attn", "c_proj", "c_fc")
# Parts of the names of duplicates to drop. peft wraps a module that it trains whole, and with
# bias="all" it saves that module's biases twice more, under these names.
_WRAPPED = {"original_module", "modules_to_save"}


def merge_adapter(base: Tensors, file: Path, *, model_type: str | None = None) -> Tensors:
    """`file` is the adapter's weights. Tensors that it holds whole replace the base's."""
    config = AdapterConfig(file.with_name(ADAPTER_CONFIG))
    stored = Tensors.open(file).renamed(_name_in_the_model)
    modules = {name.partition(".lora_")[0] for name in stored.names if ".lora_" in name}
    if not modules:
        raise StartupError(f"{file} has no LoRA tensors")
    readers = _named_as_the_adapter(base, modules)
    # An adapted layer's own weight may be saved too, as it is for a resized embedding.
    own_weights = [name for name in stored.names if ".base_layer." in name]
    readers |= {name.replace(".base_layer.", "."): stored.reader(name) for name in own_weights}
    # peft trains copies of these, so a head that was tied keeps the embedding from before.
    copies = [name for name in stored.names if ".lora_" not in name and name not in own_weights]
    for head, embedding in TIED.items():
        if embedding in readers:
            readers.setdefault(head, readers[embedding])
    if _LLAMA_EMBEDDING in readers and _may_untie_llama(stored):
        readers.setdefault("lm_head.weight", readers[_LLAMA_EMBEDDING])
    readers |= {name: stored.reader(name) for name in copies}
    for module in sorted(modules):
        weight, bias = f"{module}.weight", f"{module}.bias"
        if weight not in readers:
            raise StartupError(f"{file} adapts {module}, which {base.origin} lacks")
        transposed = model_type == "gpt2" and module.endswith(_CONV1D)
        layer = _LoraLayer(stored, module, config, transposed)
        readers[weight] = functools.partial(layer.weight, readers[weight])
        # Whisper's keys have no bias, since it would add the same to all of a query's scores.
        cancels_out = model_type == "whisper" and module.endswith(".k_proj")
        if f"{module}.lora_B.bias" in stored and not cancels_out:
            if bias not in readers:
                raise StartupError(f"{file} adds a bias to {module}, which cannot have one")
            readers[bias] = functools.partial(layer.bias, readers[bias])
    return Tensors(base.origin, readers)


def _may_untie_llama(adapter: Tensors) -> bool:
    """Whether it changes the head or the embedding of a language model. A classifier has none."""
    changes = any(name.startswith(("lm_head.", "model.embed_tokens.")) for name in adapter.names)
    return changes and "score.weight" not in adapter


def _name_in_the_model(name: str) -> str | None:
    return None if _WRAPPED & {*name.split(".")} else name.removeprefix("base_model.model.")


def _named_as_the_adapter(base: Tensors, modules: set[str]) -> Readers:
    """A base that was saved with no head lacks the prefix of the model that wraps it."""

    prefix = ""
    for module in modules:
        first, _, rest = module.partition(".")
        if f"{module}.weight" not in base and f"{rest}.weight" in base:
            prefix = f"{first}."
    return {
        ("" if name in TIED else prefix) + modern_name(name): base.reader(name)
        for name in base.names
    }


class _LoraLayer:
    def __init__(
        self, stored: Tensors, module: str, config: AdapterConfig, transposed: bool
    ) -> None:
        self._stored, self._module = stored, module
        self._rank, self._scale = config.rank(module), config.scale(module)
        self._dora = bool(config.settings.get("use_dora"))
        self._embedding = f"{module}.lora_embedding_A" in stored
        self._transposed = transposed or self._embedding

    def _take(self, part: str, *shape: int) -> Tensor:
        return self._stored.take(f"{self._module}.{part}", *shape)

    def weight(self, read: Callable[[], Tensor]) -> Tensor:
        """In float32: rounding the sum to half precision would lose much of a small update."""
        weight = read().float().T if self._transposed else read().float()
        outputs, *inputs = weight.shape  # a convolution's inputs are channels and a kernel
        names = ("embedding_A", "embedding_B") if self._embedding else ("A.weight", "B.weight")
        down = self._take(f"lora_{names[0]}", self._rank, *inputs).flatten(1)
        up = self._take(f"lora_{names[1]}", outputs, self._rank, *[1] * len(inputs[1:])).flatten(1)
        merged = weight.flatten(1).addmm(up, down, alpha=self._scale)
        if self._dora:  # each output keeps its direction, and has a trained length
            lengths = self._take("lora_magnitude_vector").reshape(-1, 1)
            merged *= lengths / merged.norm(dim=1, keepdim=True)
        return merged.T if self._transposed else merged.reshape(weight.shape)

    def bias(self, read: Callable[[], Tensor]) -> Tensor:
        bias = read().float()
        return bias + self._scale * self._take("lora_B.bias", len(bias))
