"""Build an ONNX graph straight from tensors, so that no exporter is involved."""

import itertools
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

CONTRIB = "com.microsoft"
WEIGHTS_FILE = "weights.bin"
_INLINE_BYTES = 1024


class GraphBuilder:
    """Values are names, and float32 unless said. Large tensors go to a file as they are added."""

    def __init__(self, weights: BinaryIO) -> None:
        import onnx  # only here, so that the torch back end starts without it

        self._onnx = onnx
        self._weights = weights
        self._numbers = itertools.count()
        self._graph = onnx.GraphProto(name="classifier")

    def input(self, name: str) -> str:
        """An int64 for each token."""
        shape = ["texts", "tokens"]
        info = self._onnx.helper.make_tensor_value_info(name, self._onnx.TensorProto.INT64, shape)
        self._graph.input.append(info)
        return name

    def output(self, value: str) -> None:
        info = self._onnx.helper.make_tensor_value_info(value, self._onnx.TensorProto.FLOAT, None)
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
            data_type=self._onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=array.shape,
            data_location=self._onnx.TensorProto.EXTERNAL,
        )
        place = {"location": WEIGHTS_FILE, "offset": offset, "length": array.nbytes}
        for key, entry in place.items():
            tensor.external_data.add(key=key, value=str(entry))
        return name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node and give its output."""
        name = f"{kind}{next(self._numbers)}"
        node = self._onnx.helper.make_node(kind, inputs, [name], name, **attributes)
        self._graph.node.append(node)
        return name

    def serialize(self) -> bytes:
        helper = self._onnx.helper
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=8)
        return bytes(model.SerializeToString())
