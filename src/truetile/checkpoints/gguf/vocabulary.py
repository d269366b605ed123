"""The tokenizer that a GGUF holds. It gives the ids that llama.cpp gives."""

import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, pre_tokenizers

from truetile.checkpoints.chat import ChatTemplate
from truetile.checkpoints.gguf.file import GgufFile
from truetile.checkpoints.gguf.words import WORD_RULES, WordRule
from truetile.checkpoints.tokenizer import Tokenizer, encoding_of
from truetile.errors import CheckpointError, InputError, UnsupportedError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
_BAR = "\N{FULLWIDTH VERTICAL LINE}"

# llama.cpp takes these for special tokens whatever type the file gives them, and the first kind for a reply's end.
_ENDINGS = (
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<EOT>", "[EOT]", "[EOS]", "<eos>", f"<{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}>"),
)
_INFILLS = (
    *(f"{space}<{name}>" for space in ("", _SPACE) for name in ("PRE", "SUF", "MID")),
    *("<PAD>", "[PAD]", "<REPO>", "<reponame>"),
)
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

# Turns text that holds no special token into ids.
Cutter = Callable[[str], list[int]]


class GgufTokenizer(Tokenizer):
    def __init__(self, file: GgufFile, rule: WordRule | None) -> None:
        """SentencePiece has no `rule`."""
        tokens = file.array("tokenizer.ggml.tokens", str)
        kinds = file.array("tokenizer.ggml.token_type", int, [TokenType.NORMAL.value] * len(tokens), len(tokens))
        ids = {token: index for index, token in enumerate(tokens)}
        roles = _roles(file, len(tokens), {} if rule else {"unknown": 0, "bos": 1, "eos": 2})
        special = [index for index, kind in enumerate(kinds) if kind != TokenType.NORMAL and kind != TokenType.BYTE]
        hidden = {index for index in special if kinds[index] != TokenType.USER_DEFINED}
        whole = {tokens[index] for index in special if kinds[index] != TokenType.UNUSED}
        whole |= ids.keys() & {*_ENDINGS, *_INFILLS}
        self.whole = {token: ids[token] for token in sorted(whole - {""}, key=lambda t: (-len(t.encode()), ids[t]))}
        self.trimming = set()  # tokens that swallow the white space after them
        if re.search("phi-?3", file.get("general.name", str, ""), re.IGNORECASE):
            self.trimming = {ids[token] for token in whole - {"<unk>", "<s>", "<|endoftext|>"}}

        adds_start = file.get("tokenizer.ggml.add_bos_token", bool, rule is None or rule.adds_start)
        adds_end = file.get("tokenizer.ggml.add_eos_token", bool, False)
        for role in [role for role, added in (("bos", adds_start), ("eos", adds_end)) if added and role not in roles]:
            file.refuse(f"tokenizer.ggml.{role}_token_id", "the id of a token")
        self.start, self.end = [roles["bos"]] if adds_start else [], [roles["eos"]] if adds_end else []

        if rule is None:
            codec, self.cut = _sentence_piece(file, tokens, ids)
        else:
            codec, self.cut = _byte_pairs(file, rule, tokens, ids, set(special) - hidden)
        stop_tokens = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
        stop_tokens |= {ids[token] for token in _ENDINGS if token in ids and kinds[ids[token]] != TokenType.NORMAL}
        source = file.get("tokenizer.chat_template", str, None)
        spellings = {name: tokens[roles[role]] for role, name in _TEMPLATE_NAMES.items() if role in roles}
        super().__init__(codec, ChatTemplate(source, spellings) if source else None, stop_tokens)
        self.unprinted |= hidden

    def _tokens(self, text: str, raw: bool) -> list[int]:
        found = self.encode_bare(text)
        return (found if found[:1] == self.start else self.start + found) + (self.end if raw else [])

    def encode_bare(self, text: str) -> list[int]:
        pieces: list[str | int] = [text]
        for token, index in self.whole.items():  # the longest first, wherever it lies
            if token in text:
                pieces = [part for piece in pieces for part in self._split(piece, token, index)]
        found = []
        for piece in pieces:
            found += [piece] if isinstance(piece, int) else self.cut(piece) if piece else []
        return found

    def _split(self, piece: str | int, token: str, index: int) -> list[str | int]:
        if isinstance(piece, int):
            return [piece]
        first, *others = piece.split(token)
        trimmed = " \t\n\v\f\r" if index in self.trimming else ""
        return [first, *(part for other in others for part in (index, other.lstrip(trimmed)))]


