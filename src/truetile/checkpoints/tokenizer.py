"""Text to token ids and back."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

from truetile.checkpoints.chat import ChatTemplate
from truetile.checkpoints.folder import Folder, one_line, read_json, read_text
from truetile.errors import CheckpointError, InputError

BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LONG_TEXT = 4096

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}


class Tokenizer:
    """A vocabulary, the chat template that goes with it, and the tokens that end a reply."""

    def __init__(self, codec: tokenizers.Tokenizer, chat: ChatTemplate | None, stop_tokens: Iterable[int]) -> None:
        codec.no_truncation()  # tokenizer.json may keep both from training
        codec.no_padding()
        self.codec, self.chat, self.stop_tokens = codec, chat, frozenset(stop_tokens)
        special = {token for token, added in codec.get_added_tokens_decoder().items() if added.special}
        self.unprinted = self.stop_tokens | special

    def encode(self, text: str, *, raw: bool) -> list[int]:
        """The tokens of `text` as it stands if `raw`, and otherwise as a user's turn in a chat."""
        _expect_unicode(text)
        if raw:
            return self._tokens(text, raw)
        if self.chat is None:
            raise InputError("this model has no chat template: pass raw=True (--raw) to continue the prompt as it is")
        return self.encode_rendered(self.chat.render([{"role": "user", "content": text}]))

    def encode_rendered(self, text: str) -> list[int]:
        """The tokens of what the chat template has written."""
        return self._tokens(text, raw=False)

    def encode_bare(self, text: str) -> list[int]:
        """The tokens of `text`, with no start or end token added."""
        return encoding_of(self.codec, text, special=False).ids

    def _tokens(self, text: str, raw: bool) -> list[int]:
        encoding = encoding_of(self.codec, text, special=raw)  # a template writes every special token itself
        token_ids = encoding.ids
        start_doubled = encoding.sequence_ids[:2] == [None, 0] and token_ids[0] == token_ids[1]
        return token_ids[1:] if start_doubled else token_ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.codec.decode([token for token in token_ids if token not in self.unprinted])

    def token_bytes(self, token: int) -> bytes | None:
        """What a token stands for within a text, which may be part of a character. None if the vocabulary lacks it."""
        spelling = self.codec.id_to_token(token)
        if spelling is None:
            return None
        if token in self.unprinted:
            return spelling.encode()
        if BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(spelling[3:5])
        alone = self.codec.decode([token])
        if REPLACEMENT in alone and _BYTE_OF.keys() >= set(spelling):
            return byte_level(spelling)
        return self.codec.decode([token, token])[len(alone) :].encode()  # a text's first token may lose a space


def byte_level(spelling: str) -> bytes:
    """The bytes that a byte-level vocabulary spells so. Any other spelling stands for itself."""
    return bytes(map(_BYTE_OF.__getitem__, spelling)) if _BYTE_OF.keys() >= set(spelling) else spelling.encode()


def read_tokenizer(folder: Folder) -> Tokenizer:
    """The tokenizer of a folder that transformers saved."""
    path = folder.require("tokenizer.json")
    text = read_text(path)
    try:
        codec = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(f"{path} is truncated or corrupt ({one_line(error)}): fetch it again") from error
    settings = folder.optional_json("tokenizer_config.json")
    special = _special_tokens(folder.optional_json("special_tokens_map.json")) | _special_tokens(settings)
    config = read_json(folder.require("config.json"))
    stop_tokens = _end_tokens("config.json", config)
    if isinstance(config.get("text_config"), dict):
        stop_tokens += _end_tokens("config.json", config["text_config"])
    stop_tokens += _end_tokens("generation_config.json", folder.optional_json("generation_config.json"))
    if "eos_token" in special and (end := codec.token_to_id(special["eos_token"])) is not None:
        stop_tokens.append(end)
    source = _template_source(folder, settings)
    return Tokenizer(codec, ChatTemplate(source, special) if source else None, stop_tokens)


def encoding_of(codec: tokenizers.Tokenizer, text: str, special: bool) -> tokenizers.Encoding:
    if len(text) > _LONG_TEXT:  # only the batch call lets other threads run meanwhile
        return codec.encode_batch([text], add_special_tokens=special)[0]
    return codec.encode(text, add_special_tokens=special)


def _expect_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a prompt is not valid Unicode at character {error.start}: pass it as UTF-8") from error


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    entries = {name: settings.get(name) for name in _SPECIAL_NAMES}
    spellings = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}


def _end_tokens(file: str, settings: dict[str, Any]) -> list[int]:
    value = settings.get("eos_token_id")
    token_ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in token_ids):
        raise CheckpointError(f"eos_token_id in {file} must be an integer or a list of them, and is {value!r}")
    return token_ids


def _template_source(folder: Folder, settings: dict[str, Any]) -> str | None:
    if (path := folder.find("chat_template.jinja")) is not None:
        return read_text(path)
    source = settings.get("chat_template")
    if isinstance(source, list):  # several, by name
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    if source is not None and not isinstance(source, str):
        raise CheckpointError(f"chat_template in tokenizer_config.json must be text, and is a {type(source).__name__}")
    return source
