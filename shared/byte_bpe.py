"""How byte-level BPE, which GPT-2 and Whisper use, spells a token's bytes."""

# A printable byte is written as itself, and the others as the letters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES_OF_LETTERS = dict(enumerate(_UNPRINTABLE, 0x100))


def token_bytes(letters: str) -> bytes:
    """The bytes of a vocabulary's entry, which may be part of a character."""
    return letters.translate(_BYTES_OF_LETTERS).encode("latin-1", "replace")
