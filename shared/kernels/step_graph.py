"""A decoder step as one ONNX Runtime graph with block-wise 8-bit weights, for a CPU.

In eager torch the cost of each small operation outweighs the arithmetic of a one-token step.
The graph is built straight from the tensors, so no exporter is involved.
"""

import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from shared.errors import StartupError
from shared.kernels.linear import hadamard
from shared.runtime.device import Runtime, use_threads

Step = TypeVar("Step")
Norm = tuple[Tensor, Tensor | None]

CONTRIB = "com.microsoft"
_WEIGHTS_FILE = "weights.bin"
_INLINE_BYTES = 1024
_INT8_ARITHMETIC = 4  # activations are scaled block by block too, which survives outlier channels


def quantize_blocks(weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Codes [outputs, blocks, block] around 128, and one scale a block."""
    blocks = F.pad(weight, (0, -weight.shape[1] % block)).view(len(weight), -1, block)
    scales = torch.maximum(blocks.amax(-1), -blocks.amin(-1)).clamp_min_(1e-20) / 127
    return blocks.div_(scales[..., None]).add_(128.5).to(torch.uint8), scales


def fold_norm(weight: Tensor, bias: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor | None]:
    """A linear layer that also applies the gain and bias of the norm before it."""
    gain, shift = norm
    if shift is not None:
        bias = weight @ shift if bias is None else weight @ shift + bias
    return weight * gain, bias


class GraphBuilder:
    """Values are names, and float32 unless said. Large tensors go to a file as they are added."""

    def __init__(self, weights: BinaryIO) -> None:
        import onnx  # only here, so that a GPU endpoint starts without it

        self._onnx = onnx
        self._weights = weights
        self._numbers = itertools.count()
        self._graph = onnx.GraphProto(name="step")
        self._caches = 0
        self._rotation = ""

    def _type(self, dtype: Any) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def input(self, name: str, shape: Sequence[int | str], dtype: Any = np.float32) -> str:
        info = self._onnx.helper.make_tensor_value_info(name, self._type(dtype), shape)
        self._graph.input.append(info)
        return name

    def output(self, value: str) -> None:
        info = self._onnx.helper.make_tensor_value_info(value, self._type(np.float32), None)
        self._graph.output.append(info)

    def constant(self, value: Tensor | int | Sequence[int]) -> str:
        array = np.asarray(value, order="C")
        name = f"constant{next(self._numbers)}"
        if array.nbytes <= _INLINE_BYTES:
            self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
            return name
        # A model held in one protobuf message cannot pass 2 GB.
        offset = self._weights.seek(-self._weights.tell() % 4096, 1)
        self._weights.write(array.data)
        tensor = self._graph.initializer.add(
            name=name,
            data_type=self._type(array.dtype),
            dims=array.shape,
            data_location=self._onnx.TensorProto.EXTERNAL,
        )
        place = {"location": _WEIGHTS_FILE, "offset": offset, "length": array.nbytes}
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
        return name

    def op(self, kind: str, *inputs: str, also: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node and give its first output. `also` names its further outputs."""
        name = f"{kind}{next(self._numbers)}"
        node = self._onnx.helper.make_node(kind, inputs, [name, *also], name, **attributes)
        self._graph.node.append(node)
        return name

    def linear(
        self,
        x: str,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        block: int = 32,
        spread: bool = False,
    ) -> str:
        """`norm` is the gain and bias of the norm that `x` came from, to fold into this layer.

        `spread` evens out the channels of `x` first, which allows larger and so faster blocks.
        """
        if norm is not None:
            weight, bias = fold_norm(weight, bias, norm)
        if spread:
            x, weight = self._spread(x, weight)
        codes, scales = quantize_blocks(weight, block)
        inputs = [x, self.constant(codes), self.constant(scales.flatten())]
        if bias is not None:
            inputs += ["", "", self.constant(bias)]
        shape: dict[str, Any] = {"N": weight.shape[0], "K": weight.shape[1], "block_size": block}
        return self.op(
            "MatMulNBits", *inputs, domain=CONTRIB, bits=8, accuracy_level=_INT8_ARITHMETIC, **shape
        )

    def _spread(self, x: str, weight: Tensor) -> tuple[str, Tensor]:
        """The same product, with no channel left to set its block's scale. It needs no data.

        A channel that the weights make little of shrinks, and a rotation shares out the rest.
        """
        sizes = weight.square().sum(0).sqrt().clamp_min(1e-12)
        x, weight = self.op("Mul", x, self.constant(sizes)), weight / sizes
        rotation = hadamard()
        if len(sizes) % len(rotation):
            return x, weight
        self._rotation = self._rotation or self.constant(rotation)
        runs = self.op("Reshape", x, self.constant([-1, len(rotation)]))
        x = self.op("Reshape", self.op("MatMul", runs, self._rotation), self.op("Shape", x))
        return x, (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)

    def head(
        self, x: str, weight: Tensor, norm: Norm, block: int = 32, spread: bool = False
    ) -> str:
        """Logits [rows, vocabulary] of the last position.

        Taking away the mean row leaves less to round. It is applied apart, in float32, since a
        repetition penalty depends on a logit's sign and size.
        """
        last = self.op("Gather", x, self.constant(-1), axis=1)
        mean = weight.mean(0, keepdim=True)
        column, shift = fold_norm(mean, None, norm)
        level = self.op("MatMul", last, self.constant(column.T))
        if shift is not None:
            level = self.op("Add", level, self.constant(shift))
        rest = self.linear(last, weight - mean, norm=norm, block=block, spread=spread)
        return self.op("Add", rest, level)

    def layer_norm(self, x: str, width: int, epsilon: float = 1e-5) -> str:
        """A LayerNorm with no gain or bias: give those to the next `linear`."""
        return self.op("LayerNormalization", x, self.constant(torch.ones(width)), epsilon=epsilon)

    def self_attention(
        self,
        qkv: Sequence[str],
        heads: int,
        key_heads: int,
        head_width: int,
        *more_inputs: str,
        **attributes: Any,
    ) -> str:
        """Causal attention that writes the next layer of the cache in place.

        `qkv` is one fused value, or the three apart. `more_inputs` are the rotary tables.
        """
        if not self._caches:
            self.input("last_positions", ["rows"], np.int32)
            self.input("longest", [], np.int32)
        numbers = (self._caches, self._caches + 1)
        self._caches += 2
        past = [
            self.input(f"past{n}", ["rows", key_heads, "capacity", head_width]) for n in numbers
        ]
        present = [f"present{n}" for n in numbers]
        for name in present:
            self.output(name)
        return self.op(
            "GroupQueryAttention",
            *(*qkv, "", "")[:3],
            *past,
            "last_positions",
            "longest",
            *more_inputs,
            also=present,
            domain=CONTRIB,
            num_heads=heads,
            kv_num_heads=key_heads,
            **attributes,
        )

    def serialize(self) -> bytes:
        helper = self._onnx.helper
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=8)
        return bytes(model.SerializeToString())


