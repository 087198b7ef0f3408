"""The commands of a shell script, as far as its text alone tells them. Nothing is ever run.

shlex cannot do this: it forgets which quotes a `$` stood in, and splits `$(...)` at its spaces.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mgpu.errors import InputError
from mgpu.recipe.syntax import MOST_BYTES, read_settings

UNKNOWN = "\0"
"""Precedes each part of a word that only running the script could tell."""
# Stand-ins, so that neither quoted spaces nor those in the script's own path split a word.
_FOLDER, _GAP = "\1", "\2"

_PARENS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_EXPANSION = rf"\${_PARENS}|`[^`]*`|\$\{{[^}}]*\}}|\$(?:[A-Za-z_]\w*|[\d@*#?$!])"
_PART = rf"""\\.|'[^']*'|"(?:\\.|{_EXPANSION}|[^"\\])*+"|{_EXPANSION}|(?<==){_PARENS}"""
_WORD = rf"""(?:{_PART}|[^\s;&|()<>'"\\])++"""
_HEREDOC = r"""<<-? *['"]?(?P<tag>\w+).*?\n\t*(?P=tag)(?=\n)"""
_TOKEN = re.compile(
    rf"[^\S\n]+|\\\n|#[^\n]*|{_HEREDOC}|[\d&]?[<>]+&?(?:\s|\\\n)*(?:{_WORD})?"
    rf"|(?P<word>{_WORD})|(?P<end>&&|\|\||[\n;&|()])|(?P<stray>.)",
    re.DOTALL,
)
_DIRNAME = r"dirname(0|\((readlink-f|realpath)0\))"
_OWN_FOLDER = re.compile(rf"\(({_DIRNAME}|cd\({_DIRNAME}\)(&&|;)pwd)\)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_NESTING = dict.fromkeys(["if", "case", "for", "while", "until", "{"], 1)
_NESTING |= dict.fromkeys(["fi", "esac", "done", "}"], -1)


@dataclass(frozen=True)
class Command:
    """One command of a script, with its variables expanded."""

    words: list[str]
    folder: Path
    """Where `cd` has led, from wherever the script is started."""


class Script:
    """Follows a script's variables, `cd` and includes, to collect its commands."""

    def __init__(self, path: Path) -> None:
        self.commands: list[Command] = []
        self.unread: list[str] = []
        """Files that the script includes, but that could not be read."""
        self._home, self._folder = path.absolute().parent, Path()
        self._variables = {"HOME": str(Path.home())}
        self._open: list[Path] = []
        self._read(path, certain=True)

    def _read(self, path: Path, certain: bool) -> None:
        statements = list(_statements(path))
        self._open.append(path.resolve())
        for words, always in statements:
            self._follow(words, certain and always)
        self._open.pop()

    def _follow(self, written: list[str], certain: bool) -> None:
        if written[0] in ("export", "readonly", "local", "declare"):
            written = [word for word in written[1:] if not word.startswith("-")]
        if all(map(_ASSIGNMENT.match, written)):
            for match in filter(None, map(_ASSIGNMENT.match, written)):
                name, plus, text = match.groups()
                value = (self._value(f"${name}") if plus else "") + self._expand(text).replace(_GAP, " ")
                self._variables[name] = value if certain and len(value) <= MOST_BYTES else f"{UNKNOWN}${name}"
            return
        text = _GAP.join(map(self._expand, written)).replace(_FOLDER, str(self._home))
        words = [word for word in text.split(_GAP) if word]
        match words:
            case ["." | "source", name, *_]:
                self._include(name, certain)
            case ["popd", *_] | ["cd"] | ["cd", "-"]:
                self._folder = Path(UNKNOWN)
            case ["cd" | "pushd", *_, name]:
                self._folder /= name if certain else UNKNOWN + name
            case ["for", name, *_] | ["read" | "unset", *_, name]:
                self._variables.pop(name, None)
            case [program, *_] if program not in ("echo", "printf"):
                self.commands.append(Command(words, self._folder))

    def _include(self, name: str, certain: bool) -> None:
        path = self._home / self._folder / name
        try:
            if UNKNOWN not in str(path) and path.is_file() and path.resolve() not in self._open:
                return self._read(path, certain)
        except (InputError, OSError):
            pass  # It may only set up the environment, so the script is still worth reading.
        self.unread.append(name)

    def _expand(self, word: str) -> str:
        return re.sub(rf"{_PART}|^~(?=/|$)|^\(.*", self._part, word, flags=re.DOTALL)

    def _part(self, match: re.Match[str]) -> str:
        text = match[0]
        if text[0] == "'":
            return text[1:-1]
        if text[0] == '"':
            return re.sub(rf'\\[$`"\\\n]|{_EXPANSION}', lambda inner: self._value(inner[0]), text[1:-1])
        value = self._value("$HOME" if text == "~" else text)
        return value if text[0] in "\\~" or UNKNOWN in value else re.sub(r"\s+", _GAP, value)

    def _value(self, text: str) -> str:
        if text[0] == "\\":
            return text[1:].strip("\n")
        bare = re.sub(r'[\s"${}]|--', "", f"({text[1:-1]})" if text[0] == "`" else text)
        # In an included file, BASH_SOURCE is no longer the script.
        if _OWN_FOLDER.fullmatch(re.sub(r"BASH_SOURCE(\[0\])?", "0", bare) if len(self._open) == 1 else bare):
            return _FOLDER
        return self._variables.get(text.strip("${}"), UNKNOWN + text)


def _statements(path: Path) -> Iterator[tuple[list[str], bool]]:
    """Each statement's words as written, and whether its effect is sure to last."""
    text = re.sub(r"\r\n?", "\n", read_settings(path).decode("utf-8-sig", "replace")) + "\n"
    if UNKNOWN in text:
        raise InputError(f"{path} is not UTF-8 text. Give a Nematus training script, or a model's .json.")
    words: list[str] = []
    depth, subshells, chained = 0, 0, False
    for token in _TOKEN.finditer(text):
        if token["stray"]:
            line = text.count("\n", 0, token.start()) + 1
            raise InputError(f"{path}, line {line}: the quote {token[0]} is never closed.")
        if word := token["word"]:
            if not words or word == "{":
                depth += _NESTING.get(word, 0)
            if words or word not in ("then", "else", "do", "{"):
                words.append(word)
        elif end := token["end"]:
            if words:
                yield words, not (depth or subshells or chained)
                words, chained = [], end in ("&&", "||")
            # The patterns of a `case` close brackets that they never opened.
            subshells = max(subshells + {"(": 1, ")": -1}.get(end, 0), 0)
