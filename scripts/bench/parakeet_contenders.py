"""Parakeet's peers: transformers, and onnx-asr on graphs that are exported here."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness import CACHE, THREADS
from bench.speech_contenders import Transcriber

_STATES = ("input_states_1", "input_states_2", "output_states_1", "output_states_2")


def transformers_pipeline(weights: str, dtype: str) -> Transcriber:
    from faster_whisper import decode_audio
    from transformers import AutoConfig, AutoModelForCTC, AutoModelForTDT, AutoProcessor, logging

    logging.set_verbosity_error()
    is_ctc = AutoConfig.from_pretrained(weights).architectures[0].endswith("CTC")
    model = (AutoModelForCTC if is_ctc else AutoModelForTDT).from_pretrained(weights, dtype=dtype)
    processor = AutoProcessor.from_pretrained(weights)

    @torch.inference_mode()
    def transcribe(file: str) -> dict[str, Any]:
        inputs = processor(decode_audio(file), sampling_rate=16_000, return_tensors="pt")
        inputs = inputs.to(model.dtype)
        if is_ctc:
            return {"text": processor.batch_decode(model(**inputs).logits.argmax(-1))[0]}
        tokens = model.generate(**inputs, return_dict_in_generate=True, max_new_tokens=500)
        return {"text": processor.batch_decode(tokens.sequences, skip_special_tokens=True)[0]}

    return transcribe


class _Pointwise(nn.Module):
    """ONNX Runtime's 8-bit products are much faster than its 8-bit convolutions."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(convolution.weight[:, :, 0]), convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.transpose(1, 2), self.weight, self.bias).transpose(1, 2)


class _Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.projector = model.encoder, model.encoder_projector
        for part in (layer.conv for layer in self.encoder.layers):
            part.pointwise_conv1 = _Pointwise(part.pointwise_conv1)
            part.pointwise_conv2 = _Pointwise(part.pointwise_conv2)

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """For one clip at a time, which needs no mask."""
        rows = self.projector(
            self.encoder(features[:, :, : length[0]].transpose(1, 2)).last_hidden_state
        )
        return rows.transpose(1, 2), (length + 7) // 8


class _DecoderAndJoint(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.decoder, self.joint = model.decoder, model.joint

    def forward(self, row: Tensor, token: Tensor, count: Tensor, *state: Tensor) -> Any:
        predicted, (output, cell) = self.decoder.lstm(self.decoder.embedding(token), state)
        return (
            self.joint(self.decoder.decoder_projector(predicted), row.transpose(1, 2)),
            count,
            output,
            cell,
        )


def _export(weights: str, folder: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from transformers import AutoModelForTDT, AutoTokenizer

    model = AutoModelForTDT.from_pretrained(weights, dtype="float32", attn_implementation="eager")
    config, one = model.config, torch.ones(1, dtype=torch.int32)
    bins, width = config.encoder_config.num_mel_bins, config.decoder_hidden_size
    state = torch.zeros(config.num_decoder_layers, 1, width)
    folder.mkdir(parents=True, exist_ok=True)
    graphs = {
        "encoder": (
            _Encoder(model),
            (torch.zeros(1, bins, 300), torch.tensor([299])),
            ["audio_signal", "length"],
            ["outputs", "encoded_lengths"],
        ),
        "decoder_joint": (
            _DecoderAndJoint(model),
            (torch.zeros(1, width, 1), one[None], one, state, state.clone()),
            ["encoder_outputs", "targets", "target_length", *_STATES[:2]],
            ["outputs", "prednet_lengths", *_STATES[2:]],
        ),
    }
    for name, (module, example, inputs, outputs) in graphs.items():
        file, axes = (
            folder / f"{name}-model.onnx",
            {"audio_signal": [2]} if name == "encoder" else {},
        )
        names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
        torch.onnx.export(
            module.eval(), example, str(file), dynamic_axes=axes, dynamo=False, **names
        )
        quantize_dynamic(
            file,
            file.with_suffix(".int8.onnx"),
            ["MatMul", "LSTM"],
            per_channel=True,
            reduce_range=True,  # or sums saturate on a processor without VNNI
            weight_type=QuantType.QInt8,
        )
    pieces = AutoTokenizer.from_pretrained(weights).convert_ids_to_tokens(range(config.vocab_size))
    pieces[config.blank_token_id] = "<blk>"
    (folder / "vocab.txt").write_text("".join(f"{piece} {n}\n" for n, piece in enumerate(pieces)))
    (folder / "config.json").write_text(json.dumps({"features_size": bins}))


def onnx_asr(weights: str, quantization: str | None) -> Transcriber:
    import onnx_asr
    import onnxruntime
    from faster_whisper import decode_audio

    folder = CACHE / f"{Path(weights).name}-graphs"
    if not (folder / "config.json").exists():
        _export(weights, folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    model = onnx_asr.load_model(
        "nemo-conformer-tdt", folder, quantization=quantization, sess_options=options
    )
    return lambda file: {"text": model.recognize(decode_audio(file))}
