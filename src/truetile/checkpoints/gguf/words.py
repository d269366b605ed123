"""How each pre-tokenizer that a GGUF can name cuts text into words, before byte pairs are merged within each."""

from typing import NamedTuple


class WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is not built from merges
    adds_start: bool = False  # where the file does not say


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD, _MARKS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp tells capitals from small letters in ASCII alone.
_CAPITAL, _SMALL = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"

_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_CAPITAL}*{_SMALL}+|{_LEAD}{_CAPITAL}+{_SMALL}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"

_RULES = {
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): WordRule((_LLAMA3,), whole_words=True, adds_start=True),
    ("dbrx", "smaug-bpe"): WordRule((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): WordRule((_QWEN2,)),
    ("qwen35",): WordRule((_QWEN35,)),
    ("smollm", "refact", "starcoder"): WordRule((r"\p{N}", _GPT2)),
    ("gpt-2", "olmo"): WordRule((_GPT2,)),
    ("tekken",): WordRule((_TEKKEN,), whole_words=True, adds_start=True),
}
WORD_RULES = {name: rule for names, rule in _RULES.items() for name in names}
