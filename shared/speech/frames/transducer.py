"""Greedy search of a transducer, for a whole batch at each step.

An RNN-T moves on a frame at each blank. A TDT also predicts how many frames to move.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.kernels.cuda_graph import Graphs
from shared.kernels.linear import make_linear
from shared.kernels.sizes import power_of_two
from shared.kernels.transfer import upload
from shared.models.frames import Frames
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from shared.speech.frames.search import Choose, Emission

_STEPS_A_GRAPH = 16  # after which the host looks whether all clips have ended


@dataclass(frozen=True)
class _State:
    """Changed in place, as a graph needs."""

    rows: Tensor  # the encoder's
    places: Tensor  # [3, clips]: each one's row, its end, and the tokens written at that row
    memory: Tensor  # [layers, 2, clips, width]: the LSTM's output and its cell
    predicted: Tensor  # [clips, width]


class TransducerSearch:
    """`graphs` is None on a CPU."""

    def __init__(
        self, tensors: Tensors, config: ConfigFile, runtime: Runtime, graphs: Graphs | None
    ) -> None:
        config.require(hidden_act="relu")
        self._runtime, self._graphs = runtime, graphs
        self._width = width = config.size("decoder_hidden_size")
        self._vocabulary, self.blank = (
            config.size("vocab_size"),
            config.size("blank_token_id", least=0),
        )
        self._most_at_a_frame = config.size("max_symbols_per_step", 10)
        is_tdt = config.text("model_type") == "parakeet_tdt"
        durations = config.sizes("durations", least=0) if is_tdt else []
        self._durations = torch.tensor(durations, dtype=torch.long, device=runtime.device)
        embedding = tensors.take("decoder.embedding.weight", self._vocabulary, width)
        self._embedding, self._gates = embedding.to(runtime.device), []
        for layer in range(config.size("num_decoder_layers")):
            names = [f"decoder.lstm.{{}}_{part}_l{layer}" for part in ("ih", "hh")]
            weights = [tensors.take(name.format("weight"), 4 * width, width) for name in names]
            first, second = (tensors.take(name.format("bias"), 4 * width) for name in names)
            self._gates.append(make_linear(torch.cat(weights, 1), first + second, runtime))
        projector = tensors.biased("decoder.decoder_projector", width, width)
        head = tensors.biased("joint.head", self._vocabulary + len(durations), width)
        self._projector, self._head = (make_linear(*one, runtime) for one in (projector, head))
        self._fixed_state = functools.cache(self._new_state)
        self._start = self._new_state(1, 0)
        blank = torch.tensor([self.blank], device=runtime.device)
        self._predict(self._start, blank, blank >= 0)

    def __call__(self, frames: Frames, choose: Choose | None = None) -> Work[list[list[Emission]]]:
        graphs, clips = None if choose else self._graphs, len(frames.lengths)
        shape = power_of_two(clips) if graphs else clips, len(frames.rows)
        state = (self._fixed_state if graphs else self._new_state)(*shape)
        places = np.zeros((3, shape[0]), np.int64)
        places[:2, :clips] = frames.starts, np.add(frames.starts, frames.lengths)
        state.places.copy_(upload(self._runtime, places)[0])
        state.rows.copy_(frames.rows)
        state.memory.copy_(self._start.memory)
        state.predicted.copy_(self._start.predicted)

        def several() -> Tensor:
            return torch.stack([self._step(state, None) for _ in range(_STEPS_A_GRAPH)])

        steps: list[np.ndarray] = []
        while not steps or (steps[-1][-1] < places[1]).any():
            if graphs:
                changed = state.places, state.memory, state.predicted
                steps += [*graphs.run(("search", shape), several, changed).cpu().numpy()]
            else:
                steps.append(self._step(state, choose).cpu().numpy())
                yield 0
        return [
            [
                Emission(int(token), int(row) - start, int(count), score)
                for token, row, count, score, _ in own[own[:, 0] != self.blank].tolist()
            ]
            for own, start in zip(np.stack(steps).transpose(2, 0, 1), frames.starts, strict=False)
        ]

    def _new_state(self, clips: int, rows: int) -> _State:
        zeros = functools.partial(torch.zeros, device=self._runtime.device)
        return _State(
            zeros(rows, self._width, dtype=self._runtime.dtype),
            zeros(3, clips, dtype=torch.long),
            zeros(len(self._gates), 2, clips, self._width),
            zeros(clips, self._width),
        )

    def _step(self, state: _State, choose: Choose | None) -> Tensor:
        """[5, clips]: the token, its row, its frames, its log-probability, and the next row."""
        row, end, written = state.places
        active, place = row < end, self._runtime.place
        joined = state.rows.index_select(0, row * active) + state.predicted
        logits = self._head(place(joined.relu_())).float()
        scores = logits[:, : self._vocabulary].log_softmax(1)
        score, token = scores.max(1)
        if choose:
            chosen = [choose(own, (self.blank,), n) for n, own in enumerate(scores.cpu().numpy())]
            token = token.new_tensor(chosen)
            score = scores.gather(1, token[:, None])[:, 0]
        token = token.masked_fill_(~active, self.blank)
        spoken = token != self.blank
        moves = (~spoken | (written.add_(1) >= self._most_at_a_frame)).long()
        frames = torch.ones_like(row)
        if len(self._durations):
            frames = self._durations[logits[:, self._vocabulary :].argmax(1)]
            moves = moves.maximum(frames)
        record = torch.stack([token, row, frames, score, row + moves])
        row.add_(moves)
        written.mul_(moves == 0)
        if self._runtime.host_bound or spoken.any():
            self._predict(state, token, spoken)
        return record

    def _predict(self, state: _State, token: Tensor, spoken: Tensor) -> None:
        """Feed the LSTM each token that was written."""
        x, place, spoken = self._embedding[token], self._runtime.place, spoken[:, None]
        for gates, memory in zip(self._gates, state.memory, strict=True):
            raw = gates(place(torch.cat([x, memory[0]], 1))).float()
            take, keep, _, show = raw.sigmoid().chunk(4, 1)
            cell = (keep * memory[1]).addcmul_(take, raw.chunk(4, 1)[2].tanh())
            x = show * cell.tanh()
            torch.where(spoken, torch.stack([x, cell]), memory, out=memory)
        predicted = self._projector(place(x)).float()
        torch.where(spoken, predicted, state.predicted, out=state.predicted)
