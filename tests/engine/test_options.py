"""Penalties, bias, min-p, log-probabilities and stop strings, against their definitions."""

import math
import random

import pytest
import torch
from tiny_models import END, byte_tokenizer, logits_by_length, random_tokens, write_tiny_model
from tokenizers import Tokenizer as Codec
from tokenizers import decoders, models

import truetile
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.text import Transcript
from truetile.ops.case import same_bits
from truetile.ops.sample.logprobs import logprobs
from truetile.server.logprobs import Offsets

pytestmark = pytest.mark.usefixtures("references")

PROMPT = random_tokens(21, vocabulary=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def engine(folder):
    return truetile.load(folder, device="cpu", chunk_tokens=8)


def all_logits(engine, tokens):
    return torch.stack(list(logits_by_length(engine, tokens, range(1, len(tokens) + 1)).values()))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5, "temperature": 1.0},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.7},
        {"logit_bias": {3: 2.5, 262: 3.0}},
        {"min_p": 0.4, "temperature": 2.0},
        {"min_p": 0.1, "temperature": 1.5, "top_p": 0.8, "repetition_penalty": 1.4, "presence_penalty": 1.0,
         "frequency_penalty": 0.5, "logit_bias": {5: 4}},
    ],
    ids="+".join,
)  # fmt: skip
def test_each_token_is_drawn_from_logits_edited_as_documented(engine, options):
    (reply,) = engine.generate([PROMPT], max_tokens=24, ignore_eos=True, **options)
    plain = {name: value for name, value in options.items() if name in ("temperature", "top_p")}
    assert reply != engine.generate([PROMPT], max_tokens=24, ignore_eos=True, **plain)[0]
    rows, penalty = (
        all_logits(engine, PROMPT + reply.token_ids)[len(PROMPT) - 1 :],
        options.get("repetition_penalty", 1),
    )
    for index, token in enumerate(reply.token_ids):
        row, said = rows[index].clone(), reply.token_ids[:index]
        for seen in {*PROMPT, *said}:
            row[seen] *= 1 / penalty if row[seen] > 0 else penalty
        for seen in set(said):
            row[seen] -= options.get("presence_penalty", 0) + options.get("frequency_penalty", 0) * said.count(seen)
        for biased, bias in options.get("logit_bias", {}).items():
            row[biased] += bias
        odds = (row / options.get("temperature", 1)).softmax(0)
        row[odds < options.get("min_p", 0) * odds.max()] = -math.inf
        assert truetile.sample(row[None], **plain, positions=len(PROMPT) + index).item() == token


def test_log_probabilities_are_those_of_the_unedited_logits(engine):
    options = {"logprobs": 3, "prompt_logprobs": 1, "temperature": 2.0, "logit_bias": {4: 6}}
    (reply,) = engine.generate([PROMPT], max_tokens=5, **options)
    tokens, scores = PROMPT + reply.token_ids, reply.prompt_logprobs + reply.logprobs
    exact = all_logits(engine, tokens[:-1]).double().log_softmax(1)
    assert [len(score.top) for score in scores] == [1] * 20 + [3] * 5
    for token, score, row in zip(tokens[1:], scores, exact, strict=True):
        ids = row.topk(len(score.top)).indices.tolist()
        assert [score.token_id, *dict(score.top)] == [token, *ids]
        assert [score.logprob, *dict(score.top).values()] == pytest.approx(row[[token, *ids]].tolist(), abs=1e-4)


def test_a_prompt_is_scored_without_a_reply(engine):
    one, many = engine.generate([PROMPT[:1], PROMPT], max_tokens=0, prompt_logprobs=0)
    assert (one.prompt_logprobs, one.logprobs, many.token_ids, many.finish_reason) == ([], None, [], "length")
    assert [score.token_id for score in many.prompt_logprobs] == PROMPT[1:]


