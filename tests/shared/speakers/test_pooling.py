"""The repair of a pooling that older builds of ONNX Runtime get wrong."""

import numpy as np
import onnx
import onnxruntime
import pytest

from shared.speakers.models import repaired


@pytest.mark.parametrize(("pad", "flag"), [(0, 0), (1, 1)])
def test_only_a_pool_with_no_padding_loses_its_flag(tmp_path, pad, flag):
    model = onnx.parser.parse_model(f"""
    <ir_version: 8, opset_import: ["": 13]>
    pool (float[1, 1, T] x) => (float[1, 1, U] y) {{
        y = AveragePool<ceil_mode = 1, count_include_pad = 1, kernel_shape = [100],
                        pads = [0, {pad}], strides = [100]>(x)
    }}""")
    onnx.save(model, file := tmp_path / "pool.graph")
    result = repaired(file)
    content = result if isinstance(result, bytes) else result.read_bytes()
    assert onnx.load_from_string(content).graph.node[0].attribute[1].i == flag
    (means,) = onnxruntime.InferenceSession(result).run(None, {"x": np.ones((1, 1, 130), "f")})
    assert pad or means.ravel() == pytest.approx([1, 1])
