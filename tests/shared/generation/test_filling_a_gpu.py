"""How many sequences the real scheduler and block manager run in a card's memory."""

import pytest

from shared.generation.block_manager import PAGE_ENTRIES, BlockManager
from shared.generation.paged_batch import captured_size
from shared.generation.paged_runner import paged_needs
from shared.generation.scheduler import Scheduler, Ticket
from shared.runtime.gpu_memory import spare_bytes
from shared.settings import MEBIBYTE
from shared.speech.whisper import model as whisper
from support.engines import Tokens

CARDS = {"L4": 22_478 * MEBIBYTE, "T4": 14_915 * MEBIBYTE}  # as torch reports them
CONTEXT = 600 * MEBIBYTE  # CUDA's own, with its libraries' kernels


def most_at_once(card, model, request, owners):
    """Of those that reach their last step together, with none preempted."""
    weights, position_bytes, max_sequences, max_positions, prefill_tokens = model
    # A warm-up's peak: the prefill's keys and as much again, and ten copies of a step's logits.
    working = (
        2 * prefill_tokens * position_bytes + 40 * 52_000 * max_sequences * request.params.beams
    )
    left = CARDS[card] - CONTEXT - weights - working - spare_bytes(CARDS[card])
    needs = paged_needs(request, request.sequences[0], 0, max_positions)
    scheduler = Scheduler(
        max_sequences, BlockManager(left // position_bytes // PAGE_ENTRIES), 10**9
    )
    for number in range(max_sequences):
        scheduler.add(Ticket(number % owners, number, 1, "all", needs, prefilled=True))
    scheduler.admit()
    for step in range(needs.steps):
        scheduler.plan_step(step)
        for ticket in scheduler.running:
            ticket.steps += 1
    print(card, owners, len(scheduler.running))
    return len(scheduler.running)


@pytest.mark.parametrize("owners", [1, 80], ids=["one file", "many clients"])
@pytest.mark.parametrize(("card", "least"), [("L4", 32), ("T4", 16)])
def test_six_beam_chunks_of_large_v3(card, least, owners):
    request = Tokens([1] * 4, 100, beams=6)
    request.encoder_positions = 1500
    weights = 2 * (1_543_500_000 + 51_866 * 1280)  # with the head apart from the embeddings
    model = weights, 2 * 32 * 1280 * 2, whisper.GPU_SEQUENCES, 448, whisper.GPU_PREFILL_TOKENS
    assert most_at_once(card, model, request, owners) >= least


@pytest.mark.parametrize("owners", [1, 256], ids=["one request", "many clients"])
@pytest.mark.parametrize("prompt", [1, 300, 599])
def test_600_tokens_of_gpt2_medium(gpt_folder, prompt, owners):
    from gpt_serving import engine as gpt

    weights = 2 * 355_000_000 + 4 * 50_257 * 1024  # with the embeddings in float32
    model = weights, 2 * 24 * 1024 * 2, gpt.GPU_SEQUENCES, 1024, gpt.GPU_PREFILL_TOKENS
    assert most_at_once("L4", model, Tokens([1] * prompt, 600 - prompt), owners) >= 200


def test_a_captured_size_wastes_at_most_7_slots():
    assert {captured_size(slots) - slots for slots in range(1, 257)} == {*range(8)}