class StepGraph:
    """Compiles what `describe` builds. `describe` gives the name of the logits."""

    def __init__(self, describe: Callable[[GraphBuilder], str], threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # shapes change with every batch
        # Spin between the operations of a step, but not once torch has the cores again.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with tempfile.TemporaryDirectory(prefix="step-", ignore_cleanup_errors=True) as name:
            with (Path(name) / _WEIGHTS_FILE).open("wb") as weights:
                builder = GraphBuilder(weights)
                self._logits = describe(builder)
                builder.output(self._logits)
            file = Path(name) / "step"
            file.write_bytes(builder.serialize())
            self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def bind(self, cache: Tensor, fixed: Mapping[str, Tensor] | None = None) -> "BoundStep":
        """Tie the graph to a cache [2 * layers, rows, heads, capacity, width] and fixed inputs.

        The cache may be a run of a larger one's rows.
        """
        return BoundStep(self._session, self._logits, cache, fixed or {})


class BoundStep:
    def __init__(
        self, session: Any, logits: str, cache: Tensor, fixed: Mapping[str, Tensor]
    ) -> None:
        self._session, self._logits = session, logits
        self._capacity = cache.shape[3]
        self._held = (cache, fixed)  # the binding has only their addresses
        self._last_shape: tuple[object, Sequence[int]] = None, ()  # of the inputs, and the logits
        self._binding = session.io_binding()
        self._binding.bind_output(logits)
        for number, layer in enumerate(cache):
            self._binding.bind_input(f"past{number}", *_address(layer))
            self._binding.bind_output(f"present{number}", *_address(layer))
        for name, tensor in fixed.items():
            self._binding.bind_input(name, *_address(tensor))

    def __call__(self, lengths: Sequence[int] | np.ndarray, **inputs: Tensor) -> Tensor:
        """Run with each row's length, new positions included, and give the logits.

        Several new positions need either an empty cache or a single row.
        """
        lengths = np.asarray(lengths, np.int32)
        longest = lengths.max()
        if longest > self._capacity:
            raise IndexError(f"The cache holds only {self._capacity} positions")
        use_threads(1)
        arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
        arrays["last_positions"] = lengths - 1
        arrays["longest"] = np.array(longest)
        for name, array in arrays.items():
            self._binding.bind_cpu_input(name, array)
        if self._last_shape[0] != (shapes := [array.shape for array in arrays.values()]):
            self._binding.bind_output(self._logits)
            self._session.run_with_iobinding(self._binding)
            logits = torch.tensor(self._binding.get_outputs()[0].numpy())
            self._last_shape = shapes, logits.shape
            return logits
        # Once the logits' shape is known, they are written in place and need no copy.
        logits = torch.empty(self._last_shape[1])
        self._binding.bind_output(self._logits, *_address(logits))
        self._session.run_with_iobinding(self._binding)
        return logits


def _address(tensor: Tensor) -> tuple[str, int, type, tuple[int, ...], int]:
    if not tensor.is_contiguous() or tensor.dtype != torch.float32:
        raise TypeError("A bound tensor must be contiguous float32")
    return "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr()


def build_if_wanted(runtime: Runtime, build: Callable[[], Step]) -> Step | None:
    """The compiled step, or None where torch should decode. `build` should also run it once."""
    if not runtime.wants_step_graph:
        return None
    try:
        return build()
    except StartupError:
        raise
    except Exception as error:
        if runtime.settings.dtype == "int8":
            raise StartupError(f"DTYPE=int8 needs the 8-bit step, which failed: {error}") from error
        logger.warning("The 8-bit step cannot be built, so torch decodes: {}", error)
        return None
