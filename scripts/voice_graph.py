"""Write the voice detector's graph: `PYTHONPATH=. python scripts/voice_graph.py`."""

import onnx

from shared.audio.silero import GRAPH_FILE, STRIDES, graph_constants

_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
voice (float[N, 4, 256] windows, float[1, 1, 128] hidden, float[1, 1, 128] cell)
    => (float[N, 1, 1, 1] speech, float[1, 1, 128] next_hidden, float[1, 1, 128] next_cell) {
    waves = MatMul(windows, basis)
    squares = Mul(waves, waves)
    real, imaginary = Split<axis = 2>(squares)
    power = Add(real, imaginary)
    magnitudes = Sqrt(power)
    x0 = Flatten(magnitudes)
    LAYERS
    middle = Constant<value = int64[1] {1}>()
    sequence = Unsqueeze(x4, middle)
    states, next_hidden, next_cell = LSTM<hidden_size = 128>(sequence, W, R, B, "", hidden, cell)
    active = Relu(states)
    score = MatMul(active, head)
    logit = Add(score, head_bias)
    speech = Sigmoid(logit)
}
"""


def describe() -> onnx.ModelProto:
    layers = (f"y{n} = Gemm(x{n}, w{n}, b{n})\nx{n + 1} = Relu(y{n})" for n in range(len(STRIDES)))
    model = onnx.parser.parse_model(_GRAPH.replace("LAYERS", "\n".join(layers)))
    for name, array in graph_constants().items():
        tensor = model.graph.initializer.add(
            name=name,
            data_type=onnx.TensorProto.FLOAT,
            dims=array.shape,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value="given-at-start-up")
    return model


if __name__ == "__main__":
    GRAPH_FILE.write_bytes(describe().SerializeToString())