def read_tokenizer(file: GgufFile) -> Tokenizer | None:
    kind = file.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind == "llama":
        return GgufTokenizer(file, None)
    if kind != "gpt2":
        raise UnsupportedError(
            f"{file.path} has the tokenizer {kind!r:.60}, which is not supported: use a model with gpt2 or llama"
        )
    if (name := file.get("tokenizer.ggml.pre", str, None)) not in WORD_RULES:
        cause = "names no pre-tokenizer" if name is None else f"has the unsupported pre-tokenizer {name!r:.60}"
        raise UnsupportedError(f"{file.path} {cause}: use a recent conversion of a model with {', '.join(WORD_RULES)}")
    return GgufTokenizer(file, WORD_RULES[name])


def _roles(file: GgufFile, count: int, defaults: Mapping[str, int]) -> dict[str, int]:
    """The ids of the tokens with a role. Converters write an id outside the vocabulary for one that is absent."""
    given = {
        role: file.get(f"tokenizer.ggml.{role}_token_id", int, defaults.get(role, -1))
        for role in (*_TEMPLATE_NAMES, "eot", "eom")
    }
    return {role: index for role, index in given.items() if 0 <= index < count}


def _byte_pairs(
    file: GgufFile, rule: WordRule, tokens: Sequence[str], ids: Mapping[str, int], literal: set[int]
) -> tuple[tokenizers.Tokenizer, Cutter]:
    """`literal` tokens are stored as plain text, and the others with a printable character for each byte."""
    merges: list[Any] = [tuple(merge.split(" ")) for merge in file.array("tokenizer.ggml.merges", str)]
    for merge in merges:
        if len(merge) != 2 or merge[0] not in ids or merge[1] not in ids or merge[0] + merge[1] not in ids:
            raise CheckpointError(
                f"{file.path} has the merge {' '.join(merge)!r:.60}, which its tokens lack: fetch it again"
            )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = set(to_bytes.alphabet())
    # A byte that has no token is dropped, but only after it has kept its neighbours from merging.
    absent, count = sorted(alphabet - ids.keys()), len(tokens)
    vocabulary = {**ids, **{symbol: count + offset for offset, symbol in enumerate(absent)}}
    codec = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    codec.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # The decoder reads a token as bytes if it can, which would spoil a literal one such as "<café>".
    odd = [tokens[index] for index in literal if not tokens[index].isascii() and set(tokens[index]) <= alphabet]
    respellings = [
        decoders.Replace(tokenizers.Regex(rf"\A{re.escape(token)}\z"), to_bytes.pre_tokenize_str(token)[0][0])
        for token in sorted(odd, key=len, reverse=True)
    ]
    codec.decoder = decoders.Sequence([*respellings, decoders.ByteLevel()])
    return codec, lambda text: [index for index in encoding_of(codec, text, special=False).ids if index < count]


def _sentence_piece(file: GgufFile, tokens: Sequence[str], ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, Cutter]:
    scores = file.array("tokenizer.ggml.scores", float, [0.0] * len(tokens), len(tokens))
    prefix = " " if file.get("tokenizer.ggml.add_space_prefix", bool, True) else ""
    codec = tokenizers.Tokenizer(models.BPE(ids, []))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", len(prefix), 0)])

    def cut(text: str) -> list[int]:
        found = []
        for piece in _merge_by_score((prefix + text).replace(" ", _SPACE), ids, scores):
            spellings = [piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
            if not all(spelling in ids for spelling in spellings):
                raise InputError(f"a prompt holds {piece!r}, and this model has no token for it: remove it")
            found += [ids[spelling] for spelling in spellings]
        return found

    return codec, cut


def _merge_by_score(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[str]:
    """Join the neighbours that make the best token, the leftmost of equals, until none make one.

    The `tokenizers` library ranks pairs and not tokens, so it breaks ties, as in a run of spaces, another way.
    """
    ends = list(range(1, len(text) + 1))  # of the piece that starts at each character, or 0 if none does
    starts = list(range(-1, len(text)))  # of the piece that ends there
    offers: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if 0 < middle < len(text) and (index := ids.get(text[starts[middle] : ends[middle]])) is not None:
            heapq.heappush(offers, (-scores[index], starts[middle], middle, ends[middle]))

    for middle in range(len(text)):
        offer(middle)
    while offers:
        _, start, middle, end = heapq.heappop(offers)
        if ends[start] == middle and ends[middle] == end:
            ends[start], ends[middle], starts[end] = end, 0, start
            offer(start)
            offer(end)
    return [text[start:end] for start, end in enumerate(ends) if end]
