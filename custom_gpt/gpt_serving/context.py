"""How many tokens a model sees at once, and what happens to a text that outgrows them."""

from dataclasses import dataclass

from shared.errors import TooLargeError


@dataclass(frozen=True)
class Context:
    positions: int
    slides: bool = True  # as in nanoGPT: past its positions, the model sees the last of the text
    longest: int = 0  # the most positions that MAX_MODEL_LEN could give it

    def fit(self, prompt_length: int, new_tokens: int) -> int:
        """As many of the new tokens as there is room for. A prompt that is too long is refused."""
        if self.slides:
            return new_tokens
        if prompt_length > self.positions:
            advice = f"Shorten it, or raise MAX_MODEL_LEN, up to {self.longest:,}"
            raise TooLargeError(
                f"inputs gives a prompt of {prompt_length:,} tokens, and the model's context is "
                f"{self.positions:,}. {advice if self.longest > self.positions else 'Shorten it'}",
                parameter="inputs",
            )
        # The last token is never read, so even a prompt that fills the context gets one.
        return min(new_tokens, max(1, self.positions - prompt_length))
