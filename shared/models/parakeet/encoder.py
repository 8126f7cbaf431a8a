"""Parakeet's encoder. A CPU lays clips end to end, and a GPU pads them to a captured shape."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shared.audio.decode import Samples
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.kernels.cuda_graph import Graphs
from shared.kernels.linear import make_linear
from shared.kernels.native.eager import operators_for
from shared.kernels.sizes import power_of_two, rounded_rows
from shared.kernels.torch_operators import Residual
from shared.kernels.transfer import upload
from shared.models.frames import Frames
from shared.models.parakeet.conformer import ByClip, ConformerBlock, Mixer, relative_positions
from shared.models.parakeet.features import LogMel, Subsampling, within
from shared.models.spec import Biased
from shared.runtime.device import Runtime
from shared.runtime.work import Work, run_to_end

_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "conv_kernel_size": 9,
    "subsampling_factor": 8,
    "subsampling_conv_channels": 256,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
    "num_mel_bins": 80,
    "scale_input": True,
}
_FRAME_MULTIPLE = 32


class ParakeetEncoder:
    """`head` is the linear layer after the last block. `graphs` is None on a CPU."""

    def __init__(
        self,
        folder: Path,
        tensors: Tensors,
        head: Biased,
        runtime: Runtime,
        graphs: Graphs | None,
        most_samples: int,
    ) -> None:
        config = ConfigFile(folder, _DEFAULTS, "encoder_config")
        config.require(hidden_act="silu", num_key_value_heads=config.size("num_attention_heads"))
        self._runtime, self._graphs = runtime, graphs
        self._features = LogMel(folder, config.size("num_mel_bins"), runtime.device)
        self._subsampling = Subsampling(tensors, config, runtime)
        self.samples_a_frame = self._features.hop * self._subsampling.factor
        most_frames = rounded_rows(-(-most_samples // self.samples_a_frame), _FRAME_MULTIPLE)
        positions = relative_positions(most_frames, config.size("hidden_size"))
        operators = operators_for(runtime)
        self._blocks = [
            ConformerBlock(tensors, f"encoder.layers.{number}", config, positions, operators)
            for number in range(config.size("num_hidden_layers"))
        ]
        self._head = make_linear(*head, runtime)
        self._fixed = functools.cache(functools.partial(torch.empty, device=runtime.device))

    def __call__(self, clips: Sequence[Samples]) -> Work[Frames]:
        lengths = [self._subsampling.shortened(len(clip) // self._features.hop) for clip in clips]
        if self._graphs:
            return self._padded(clips, lengths, self._graphs)

        def by_clip(mix: Mixer, rows: Tensor) -> Tensor:
            mixed = [mix(own[None], None)[0] for own in rows.split(lengths)]
            return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

        def embed(clip: Samples) -> Tensor:
            features = self._features(torch.from_numpy(clip)[None], torch.tensor([len(clip)]))
            return self._subsampling(features, None)[0]

        rows = yield from self._encode(torch.cat([*map(embed, clips)]), by_clip)
        return Frames(rows, [*itertools.accumulate(lengths[:-1], initial=0)], lengths)

    def _encode(self, rows: Tensor, by_clip: ByClip) -> Work[Tensor]:
        x = Residual(rows)
        for block in self._blocks:
            x = block(x, by_clip)
            yield len(rows) / len(self._blocks)
        return self._head(self._runtime.place(x.rows))

    def _padded(self, clips: Sequence[Samples], lengths: list[int], graphs: Graphs) -> Frames:
        sizes = np.array([len(clip) for clip in clips])
        frames = rounded_rows(-(-int(sizes.max()) // self.samples_a_frame), _FRAME_MULTIPLE)
        shape = power_of_two(len(clips)), frames * self.samples_a_frame
        sizes = np.pad(sizes, (0, shape[0] - len(clips)), mode="edge")  # silence fills the batch
        given_sizes, *given = upload(self._runtime, sizes, *clips)
        samples = self._fixed(shape).zero_()
        counts = self._fixed(shape[0], dtype=torch.long).copy_(given_sizes)
        for row, clip in zip(samples, given, strict=False):
            row[: len(clip)] = clip

        def encode() -> Tensor:
            spectra = counts // self._features.hop
            x = self._subsampling(self._features(samples, counts), spectra)
            real = within(self._subsampling.shortened(spectra), frames)

            def by_clip(mix: Mixer, rows: Tensor) -> Tensor:
                return mix(rows.unflatten(0, real.shape), real).flatten(0, 1)

            return run_to_end(self._encode(x.flatten(0, 1), by_clip))

        starts = range(0, len(clips) * frames, frames)
        return Frames(graphs.run(("encoder", shape), encode), starts, lengths)
