"""Splits a shell script into simple commands, and their words into what the shell would expand.

`shlex` can't do this: it ends a word inside `$(...)`, and forgets which quotes a `$` stood in.
"""

from __future__ import annotations

import re
from typing import Iterator, List, Literal, NamedTuple

BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
OPERATOR = re.compile(r"&&|\|[|&]?|;;&?|&(?!>)|[;\n()]")
REDIRECTION = re.compile(r"(?:\d*(<<<|<<-?|>>|[<>][&|]?)|&>>?)[ \t]*")
ARRAY = re.compile(r"(\w+\+?=)\(")
PLAIN = re.compile(r"[^ \t\n;&|()<>'\"\\$`]+")
QUOTED = re.compile(r"[^\"\\$`]+")
SINGLE_QUOTED = re.compile(r"'([^']*)'?")
BACKQUOTED = re.compile(r"`([^`]*)`?")
PARAMETER = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
BRACKETS = re.compile(r"\\.|'[^'\n]*'|(?<=\s)#.*|[(){}]")
LOOPS = ("for", "while", "until", "select")
CLOSED_BY = {"if": "fi", "case": "esac", "{": "}", "(": ")", **dict.fromkeys(LOOPS, "done")}
FILLERS = ("then", "else", "elif", "do", "!")
TESTS = ("[", "[[", "test")


class Part(NamedTuple):
    """A piece of a word. Its text is without the quotes or brackets around it."""

    kind: Literal["text", "parameter", "command", "arithmetic", "array"]
    text: str
    is_quoted: bool = False


Word = List[Part]


class Statement(NamedTuple):
    """A simple command, without its redirections."""

    line: int
    words: list[Word]
    is_conditional: bool
    """It is in a branch, a function or a group, and so may never run."""
    is_in_loop: bool
    is_in_background: bool


def statements(text: str) -> Iterator[Statement]:
    """Yield a script's simple commands in order. Wrong syntax is read as far as it goes."""
    blocks: list[str] = []
    is_guarded = False
    pipeline: list[Statement] = []
    for line, words, operator in _commands(text):
        while words and (keyword := _bare(words[0])) in (*CLOSED_BY, *CLOSED_BY.values(), *FILLERS, "function"):
            _open_or_close(keyword, blocks)
            if keyword == "for":
                words = [[Part("text", "read")], *words[1:2]]  # Both give the variable a value that varies.
            else:
                words = words[2 if keyword == "function" else 1 :]
        if words:
            is_conditional = is_guarded or any(block not in LOOPS for block in blocks)
            pipeline.append(Statement(line, words, is_conditional, any(block in LOOPS for block in blocks), False))
            is_test = _bare(words[0]) in TESTS
            is_guarded = operator == "||" or (operator in ("&&", "|") and (is_guarded or is_test))
        _open_or_close(operator, blocks)
        if not operator.startswith(("|", "&&")):
            yield from (statement._replace(is_in_background=operator == "&") for statement in pipeline)
            pipeline = []


def _open_or_close(keyword: str, blocks: list[str]) -> None:
    if keyword in CLOSED_BY:
        blocks.append(keyword)
    elif blocks and CLOSED_BY[blocks[-1]] == keyword:
        blocks.pop()


def _bare(word: Word) -> str:
    """The word's text if it is neither quoted nor expanded, as a keyword has to be."""
    return word[0].text if len(word) == 1 and word[0].kind == "text" and not word[0].is_quoted else ""


def _commands(text: str) -> Iterator[tuple[int, list[Word], str]]:
    """Yield the first line and the words of each command, with the operator that ends it."""
    words: list[Word] = []
    here_documents: list[str] = []
    at, line, counted = 0, 1, 0
    while (at := BLANKS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if not words:
            line, counted = line + text.count("\n", counted, at), at
        if found := REDIRECTION.match(text, at):
            target, at = _word(text, found.end())
            if found[1] in ("<<", "<<-"):
                here_documents.append("".join(part.text for part in target))
        elif found := OPERATOR.match(text, at):
            yield line, words, found[0]
            words, at = [], found.end()
            while found[0] == "\n" and here_documents:
                end = re.compile(rf"(?m)^\t*{re.escape(here_documents.pop(0))}$").search(text, at)
                at = end.end() if end else len(text)
        else:
            word, at = _word(text, at)
            words.append(word)
    yield line, words, "\n"


def _word(text: str, at: int) -> tuple[Word, int]:
    """Read the word that starts at `at`. Return it, and where it ends."""
    if found := ARRAY.match(text, at):
        end = _closing(text, found.end(), "()")
        return [Part("text", found[1]), Part("array", text[found.end() : end])], end + 1
    parts, is_quoted = [], False
    while at < len(text):
        character = text[at]
        if found := (QUOTED if is_quoted else PLAIN).match(text, at):
            part, at = Part("text", found[0], is_quoted), found.end()
        elif found := SINGLE_QUOTED.match(text, at):
            part, at = Part("text", found[1], True), found.end()
        elif character == '"':
            part, at, is_quoted = Part("text", "", True), at + 1, not is_quoted
        elif character == "\\":
            escaped, at = text[at + 1 : at + 2], at + 2
            if escaped == "\n":
                continue
            part = Part("text", f"\\{escaped}" if is_quoted and escaped not in '$`"\\' else escaped, True)
        elif character in "$`":
            part, at = _expansion(text, at)
            part = part._replace(is_quoted=is_quoted)
        else:
            break
        parts.append(part)
    return parts, at


def _expansion(text: str, at: int) -> tuple[Part, int]:
    """Read what starts with a dollar sign or a backquote."""
    if found := BACKQUOTED.match(text, at):
        return Part("command", found[1]), found.end()
    if found := PARAMETER.match(text, at):
        return Part("parameter", found[1]), found.end()
    if text.startswith("${", at):
        end = _closing(text, at + 2, "{}")
        return Part("parameter", text[at + 2 : end]), end + 1
    if text.startswith("$(", at):
        end = _closing(text, at + 2, "()")
        return Part("arithmetic" if text.startswith("$((", at) else "command", text[at + 2 : end]), end + 1
    return Part("text", "$"), at + 1


def _closing(text: str, at: int, pair: str) -> int:
    """Where the bracket that was opened just before `at` closes."""
    depth = 1
    for found in BRACKETS.finditer(text, at):
        depth += (found[0] == pair[0]) - (found[0] == pair[1])
        if not depth:
            return found.start()
    return len(text)
