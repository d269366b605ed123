"""Token ids to text as they come, holding back whatever a later token could change."""

from truetile.checkpoints.tokenizer import BYTE_TOKEN, REPLACEMENT, Tokenizer, byte_level

_CHARACTER_BYTES = 4  # at most, in UTF-8


class TextStream:
    """Decodes a token at a time. The pieces join to exactly `Tokenizer.decode` of all the tokens.

    SentencePiece drops the space that starts a text. One that is `continuing` another keeps it.
    """

    def __init__(self, tokenizer: Tokenizer, continuing: bool = False) -> None:
        self.tokenizer = tokenizer
        letter = tokenizer.codec.token_to_id("a") if continuing else None
        self._window = [] if letter is None else [letter]  # the last piece's last tokens, and then those held back
        self._given = len(tokenizer.codec.decode(self._window))  # how many of its characters are out
        self._begun = b""  # the bytes of a character that a later token may complete
        self._run, self._spoilt = 0, False  # how many byte tokens are held back, and whether one of them is bad
        self._before_run = 0  # how many characters were held back when they began
        self.spelt: list[str] = []  # the whole characters that are held back

    def push(self, token: int) -> str:
        """The text that no later token can change."""
        codec = self.tokenizer.codec
        if (spelling := self._spelling(token)) is None:
            return ""
        self._window.append(token)
        if BYTE_TOKEN.fullmatch(spelling):
            self._spell(bytes.fromhex(spelling[3:5]))
            return ""
        piece = self.rest()
        is_open = piece.endswith(REPLACEMENT)  # perhaps the first bytes of a character
        self._begun = _incomplete_end(self._begun + byte_level(spelling)) if is_open and not self._run else b""
        self._run, self._spoilt, self.spelt = 0, False, [REPLACEMENT] if is_open and not self._begun else []
        del self._window[: -_CHARACTER_BYTES if is_open else -1]
        self._given = len(codec.decode(self._window)) - is_open
        return piece[:-1] if is_open else piece

    def rest(self) -> str:
        """The text that is being held back. This decodes all of it."""
        return self.tokenizer.codec.decode(self._window)[self._given :]

    def held_before(self, token: int) -> int:
        """How many of the characters that are held back would lie before this token, if it came next."""
        if not (self._begun or self._run) or (spelling := self._spelling(token)) is None:
            return len(self.spelt)
        if not self._run:
            return int(not _continues(self._begun, byte_level(spelling)[:1]))
        if not BYTE_TOKEN.fullmatch(spelling):
            return len(self.rest())
        if self._spoilt or _continues(self._begun, bytes.fromhex(spelling[3:5])):
            return len(self.spelt)
        return self._before_run + self._run

    def _spelling(self, token: int) -> str | None:
        return None if token in self.tokenizer.unprinted else self.tokenizer.codec.id_to_token(token)

    def _spell(self, byte: bytes) -> None:
        """One bad byte turns each byte token of its run into a replacement character."""
        if not self._run:
            self._before_run = len(self.spelt)
        self._run += 1
        if self._spoilt or not _continues(self._begun, byte):
            if not self._spoilt:
                self.spelt = [REPLACEMENT] * (self._before_run + self._run - 1)
            self.spelt.append(REPLACEMENT)
            self._spoilt, self._begun = True, b""
        elif _incomplete_end(data := self._begun + byte):
            self._begun = data
        else:
            self.spelt.append(data.decode())
            self._begun = b""


def _incomplete_end(data: bytes) -> bytes:
    """Its last bytes, if they begin a character and do not complete it."""
    for start in range(max(len(data) - _CHARACTER_BYTES + 1, 0), len(data)):
        try:
            data[start:].decode()
        except UnicodeDecodeError as error:
            if error.start == 0 and error.reason == "unexpected end of data":
                return data[start:]
    return b""


def _continues(begun: bytes, byte: bytes) -> bool:
    """Whether UTF-8 allows this byte after the bytes of a character so far, which may be none."""
    data = begun + byte
    return _incomplete_end(data) == data or data.decode(errors="ignore").encode() == data