def test_a_rows_log_probabilities_are_the_same_bits_in_any_batch(device):
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(35, 151937 if device.type == "cuda" else 5003, generator=generator)).to(device)
    logits[1] = logits[1].round()  # ties
    tokens = torch.arange(35, device=device)
    ids, values = logprobs(logits, tokens, 20)
    assert torch.equal(ids[:, 1:], logits.sort(descending=True, stable=True).indices[:, :20])
    torch.testing.assert_close(values.double(), logits.double().log_softmax(1).gather(1, ids), atol=2e-6, rtol=2e-7)
    for row in (0, 1, 33):
        own_ids, own = logprobs(logits[row : row + 1].clone(), tokens[row : row + 1], 4)
        assert torch.equal(own_ids[0], ids[row, :5]) and same_bits(own[0], values[row, :5])


def test_log_probabilities_of_logits_that_are_not_finite():
    logits = torch.tensor([[math.nan, 0.0, -0.0], [math.inf, 1.0, math.inf]])
    ids, values = logprobs(logits, torch.tensor([0, 1]), 2)
    assert ids.tolist() == [[0, 1, 2], [1, 0, 2]]
    assert values.tolist() == [pytest.approx([-math.inf, -math.log(2), -math.log(2)])] * 2


def fallback_tokenizer():
    """A few words, and every other character as byte tokens."""
    spellings = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab", "aab", "本語"]
    codec = Codec(
        models.BPE(dict(zip(spellings, range(261), strict=True)), [("a", "b"), ("a", "ab")], byte_fallback=True)
    )
    codec.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return codec


@pytest.mark.parametrize("make", [byte_tokenizer, fallback_tokenizer])
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(make):
    tokenizer, draw, letters, stopped_early = Tokenizer(make(), None, ()), random.Random(0), "aab\n日本語é🙂", 0
    for _ in range(300):
        tokens = tokenizer.codec.encode("".join(draw.choices(letters, k=12))).ids
        tokens = tokens[: len(tokens) - draw.randrange(2)]  # it may end within a character
        stops = ["".join(draw.choices(letters, k=draw.randint(1, 4))) for _ in range(draw.randrange(4))]
        transcript, text = Transcript(tokenizer, stops), ""
        for count, token in enumerate(tokens, 1):
            piece, stopped = transcript.push(token, count == len(tokens))
            text, whole = text + piece, tokenizer.decode(tokens[:count])
            assert stopped == any(stop in whole for stop in stops)
            if stopped:
                break
        assert text == whole[: min((whole.find(stop) for stop in stops if stop in whole), default=len(whole))]
        stopped_early += stopped
    assert 50 < stopped_early < 250


def byte_tokens(codec, data):
    """A token for each byte. In a fallback vocabulary, a and b are words."""
    tokens = {Tokenizer(codec, None, ()).token_bytes(token): token for token in range(codec.get_vocab_size())}
    return [tokens[bytes([byte])] for byte in data]


@pytest.mark.parametrize(
    ("make", "data", "stop", "count", "text"),
    [
        (byte_tokenizer, b"a\xef\xbf\xbdbb", "\ufffd", 4, "a"),
        (byte_tokenizer, b"a\xffbb", "a\ufffd", 2, ""),
        (byte_tokenizer, b"a\xe6bb", "\ufffd", 3, "a"),
        (byte_tokenizer, b"\xe6\x97\xa5\x97bb", "\ufffd", 4, "日"),
        (fallback_tokenizer, b"a\xef\xbf\xbdbb", "\ufffd", 4, "a"),
        (fallback_tokenizer, b"a\xff\n\nb", "\ufffd", 2, "a"),
        (fallback_tokenizer, b"a\n\n\xff\nb", "a\ufffd", 4, ""),
        (fallback_tokenizer, b"\xe6\x97\xa5b\xffbb", "\ufffd", 5, "日b"),
    ],
)
def test_a_replacement_character_stops_a_reply_as_soon_as_it_is_certain(make, data, stop, count, text):
    transcript = Transcript(Tokenizer(make(), None, ()), [stop])
    pieces, stopped = zip(*(transcript.push(token, False) for token in byte_tokens(make(), data)[:count]), strict=True)
    assert ("".join(pieces), stopped) == (text, (False,) * (count - 1) + (True,))


