"""Two steps of LoRA training on one clip, to leave a Trainer's output folder in ./whisper-lora."""

from pathlib import Path

import soundfile
from peft import LoraConfig, get_peft_model
from transformers import (
    Trainer,
    TrainingArguments,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

BASE = "openai/whisper-tiny"
CLIP = Path(__file__).resolve().parents[2] / "whisper_vllm/samples/conf-onlyperson.flac"
TEXT = " You are currently the only person in this conference."

processor = WhisperProcessor.from_pretrained(BASE, language="en", task="transcribe")
samples, rate = soundfile.read(CLIP)
example = {
    "input_features": processor(samples, sampling_rate=rate).input_features[0],
    "labels": processor.tokenizer(TEXT).input_ids[1:],  # the model adds the first token itself
}
model = get_peft_model(
    WhisperForConditionalGeneration.from_pretrained(BASE),
    LoraConfig(target_modules=["q_proj", "v_proj"]),
)
arguments = TrainingArguments(
    "whisper-lora", max_steps=2, save_steps=1, remove_unused_columns=False, label_names=["labels"]
)
Trainer(model, arguments, train_dataset=[example]).train()
