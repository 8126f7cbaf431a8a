"""Run in the default container's versions: `python -m support.asr_host SCRATCH` prints JSON."""

import itertools
import json
import sys
from pathlib import Path

import transformers

from shared.errors import StartupError
from support import asr

GROUP_SEARCHES = [
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
    {"num_beams": 3, "num_beam_groups": 3, "diversity_penalty": 0.5, "length_penalty": 2.0},
    {"num_beams": 6, "num_beam_groups": 3, "diversity_penalty": 3.0, "early_stopping": False},
    {"num_beams": 4, "num_beam_groups": 4, "diversity_penalty": 0.7, "repetition_penalty": 1.5},
    {"num_beams": 6, "num_beam_groups": 2, "diversity_penalty": 2.0, "no_repeat_ngram_size": 2},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 5.0, "min_new_tokens": 5},
]


def main(scratch):
    from speech_llm.text import normalizer

    encoder, report = asr.write_whisper(scratch / "encoder"), {"version": transformers.__version__}
    for kind, searches in (("llama", GROUP_SEARCHES), ("qwen2", [{}, GROUP_SEARCHES[0]])):
        reference = asr.write_language_model(scratch / kind, kind)
        model = asr.load(asr.write_checkpoint(scratch / "repo", encoder, scratch / kind))
        report[kind] = [
            asr.both_searches(model, reference, name, **generation)
            for name, generation in itertools.product(asr.MEMORISED, searches)
        ]
    smollm3 = asr.write_checkpoint(scratch / "repo", encoder, scratch / "smollm3")
    report["smollm3"] = asr.load(smollm3).language_model.description
    report["normalized"] = normalizer()("the colour of london")
    asr.edit_json(encoder / "config.json", model_type="glmasr")
    try:
        asr.load(smollm3)
    except StartupError as error:
        report["glm"] = str(error)
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
