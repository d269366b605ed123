"""A GGUF's tokenizer. The same vocabularies meet llama.cpp's own in test_conversions.py."""

import random

import pytest
from gguf import TokenType
from tiny_models import END, START, TURN
from tiny_quantised import byte_vocabulary, piece_vocabulary, write_gguf

from truetile.checkpoints.gguf.file import GgufFile
from truetile.checkpoints.gguf.vocabulary import read_tokenizer
from truetile.checkpoints.text_stream import TextStream
from truetile.errors import InputError


@pytest.fixture
def tokenizer_of(tmp_path):
    def made(metadata, added=(), **keys):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        metadata["tokenizer.ggml.tokens"] = metadata["tokenizer.ggml.tokens"] + list(added)
        metadata["tokenizer.ggml.token_type"] = metadata["tokenizer.ggml.token_type"] + list(dict(added).values())
        return read_tokenizer(GgufFile(write_gguf(tmp_path / "vocabulary.gguf", metadata)))

    return made


def pieces(tokenizer, text, raw=True):
    return [tokenizer.codec.id_to_token(token) for token in tokenizer.encode(text, raw=raw)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "It|'|S| 12345|  | camelCase|!|\n|\n|/|x"),
        ("smollm", "It|'|S| |1|2|3|4|5|  | camelCase|!|\n|\n|/|x"),
        ("llama-bpe", "It|'S| |123|45|  | camelCase|!\n\n|/x"),
        ("qwen2", "It|'S| |1|2|3|4|5|  | camelCase|!\n\n|/x"),
        ("tekken", "It|'S| |1|2|3|4|5|  | camel|Case|!\n\n/|x"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(tokenizer_of, name, words):
    text, cutter = words.replace("|", ""), tokenizer_of(byte_vocabulary(), pre=name).codec.pre_tokenizer
    assert "|".join(text[start:end] for _, (start, end) in cutter.pre_tokenize_str(text)) == words


def test_only_some_pre_tokenizers_take_whole_words_and_add_a_start(tokenizer_of):
    added = {"ab": TokenType.NORMAL}
    assert pieces(tokenizer_of(byte_vocabulary(), added, pre="qwen2"), "ab") == ["a", "b"]
    assert pieces(tokenizer_of(byte_vocabulary(), added, pre="llama-bpe"), "ab") == ["<s>", "ab"]
    flipped = tokenizer_of(byte_vocabulary(), added, pre="llama-bpe", add_bos_token=False, add_eos_token=True)
    assert pieces(flipped, "ab") == ["ab", "</s>"]


def test_the_start_token_is_added_once(tokenizer_of):
    tokenizer = tokenizer_of(byte_vocabulary(), add_bos_token=True)
    assert tokenizer.encode("hi", raw=False)[:2] == [START, TURN]
    assert pieces(tokenizer, "<s>a") == pieces(tokenizer, "a") == ["<s>", "a"]
    bare = tokenizer_of(byte_vocabulary() | {"tokenizer.chat_template": "<turn>"}, add_bos_token=True)
    assert bare.encode("hi", raw=False) == [START, TURN]


def test_special_tokens_are_matched_longest_first_and_printed_by_type(tokenizer_of):
    added = {"<é": TokenType.USER_DEFINED, "é-b>": TokenType.CONTROL, "[PAD]9": TokenType.UNUSED}
    tokenizer = tokenizer_of(byte_vocabulary(), added)
    assert pieces(tokenizer, "<é-b><é[PAD]9") == ["<", "é-b>", "<é", *"[PAD]9"]
    assert tokenizer.decode([260, 261, 262, START, 259]) == "<ézq"


def test_stop_tokens_come_from_roles_and_from_names(tokenizer_of):
    added = {"<|im_end|>": TokenType.CONTROL, "<|endoftext|>": TokenType.NORMAL, "<done>": TokenType.CONTROL}
    tokenizer = tokenizer_of(byte_vocabulary(), added, eot_token_id=262, eom_token_id=-1)
    assert tokenizer.stop_tokens == {END, 260, 262}
    assert tokenizer.encode("<|endoftext|>", raw=True) == [261]


def test_a_byte_with_no_token_is_dropped_and_still_parts_its_neighbours(tokenizer_of):
    tokens = [token.replace("x", "xx") for token in byte_vocabulary()["tokenizer.ggml.tokens"]]
    assert pieces(tokenizer_of(byte_vocabulary(), tokens=tokens), "zxqzq") == ["z", "q", "zq"]


def test_sentence_pieces(tokenizer_of):
    tokenizer = tokenizer_of(piece_vocabulary())
    assert pieces(tokenizer, "abc") == ["<s>", "▁a", "bc"]
    assert pieces(tokenizer, "c     c") == ["<s>", "▁", "c", "▁▁▁▁", "▁", "c"]
    assert pieces(tokenizer, "é</s>a") == ["<s>", "▁", "<0xC3>", "<0xA9>", "</s>", "▁a"]
    assert pieces(tokenizer, "") == ["<s>"] and tokenizer.stop_tokens == {2}
    assert pieces(tokenizer_of(piece_vocabulary(), add_space_prefix=False), "ab") == ["<s>", "ab"]
    tokens = [token.replace("<0xC3>", "<spare>") for token in piece_vocabulary()["tokenizer.ggml.tokens"]]
    with pytest.raises(InputError, match="holds 'é'"):
        pieces(tokenizer_of(piece_vocabulary(), tokens=tokens), "é")


@pytest.mark.parametrize("vocabulary", [byte_vocabulary, piece_vocabulary])
def test_text_comes_back_whole_and_streamed(tokenizer_of, vocabulary):
    tokenizer, draw = tokenizer_of(vocabulary()), random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices("abczq  \né日😀", k=draw.randint(0, 12)))
        token_ids, stream = tokenizer.encode(text, raw=True), TextStream(tokenizer)
        assert tokenizer.decode(token_ids) == "".join(map(stream.push, token_ids)) + stream.rest() == text
