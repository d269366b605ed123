"""Chat templates, special tokens and streamed text."""

import random
from types import SimpleNamespace

import pytest
import tokenizers
from tiny_models import END, START, TURN, byte_tokenizer, edit_json, write_tiny_model
from tokenizers import decoders, models, pre_tokenizers, processors

from truetile.checkpoints.chat import ChatTemplate
from truetile.checkpoints.folder import Folder
from truetile.checkpoints.text_stream import TextStream
from truetile.checkpoints.tokenizer import Tokenizer, read_tokenizer
from truetile.engine.text import Transcript
from truetile.errors import CheckpointError, InputError
from truetile.server.logprobs import Offsets

HELLO = [{"role": "user", "content": "<é> {{ 7 * 7 }} {% raw %}"}]


def with_byte_fallback(decoder):
    """A SentencePiece vocabulary, with few enough bytes that random runs of them often make characters."""
    pieces = ["▁", "▁a", "b", "▁▁", "é", "\ufffd", *(f"<0x{byte:02X}>" for byte in " \né日😀".encode())]
    codec = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(dict.fromkeys(pieces))}, []))
    codec.decoder = decoder
    codec.add_special_tokens(["<s>"])
    return codec


LLAMA_DECODERS = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
CODECS = {
    "byte level": byte_tokenizer(),
    "byte fallback": with_byte_fallback(decoders.Sequence(LLAMA_DECODERS)),
    "metaspace": with_byte_fallback(decoders.Metaspace()),
}


@pytest.mark.parametrize("name", CODECS)
def test_streamed_pieces_join_to_the_whole_text(name):
    codec, draw = CODECS[name], random.Random(0)
    tokenizer = Tokenizer(codec, None, ())
    for _ in range(1500):
        token_ids = draw.choices(range(codec.get_vocab_size() + 2), k=draw.randint(0, 12))
        stream = TextStream(tokenizer)
        assert "".join(map(stream.push, token_ids)) + stream.rest() == codec.decode(token_ids)


@pytest.mark.parametrize("name", CODECS)
def test_the_bytes_of_tokens_join_to_their_text_within_another(name):
    tokenizer = Tokenizer(CODECS[name], None, ())
    if name == "byte level":
        token_ids = tokenizer.encode(text := " a\n\x7f\xad日\ufffd😀", raw=True)
    else:
        pieces, text = ["▁a", "<0xC3>", "<0xA9>", "▁▁", "\ufffd", "é"], " aé  \ufffdé"
        token_ids = list(map(tokenizer.codec.token_to_id, pieces))
    assert b"".join(map(tokenizer.token_bytes, token_ids)) == text.encode()
    assert tokenizer.token_bytes(9999) is None


def test_a_character_is_streamed_as_soon_as_it_is_whole():
    tokenizer = Tokenizer(byte_tokenizer(), None, ())
    assert list(map(TextStream(tokenizer).push, tokenizer.encode("a日é", raw=True))) == ["a", "", "", "日", "", "é"]


def test_a_token_that_ends_within_a_character_streams_those_before_it():
    (spelling, _), *_ = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str("a日😀\ufffd")
    pieces = sorted({spelling[start : start + size] for start in range(len(spelling)) for size in (1, 2, 3, 5)})
    codec, draw = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [])), random.Random(0)
    codec.decoder = decoders.ByteLevel()
    for _ in range(300):
        token_ids, stream, text = draw.choices(range(len(pieces)), k=12), TextStream(Tokenizer(codec, None, ())), ""
        for count, token in enumerate(token_ids, 1):
            text += stream.push(token)
            assert text == codec.decode(token_ids[:count]).removesuffix("\ufffd")


def test_the_byte_tokens_of_a_character_share_its_offset():
    codec = CODECS["byte fallback"]
    token_ids = map(codec.token_to_id, [*(f"<0x{byte:02X}>" for byte in "日日".encode()), "b", "b"])
    assert list(map(Offsets(Tokenizer(codec, None, ()), 0, False), token_ids)) == [0, 0, 0, 1, 1, 1, 2, 3]


@pytest.mark.parametrize(("name", "spelling"), [("byte fallback", "<0x0A>"), ("byte level", "ÿ")])
def test_a_long_run_of_bytes_is_not_decoded_again_for_each(name, spelling):
    codec, decoded = CODECS[name], []
    tokenizer, token = Tokenizer(codec, None, ()), codec.token_to_id(spelling)
    tokenizer.codec = SimpleNamespace(
        id_to_token=codec.id_to_token,
        decode=lambda token_ids: decoded.append(len(token_ids)) or codec.decode(token_ids),
    )
    transcript, offsets = Transcript(tokenizer, ["stop"]), Offsets(tokenizer, 0, False)
    assert [offsets(token) for _ in range(500)][-1] >= 498
    assert "".join(transcript.push(token, index == 499)[0] for index in range(500)) == codec.decode([token] * 500)
    assert sum(decoded) < 20 * 500


def test_the_start_token_is_never_doubled_and_no_prompt_is_cut(tmp_path):
    codec = byte_tokenizer()
    codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    codec.enable_truncation(4)
    codec.enable_padding(length=99)
    codec.save(str(write_tiny_model(tmp_path) / "tokenizer.json"))
    tokenizer = read_tokenizer(Folder(tmp_path))
    assert tokenizer.encode("hello", raw=False)[:2] == [START, TURN]
    plain = tokenizer.encode("hello", raw=True)
    assert (plain[0], len(plain)) == (START, 6) and tokenizer.encode("<s>hello", raw=True) == plain


def test_where_a_template_comes_from(tmp_path):
    def rendered():
        tokenizer = read_tokenizer(Folder(tmp_path))
        return tokenizer.codec.decode(tokenizer.encode("hi", raw=False), skip_special_tokens=False)

    settings = write_tiny_model(tmp_path) / "tokenizer_config.json"
    assert rendered() == "<s><turn>user\nhi</s><turn>assistant\n"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "{{ bos_token }}named"}]
    edit_json(settings, chat_template=named, bos_token={"content": "<turn>", "lstrip": False})
    assert rendered() == "<turn>named"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    (tmp_path / "chat_template.jinja").unlink()
    settings.unlink()
    with pytest.raises(InputError, match=r"no chat template.*--raw"):
        rendered()


def test_stop_tokens_come_from_every_file(tmp_path):
    edit_json(write_tiny_model(tmp_path, eos_token_id=3) / "generation_config.json", eos_token_id=[4, 5])
    assert read_tokenizer(Folder(tmp_path)).stop_tokens == {3, 4, 5, END}
    edit_json(tmp_path / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(CheckpointError, match="eos_token_id in generation_config"):
        read_tokenizer(Folder(tmp_path))


def test_templates_render_as_in_transformers():
    transformers = pytest.importorskip("transformers")
    source = """{{ bos_token }}
    {% for message in messages %}
        {% if tools is not none or documents %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }} {{ message | tojson(indent=2) }}{% endgeneration %}
        {{ message.content }}{{ unset }}{{ strftime_now("%Y") | length }}
    {% endfor %}
    {%- if add_generation_prompt %} go{% endif %}\n"""
    peer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="<s>")
    ours = ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO)
    assert ours == peer.apply_chat_template(HELLO, chat_template=source, tokenize=False, add_generation_prompt=True)
    assert "{{ 7 * 7 }}" in ours and "49" not in ours


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_one_line_error(source, cause):
    with pytest.raises(CheckpointError, match=f"^the chat template failed.*{cause}.*$"):
        ChatTemplate(source, {}).render(HELLO)
