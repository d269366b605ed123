"""The README, docs/ and examples/. What takes a process is marked `examples`, and runs only with `-m examples`."""

import argparse
import re
import runpy
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
from manual import Page, commands_of, output_in
from tiny_models import write_tiny_model
from tiny_quantised import tiny_gguf, write_gguf, write_tiny_mlx

from truetile import cli
from truetile.tools.explain.call import parse
from truetile.tools.explain.calls import CALLS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")  # from runpy
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def check_links(page):
    for link in (span.attrs.get("href") or span.attrs["src"] for span in page.spans("link_open") + page.spans("image")):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            assert target.exists(), f"{link} leads to no file"
            assert not anchor or anchor in Page(target).anchors, f"{link} leads to no heading"


def check_files(page):
    """A Python file may be named by any ending of its path, such as `rope/plan.py`."""
    folders = [ROOT / folder for folder in ("src", "tests", "benchmarks", "examples")]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    texts = [span.content for span in page.spans("code_inline")] + [block.text for block in page.blocks]
    for name in re.findall(r"(?<!\S)\w[\w/*]*\.py\b", "\n".join(texts)):
        assert any(file.match(name) for file in files), f"there is no {name}"


def check_flags(page):
    scripts = [script for block in page.blocks for script, _ in block.scripts]
    for words in (words for script in scripts for words in commands_of(script)):
        with stopping_after_argparse():
            if words[:1] == ["truetile"]:
                parser().main(words[1:], "truetile", standalone_mode=False)
            elif words[:2] == ["python", "-m"] and words[2].startswith("truetile."):
                with patch.object(sys, "argv", words[2:]):
                    runpy.run_module(words[2], run_name="__main__")


def parser():
    """The command line, with commands that do nothing once their words are read."""

    def describe(subject, words, **_):
        if subject in CALLS and words:
            parse(CALLS[subject], subject, words)

    root = typer.main.get_command(cli.app)
    for name, command in root.commands.items():
        command.callback = describe if name in ("explain", "tune") else None
    return root


@contextmanager
def stopping_after_argparse():
    class Parsed(BaseException):
        pass

    def parse_and_stop(*arguments, real=argparse.ArgumentParser.parse_args):
        real(*arguments)
        raise Parsed

    with patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), suppress(Parsed):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where commands run. Each name that the manual uses for a model of the reader's own is a tiny random one."""
    folder, long = tmp_path_factory.mktemp("reader"), {"max_position_embeddings": 8192}
    write_tiny_model(folder / "MODEL", **long)
    write_gguf(folder / "model.gguf", *tiny_gguf(folder / "twin", **long))
    write_tiny_mlx(folder / "mlx-folder", folder / "twin", {}, **long)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    return folder


@each_page
def test_links_files_and_flags_exist(path):
    page = Page(path)
    check_links(page)
    check_files(page)
    check_flags(page)


@pytest.mark.examples
@each_page
def test_a_page_runs(path, folder):
    page = Page(path)
    if not any(block.runs and block.language != "text" for block in page.blocks):
        pytest.skip("it has no examples, or marks each as not run")
    page.run(folder)


@pytest.mark.examples
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, folder):
    output_in(folder, sys.executable, path)


def _run(page):
    page.run(page.path.parent)


def _left_out(command):
    return f"<!-- not run: needs a GPU -->\n```sh\n{command}\n```"


@pytest.mark.parametrize(
    ("check", "text", "complaint"),
    [
        (check_links, "| a |\n|---|\n| [b](gone.md) |", "no file"),
        (check_links, "# One `two`\n[a](#one-two) [b](page.md#one)", "page.md#one leads to no heading"),
        (check_files, "`rope/plan.py` and `pytest tests/gone.py`", "no tests/gone.py"),
        (check_flags, _left_out("true && A=b truetile verify MODEL \\\n --gone"), "--gone"),
        (check_flags, _left_out("truetile bench -m MODEL -r many"), "integer"),
        (check_flags, _left_out("truetile tune norm width=8 gone=1"), "gone"),
        (check_flags, _left_out("truetile bench op gone"), "^2$"),
        (check_flags, _left_out("python -m truetile.tools.bench rope --gone"), "^2$"),
        (_run, "```py\n1\n```", "must be python"),
        (_run, "<!-- not run: slow -->\n```python\n1\n```", "only commands"),
        (_run, "```python\nx = 0\n```\n\n```python\n1 / x\n```", '(?s)page.md", line 6.*ZeroDivisionError'),
        (_run, "```sh\nfalse\ntrue\n```", "failed"),
        (_run, "```sh\nfalse && true\ntrue\n```", "before its last line"),
        (_run, "<!-- not run: -->\n```sh\ntrue\n```", "REASON"),
        (_run, "```console\n$ echo a b\na ...\n$ echo c\nd\n```", "echo c printed"),
        (_run, "```sh\ntruetile serve MODEL --gone\n```", "--gone"),
    ],
)
def test_a_broken_page_fails(check, text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text + "\n")
    with pytest.raises((Exception, SystemExit), match=complaint):
        check(Page(tmp_path / "page.md"))
