"""Which checkpoints run on our own layers, and the reader of each one's weights."""

from typing import Any

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.modernbert import ModernBertWeights, is_modernbert
from advert_classifier.weights import BertWeights, is_bert_family

EncoderWeights = BertWeights | ModernBertWeights


def is_packed(config: Any) -> bool:
    return is_bert_family(config) or is_modernbert(config)


def read_weights(checkpoint: ClassifierCheckpoint) -> EncoderWeights:
    return (ModernBertWeights if is_modernbert(checkpoint.config) else BertWeights)(checkpoint)
