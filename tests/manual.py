"""Reads a page of the manual, and runs its examples. docs/architecture.md has the rules that a page follows."""

import doctest
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import dropwhile, groupby
from os import defpath, environ, pathsep
from pathlib import Path

from markdown_it import MarkdownIt
from processes import environment

_SHELLS = ("sh", "console")
_NOT_RUN = re.compile(r"<!-- not run: \S.* -->\n")
_ORIGIN = re.compile(r"http://[\w.:]+")
_TRITON_VERSION = re.compile(r"(?<=[Tt]riton[ =])\d[\d.]*")
_SECONDS = 600


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int  # of its opening fence
    runs: bool

    @property
    def scripts(self):
        """Each piece of shell, with the output that the page shows for it, or None."""
        if self.language != "console":
            return [(self.text, None)] if self.language == "sh" else []
        return [tuple(piece.split("\n", 1)) for piece in re.split(r"(?m)^\$ ", self.text)[1:]]


class Page:
    def __init__(self, path):
        self.path = path
        self.tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))

    def spans(self, kind):
        return [span for token in self.tokens for span in token.children or () if span.type == kind]

    @property
    def anchors(self):
        """As GitHub derives them."""
        titles = (self.tokens[at + 1] for at, token in enumerate(self.tokens) if token.type == "heading_open")
        texts = ("".join(span.content for span in title.children) for title in titles)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}

    @property
    def blocks(self):
        found = []
        for before, token in zip([None, *self.tokens], self.tokens, strict=False):
            if token.type not in ("fence", "code_block"):
                continue
            line = token.map[0] + 1
            mark = before.content if before and before.type == "html_block" and "not run" in before.content else None
            block, place = Block(token.info, token.content, line, mark is None), f"{self.path.name}:{line}"
            assert block.runs or _NOT_RUN.fullmatch(mark), f"{place} must be marked as <!-- not run: REASON -->"
            assert block.language in ("python", "text", *_SHELLS), f"{place} must be python, sh, console or text"
            assert block.language in _SHELLS or block.runs, f"{place} is marked, and only commands may be left out"
            assert block.language != "console" or block.text.startswith("$ "), f"{place} must start with a command"
            found.append(block)
        return found

    @property
    def program(self):
        """Its Python blocks as one, each line where it is on the page, so that a traceback points there."""
        text = ""
        for block in self.blocks:
            if block.language == "python":
                text += "\n" * (block.line - text.count("\n")) + block.text
        return text

    def run(self, folder):
        """Run the commands and then the program, which is the client of any server that they started."""
        program = self.program
        with ExitStack() as servers:
            for script, shown in (script for block in self.blocks if block.runs for script in block.scripts):
                if script.startswith("truetile serve "):
                    program = _redirected(program, servers.enter_context(_serving(script, folder)))
                    continue
                earlier_lines = script.rstrip().rpartition("\n")[0]
                assert "&&" not in earlier_lines, f"{script} has && before its last line, where bash ignores a failure"
                printed = output_in(folder, "bash", "-euo", "pipefail", "-c", script)
                assert shown is None or _matches(shown, printed), f"{script} printed:\n{printed}"
            if program:
                loader = "import sys; exec(compile(sys.argv[1], sys.argv[2], 'exec'))"
                output_in(folder, sys.executable, "-c", loader, program, self.path)


def commands_of(script):
    """The words of each simple command, without the variables that are set for it."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for is_operator, command in groupby(words, lambda word: word in ("&&", "||", "|", ";")):
            if not is_operator:
                yield list(dropwhile(re.compile(r"\w+=|do$").match, command))


def output_in(folder, *command):
    """The standard output of a command that must succeed, on a machine that seems to have no GPU."""
    finished = subprocess.run(command, capture_output=True, timeout=_SECONDS, **_as_a_user(folder))
    assert finished.returncode == 0, f"{command[-1]} failed:\n{finished.stdout}{finished.stderr}"
    return finished.stdout


def _as_a_user(folder):
    path = f"{Path(sys.executable).parent}{pathsep}{environ.get('PATH', defpath)}"
    direct = f"127.0.0.1,{environ.get('no_proxy', environ.get('NO_PROXY', ''))}"
    return {"cwd": folder, "text": True, "env": environment(PATH=path, CUDA_VISIBLE_DEVICES="", no_proxy=direct)}


def _matches(shown, printed):
    """`...` stands for any text, and one version of Triton for another."""
    shown, printed = (_TRITON_VERSION.sub("N", text) for text in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@contextmanager
def _serving(script, folder):
    """The origin of a server that takes a free port, since the usual one may be someone else's."""
    (command,) = commands_of(script)
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, **_as_a_user(folder)) as server:
        try:
            said = ""
            while not (line := server.stderr.readline()).startswith("serving "):
                assert line, f"{script} failed:\n{said}"
                said += line
            yield _ORIGIN.search(line)[0]
        finally:
            server.terminate()
        said = server.communicate(timeout=_SECONDS)[1]
    assert server.returncode == 0, said


def _redirected(program, origin):
    assert set(_ORIGIN.findall(program)) <= {"http://127.0.0.1:8000"}, "a client must name the default address"
    return _ORIGIN.sub(origin, program)