@pytest.mark.parametrize(
    ("make", "data", "offsets"),
    [
        (byte_tokenizer, b"\xef\xbf\xbdab", [0, 0, 0, 1, 2]),
        (byte_tokenizer, b"\xff\xffa", [0, 1, 2]),
        (byte_tokenizer, b"\xe6\x97a\xe6\xe6\x97\xa5b", [0, 0, 1, 2, 3, 3, 3, 4]),
        (byte_tokenizer, b"\xed\xa0\x80a", [0, 1, 2, 3]),
        (fallback_tokenizer, b"\xef\xbf\xbdab", [0, 0, 0, 1, 2]),
        (fallback_tokenizer, b"\xe6\x97ab", [0, 0, 2, 3]),
        (fallback_tokenizer, b"\n\xff\n\na", [0, 1, 2, 3, 4]),
        (fallback_tokenizer, b"\xc3\xa9\xffa", [0, 0, 2, 3]),
    ],
)
def test_offsets_count_replacement_characters(make, data, offsets):
    assert list(map(Offsets(Tokenizer(make(), None, ()), 0, False), byte_tokens(make(), data))) == offsets


@pytest.mark.parametrize("make", [byte_tokenizer, fallback_tokenizer])
def test_a_letter_lies_at_its_offset_among_any_bytes(make):
    tokenizer, draw = Tokenizer(make(), None, ()), random.Random(0)
    letter, *others = byte_tokens(make(), b"a\n\xff\xed" + "日\ufffd🙂".encode())
    for _ in range(500):
        tokens = draw.choices([letter, letter, *others], k=12)
        offsets, text = list(map(Offsets(tokenizer, 0, False), tokens)), tokenizer.decode(tokens)
        found = [offset for offset, token in zip(offsets, tokens, strict=True) if token == letter]
        assert offsets == sorted(offsets) and found == [index for index, each in enumerate(text) if each == "a"]


def test_a_stop_string_ends_a_reply_at_the_token_that_completes_it(engine):
    letters = dict.fromkeys(engine.tokenizer.codec.encode("abcdef").ids, 100)
    options = {"logit_bias": letters, "temperature": 3.0, "max_tokens": 30}
    (free,) = engine.generate([PROMPT], **options)
    start = free.text.index(stop := free.text[9:12])
    *deltas, last = engine.stream([PROMPT], stop=["z", stop, stop[:2] + "z"], **options)
    assert "".join(delta.text for delta in deltas) + last.text == last.completion.text == free.text[:start]
    assert (last.completion.token_ids, last.completion.finish_reason) == (free.token_ids[: start + 3], "stop")


def test_stop_tokens_can_be_ignored(engine):
    for ignore_eos, count in ((False, 1), (True, 3)):
        (reply,) = engine.generate([PROMPT], max_tokens=3, logit_bias={END: 100}, ignore_eos=ignore_eos)
        assert reply.token_ids == [END] * count


def test_the_fingerprint_follows_what_fixes_the_bits(folder, engine, tmp_path):
    assert truetile.load(folder, device="cpu", draft="lookup", max_batch=2).fingerprint == engine.fingerprint
    other_weights = truetile.load(folder, device="cpu")
    other_weights.weights.layers[1].down[0, 0] += 1
    others = [
        other_weights,
        truetile.load(folder, device="cpu", dtype="bfloat16"),
        truetile.load(write_tiny_model(tmp_path, rope_theta=600.0), device="cpu"),
    ]
    assert len({each.fingerprint for each in (engine, *others)}) == 4
