"""One row's output as text: where it ends, and how much of it is safe to show."""

import codecs
from collections.abc import Sequence

from minillm.text.tokenizer import Tokenizer


class Transcript:
    """Works on bytes, since a stop text or a character may begin or end inside a token."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], limit: int):
        self.tokenizer, self.stops, self.limit = tokenizer, [stop.encode() for stop in stops], limit
        self.tokens: list[int] = []
        self.logprob = 0.0
        self.finish = None if limit else "length"
        self.text = ""  # what no later token can change
        self._held = b""  # may yet turn out to begin a stop text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, logprob: float) -> None:
        if self.finish:
            return
        if token in self.tokenizer.ends:
            self.finish = "end"
        else:
            self.tokens.append(token)
            self.logprob += logprob
            self._held += self.tokenizer.pieces[token]
            if found := [self._held.index(stop) for stop in self.stops if stop in self._held]:
                self.finish, self._held = "stop", self._held[: min(found)]
            elif len(self.tokens) == self.limit:
                self.finish = "length"
        safe = 0
        while safe < len(self._held) and (self.finish or not any(s.startswith(self._held[safe:]) for s in self.stops)):
            safe += 1
        self.text += self._decoder.decode(self._held[:safe], final=bool(self.finish))
        self._held = self._held[safe:]
