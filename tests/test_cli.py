"""The command, as a user runs it."""

import errno
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from processes import environment, output_of, python
from tiny_models import REAL_MODEL, write_tiny_model

import truetile
from truetile import cli
from truetile.engine.api import Completion, Delta, Engine
from truetile.tools import console

PROMPTS = ["a somewhat longer prompt", "b", "céad míle"]
PROMPT_OPTIONS = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
PENALISED = {
    "temperature": 1.0,
    "min_p": 0.2,
    "repetition_penalty": 0.5,
    "presence_penalty": -1,
    "frequency_penalty": 2,
}

pytestmark = pytest.mark.usefixtures("references")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(write_tiny_model(folder, num_hidden_layers=1, max_position_embeddings=2048))


@pytest.fixture
def generate(model, capsys):
    def run(*options, model=model):
        capsys.readouterr()
        status = cli.run(["generate", model, "--device", "cpu", "--max-tokens", "6", *options])
        return status, *capsys.readouterr()

    return run


def command(model, *options):
    return ["-m", "truetile", "generate", model, "--prompt", "hello", "--device", "cpu", *options]


def test_version(capsys):
    assert cli.run(["--version"]) == 0
    assert capsys.readouterr().out == f"truetile {truetile.__version__}\n"


@pytest.mark.parametrize(
    "options",
    [{}, {"raw": True}, {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "seed": -3}, {"max_tokens": 0}, PENALISED],
    ids=str,
)
def test_json_is_what_python_gives(model, generate, options):
    words = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    status, out, err = generate(*PROMPT_OPTIONS, "--json", *words)
    fields = ("prompt_token_ids", "token_ids", "text", "hash", "finish_reason")
    completions = truetile.load(model, device="cpu").generate(PROMPTS, **{"max_tokens": 6} | options)
    assert status == 0
    assert list(map(json.loads, out.splitlines())) == [{f: getattr(each, f) for f in fields} for each in completions]
    assert "loading" in err and "PyTorch references" in err


def test_a_stop_string_cuts_the_text(generate):
    _, whole, _ = generate("--prompt", "a", "--max-tokens", "30")
    stop = next(character for character in whole[5:] if character.isalnum())
    _, cut, _ = generate("--prompt", "a", "--max-tokens", "30", "--stop", "never", "--stop", stop)
    assert cut == whole.partition(stop)[0] + "\n"


def test_texts_come_whole_and_in_order(model, generate):
    status, out, err = generate(*PROMPT_OPTIONS, "--dtype", "bfloat16")
    completions = truetile.load(model, device="cpu", dtype="bfloat16").generate(PROMPTS, max_tokens=6)
    assert (status, out) == (0, "".join(f"{each.text}\n" for each in completions))
    assert "bfloat16" in err


def test_text_is_printed_as_soon_as_its_turn_comes(capsys):
    ended, printed = Completion([], [], "", "stop"), []

    def deltas():
        for delta in (Delta(1, "x"), Delta(0, "a"), Delta(2, "!", ended), Delta(0, "b", ended), Delta(1, "y", ended)):
            yield delta
            printed.append(capsys.readouterr().out)

    console.print_text(deltas(), 3)
    assert printed == ["", "a", "", "b\nx", "y\n!\n"]


def test_a_terminal_gets_bars_on_stderr(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with console.showing_progress() as progress:
        progress("downloading [/x]", 1, 4)
    out, err = capsys.readouterr()
    assert out == "" and "downloading [/x]" in err and "25%" in err


def assert_refused(outcome, cause):
    status, out, err = outcome
    *before, last = err.splitlines()
    assert status != 0 and out == ""
    assert last.startswith("error: ") and cause in last
    assert all("..." in line for line in before), "only progress may come before the error"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--temperature", "nan"], "temperature"),
        (["--top-k", "-1"], "top_k"),
        (["--top-p", "2"], "top_p"),
        (["--seed", str(2**70)], "seed"),
        (["--max-tokens", "many"], "--max-tokens"),
        (["--max-tokens", "-1"], "--max-tokens"),
        (["--dtype", "int8"], "dtype"),
        (["--device", "tpu\n"], "device"),
        (["--device", "cuda:99"], "GPU"),
        (["--stream"], "--stream"),
        (["--prompt", "x" * 3000], "context"),
        (["--prompt", "\udcff"], "prompt"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_option_gets_one_line(generate, options, cause):
    assert_refused(generate("--prompt", "a", *options), cause)


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "command"), (["dance"], "dance"), (["generate", "m"], "--prompt")]
)
def test_a_usage_error_gets_one_line(capsys, arguments, cause):
    assert_refused((cli.run(arguments), *capsys.readouterr()), cause)


def test_a_folder_without_a_model_gets_one_line(generate, tmp_path):
    assert_refused(generate("--prompt", "a", model=str(tmp_path)), "config.json")


def failing_with(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (failing_with(torch.OutOfMemoryError("HIP out of memory.\nTried to allocate 2 GiB")), "out of memory"),
        (failing_with(MemoryError()), "out of memory"),
        (lambda *arguments, **options: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
        (failing_with(OSError(errno.ENOSPC, "No space left on device")), "No space"),
    ],
)
def test_running_out_gets_one_line(generate, monkeypatch, stream, cause):
    monkeypatch.setattr(Engine, "stream", stream)
    assert_refused(generate("--prompt", "a"), cause)


def test_a_bug_keeps_its_traceback(generate, monkeypatch):
    monkeypatch.setattr(Engine, "stream", failing_with(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        generate("--prompt", "a")


def test_a_closed_pipe_ends_in_silence(model):
    reader, writer = os.pipe()
    os.close(reader)
    finished = python(*command(model), stdout=writer)
    os.close(writer)
    assert finished.returncode != 0
    assert "PyTorch references" in finished.stderr.splitlines()[-1]


def test_ctrl_c_ends_in_silence(model):
    with subprocess.Popen(
        [sys.executable, *command(model, "--max-tokens", "2000", *["--prompt", "more"] * 64)],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert err.splitlines()[-1] == b"[1 of 65]"


def test_the_interpreter_says_so_and_an_ascii_terminal_is_no_error(model, generate):
    options = ("--raw", "--max-tokens", "3", "--dtype", "float32")
    finished = python(*command(model, *options), TRITON_INTERPRET="1", PYTHONIOENCODING="ascii")
    _, expected, _ = generate("--prompt", "hello", *options)
    assert not expected.isascii()
    assert (finished.returncode, finished.stdout) == (0, re.sub(r"[^\0-\x7f]", "?", expected)), finished.stderr
    assert "interpreter" in finished.stderr


def test_doctor_names_the_interpreter():
    assert "Triton's interpreter" in output_of("-m", "truetile", "doctor", TRITON_INTERPRET="1")


@pytest.mark.skipif("TRUETILE_TEST_MODEL" in os.environ, reason="the answer is that of the whole SmolLM2")
def test_smollm_answers(generate):
    status, out, _ = generate("--prompt", "What is the capital of France?", "--max-tokens", "20", model=REAL_MODEL)
    assert (status, out) == (0, "The capital of France is Paris.\n")
