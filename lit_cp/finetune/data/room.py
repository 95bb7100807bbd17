"""What a sequence has room for, judged without tokenising all of a long text."""

from lit_cp.finetune.data.tokens import PART, Encoder

MEASURED = 1 << 22  # characters of a chat or a completion that are always read, so that its length is known


class Room:
    def __init__(self, encoder: Encoder, seq_len: int) -> None:
        self._encoder, self._seq_len, self._enough = encoder, seq_len, max(MEASURED, 8 * seq_len)

    def fits(self, prompt: str) -> bool:
        """False only if `prompt` is sure to fill a sequence. One that is not far too long is not tokenised to see."""
        if len(prompt) <= 4 * self._seq_len:
            return True
        free = self._seq_len
        for start in range(0, len(prompt), PART):
            free -= self._encoder.count(prompt[start : start + PART]) - 8  # a cut may add a few tokens
            if free < 0:
                return False
        return True

    def is_overrun(self, texts: list[str], length: int) -> bool:
        """Whether nothing need be read after `texts`, which have `length` characters together."""
        return length > self._enough and not self.fits("".join(texts))

    def clipped(self, text: str) -> str:
        """Without an end that lies far beyond the sequence, and would only be copied and then cut."""
        if len(text) <= self._enough or self.fits(text[: self._enough].strip()):
            return text
        return text[: self._enough]
