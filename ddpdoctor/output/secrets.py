"""Hides passwords, tokens and keys, by what stands before them or by their shape.

A pattern is compiled only for a text that has its cue, so a report without secrets costs little. No pattern may read
the same stretch of text from many starts: a repeat is bounded, or a look-behind lets it start only once in a word.
"""

from __future__ import annotations

import os
import re
from itertools import islice
from typing import Any, Iterator, Tuple

from ddpdoctor.output.code_words import is_code
from ddpdoctor.output.secret_names import CUES, Holds, holds, is_secrets_name

Span = Tuple[int, int]

HIDDEN = "<hidden>"
MIN_RANDOM_LENGTH = 8
MAX_WORDS_OF_A_COMMAND = 16
# How much of a value is read to judge it. Only a secret is read to its end, and no search starts inside one.
GLANCE = 200

QUOTE = r"\\{0,7}[\"'`‘’“”]"
GAP = r"(?:\s|\\\n)"
NAMED = (
    r"(?<![\w.-])(?P<name>[\w.-]+)(?=(?:"
    rf"(?:{QUOTE})?\]?[^\S\n]*(?:: ?(?:str|bytes|\w{{0,9}}Str|Optional\[\w+\]|str \| None) *)?"
    r"(?P<assigned>:=|=>|[=!]==?|[=:]|%3[Dd])[^\S\n]*(?:\n\s*(?=[\"']))?"
    rf"|{QUOTE}(?P<listed>,)\s*(?:(?:type=\w+, *)?default *= *)?(?=[bruf]?{QUOTE})"
    r"|(?P<tag>>)(?=[^<\n]{1,999}</)"
    rf"|(?:{QUOTE})?{GAP}+(?:(?:is|was|provided):? +)?"
    r")(?P<value>))"
)
OPENING = r"(?:(?:Secret\w{0,9}|str|bytes)?[(\[])?(?i:[bruf]{0,2})(\\{0,7})(\"\"\"|'''|[\"'`‘“])"
CLOSING_QUOTES = {"‘": "’", "“": "”"}
BARE_VALUE = r"(?:[^\s&;,\"'\\]|[&;,](?![\w.-]{1,40}=|[\"'])(?=\S)|\\(?![\\\"'n])(?=\S)|[\"'](?=\w))*"
CAN_HAVE_SPACES = r"(?i)(?:pass(?:word|wd|phrase|code)?|pwd?|secret)$"
REST_OF_A_SETTING = r"(?:(?![,;]? (?:#|[\"']?[\w.-]{1,40}[\"']?(?:=|: )))[^\n])*"
# What stands for a secret and is none: a variable, a field of a format string, a placeholder.
REFERENCE = (
    r"\$(?:[A-Z][A-Z_]*\d?|[a-z]+_[a-z_]+|token|password|env:\w+)|\$[{(].*|\{\{?[\w.\[\]()'\"]*\}{0,2}|%\w+%|%s"
    r"|<[^<>]*>?|[*.…]+|None|True|False|null|true|false|str|bytes|bool|int|lambda|await|not|VALUE(?:,\.\.\.)?"
)
# Tokens whose issuers give them a known start.
SHAPES = (
    r"(?<![\w-])(?:(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[abeprs]-|wandb_v1_|nvapi-|pypi-AgE|npm_"
    r"|dckr_pat_|gsk_|AIza|ya29\.)(?=[a-z_-]{0,40}[A-Z0-9]|[a-z]{24})[\w-]{16,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
)
SHAPE_CUES = "hf_ ghp_ gho_ ghu_ ghs_ ghr_ _pat_ glpat sk- _live_ xox _v1_ nvapi pypi npm_ gsk_ aiza ya29 akia asia eyj"
PARAMETER = r"(?:key|sig|signature|code|auth|pass|pwd?|sas|jwt|ticket|session|sid)=([^\s&\"'<>)]+)"
# Each is under its cue, and the group that takes part is the secret.
CREDENTIALS = {
    "authorization": rf"(?i)authorization(?:{QUOTE})?\]?\s{{0,40}}[:=,]\s{{0,40}}(?:[bf]?{QUOTE})?"
    r"(?:(?:digest|oauth|aws4[\w-]{0,20}) ([^\n']+)|(?:(?:bearer|basic|token|api-?key|key|negotiate|ntlm|bot) +"
    r"|(?-i:[A-Z][A-Za-z-]{1,15}) +(?=\S{8}))?((?!bearer\b)[^\s\"'\\,]+))",
    "bearer": r"(?i)\bbearer +((?!(?-i:[a-z]{1,14})\b(?![-.=+/]\S))[^\s\"'\\,]+)",
    "basic": r"\bBasic +((?=[a-z]{0,40}[A-Z0-9])(?![A-Z][a-z]*\b)[\w+/]{12,}=*)",
    "cookie": rf"(?i)\bcookie(?:{QUOTE})?\]? ?[:=,] *(?:b?{QUOTE})?([\w.-]{{1,80}}=[^\n\"']+)",
    "auth": r"(?i)auth ?=? ?\( ?[^(),\n]{1,80}, ?[\"']([^\"'\n]+)",
    "curl": r"\bcurl\b[^\n|;&]{0,300}? (?:-[a-zA-Z]{1,8}u +|--user=)[\"']?([^\s\"':$]{1,80}:[^\s\"'$][^\s\"']*)",
    "login": r"login\((?:key ?= ?|[^(),\n=]{1,80}, ?)?[\"']([^\"'\n]+)[\"']\)",
    "-stdin": r"\b(?:echo|printf) +(?:-n +)?[\"']?([^\s\"'|]{1,2000})[\"']? *\|[^|\n]{0,200}-stdin",
    "?": rf"(?i)\?{PARAMETER}",
    "&": rf"(?i)&(?:amp;)?{PARAMETER}",
    "@": r"(?<![\w/:.\[-])(?!mailto:)[\w.-]{1,64}:([^\s@/:\"'\[\]]{1,200})@[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}:\d",
    "hooks": r"(?:hooks\.slack\.com/services|/api/webhooks)/([\w/-]+)",
    "/services/t": r"/services/(T[A-Z0-9]{6,12}/B[A-Z0-9]{6,12}/\w+)",
    "/bot": r"/bot(\d{6,12}:[\w-]{20,})",
    "private key": r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n){0,9}([\w+/=]{16,}(?:(?:\s|\\n){1,9}[\w+/=]+)*)",
    **dict.fromkeys(SHAPE_CUES.split(), SHAPES),
}
# Commands that take a secret after a flag whose name doesn't say so.
SECRET_FLAGS = {
    "login": ("-p", "-t", "-k"),
    "sshpass": ("-p",),
    "mysql": ("-p",),
    "redis-cli": ("-a",),
    "curl": ("-u", "-U", "--user", "--proxy-user"),
}
TAKE_A_KEY_AFTER_LOGIN = r"(?i)(?:wandb|huggingface.cli|hf\W+auth|swanlab|comet|vault)(?:\.exe)?[\s\"',\\]+$"
BETWEEN_WORDS = r"(?:[\\\"']{0,4},\s*(?=\\?[\"'])|[\\\"']{0,4}(?:[ \t]|\\\n)+|\n(?=\S+(?:\n|$)))"


def without_secrets(value: Any, key: str = "") -> Any:
    """Copy a JSON value, with each secret in it replaced by `<hidden>`."""
    own = (os.environ.get(name, "").strip("\"' \t\r\n") for name in os.environ if is_secrets_name(name))
    return _copy(value, key, [secret for secret in own if len(secret) >= MIN_RANDOM_LENGTH])


def _copy(value: Any, key: str, own_secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _copy(item, name, own_secrets) for name, item in value.items()}
    if not isinstance(value, (str, list)) or not value:
        return value
    if is_secrets_name(key):
        return HIDDEN
    if isinstance(value, str):
        return _hide(value, own_secrets)
    if not all(isinstance(item, str) for item in value):
        return [_copy(item, key, own_secrets) for item in value]
    # Among the words of a command, or lines of code, a name and its value can be in different items.
    lines = iter(_hide("\n".join(value), own_secrets).split("\n"))
    return ["\n".join(islice(lines, item.count("\n") + 1)) for item in value]


def _hide(text: str, own_secrets: list[str]) -> str:
    """Replace the secrets in a text, which keeps its number of lines."""
    pieces: list[str] = []
    done = 0
    for start, end in sorted(_secrets_in(text, own_secrets), key=lambda span: (span[0], -span[1])):
        if end > max(start, done):
            pieces += [text[done:start], HIDDEN] if start > done or not pieces else []
            pieces.append(f"\n{HIDDEN}" * text.count("\n", max(start, done), end))
            done = end
    return "".join(pieces) + text[done:]


def _secrets_in(text: str, own_secrets: list[str]) -> Iterator[Span]:
    """Ask each finder whose cue is in the text."""
    lowered = text.lower()
    finders = {_after_names: CUES, _in_urls: ["://"], _in_commands: SECRET_FLAGS, _cut_off_from_its_name: ["…"]}
    for find, cues in finders.items():
        if any(cue in lowered for cue in cues):
            yield from find(text)
    for cue, pattern in CREDENTIALS.items():
        for found in re.finditer(pattern, text) if cue in lowered else ():
            if not _is_reference(found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)
    for secret in own_secrets:
        yield from (found.span() for found in re.finditer(re.escape(secret), text))


def _after_names(text: str) -> Iterator[Span]:
    """Find the values of names such as `API_KEY`, however they are assigned, listed or passed."""
    done = 0
    for found in re.finditer(NAMED, text):
        if found.start() >= done and holds(found["name"]) is not Holds.NO_SECRET:
            secret = _secret_after(text, found)
            if secret:
                done = secret[1]
                yield secret


def _secret_after(text: str, found: re.Match[str]) -> Span | None:
    """Where the value of a secret's name lies, unless it is no secret."""
    name, start = found["name"], found.start("value")
    if text.startswith((":", "//"), start):
        return None
    if found["tag"]:
        end = text.index("<", start)
        return (start, end) if _is_secret(text[start:end], holds(name)) else None
    glance, is_quoted = _value_at(text, start, start + GLANCE)
    value = text[slice(*glance)]
    if not _is_secret(value, _holds_here(text, found, value)) or (not is_quoted and _is_expression(text, glance, name)):
        return None
    (start, end), _ = _value_at(text, start, len(text))
    if not is_quoted and found["assigned"] and re.search(CAN_HAVE_SPACES, name):
        end = _end_of_phrase(text, end, found)
    return start, end


def _end_of_phrase(text: str, end: int, found: re.Match[str]) -> int:
    """Where a password without quotes ends, given the end of its first word.

    In a file of settings it has the rest of the line, up to a comment or the next name. A shell ends it at a space.
    """
    if found["assigned"] == "=" and found.start("value") == found.end("name") + 1:
        starts_a_line = re.search(r"(?:\A|\n|: )\Z", text[max(0, found.start() - 2) : found.start()])
        if found["name"].startswith("-") or found["name"].isupper() or not starts_a_line:
            return end
    rest = re.compile(REST_OF_A_SETTING).match(text, end)
    return end + len(rest[0].rstrip(" \t\r,)]}\"'`")) if rest else end


def _holds_here(text: str, found: re.Match[str], value: str) -> Holds:
    """What a name says of the text after it. A flag is followed by its value, but a word in a sentence seldom is."""
    name, kind = found["name"], holds(found["name"])
    if found["assigned"]:
        return kind
    if found["listed"]:  # A plain word is more likely in a list of field names than in a pair.
        return Holds.MAYBE if kind is Holds.TOKEN and name.isalpha() and name.islower() else kind
    if name.startswith("-"):
        return Holds.NO_SECRET if value.startswith("--") else kind
    before = text[max(0, found.start() - 60) : found.start()]
    if re.search(r"\b(?:ENV|setenv|setx|set -\w+) +$|\bmachine \S+\s+login \S+\s+$", before):
        return kind
    return Holds.NO_SECRET if kind is Holds.MAYBE and not before.lower().endswith("api ") else Holds.MAYBE


def _value_at(text: str, start: int, limit: int) -> tuple[Span, bool]:
    """Where the value that starts here lies, and whether it is in quotes. An open quote ends with its line."""
    opening = re.compile(OPENING).match(text, start)
    if opening:
        escapes, quote = opening.groups()
        closing = re.escape(escapes + CLOSING_QUOTES.get(quote, quote))
        character = "(?s:.)" if len(quote) == 3 else "."
        body = re.compile(rf"(?:(?!{closing})(?:\\.|{character}))*").match(text, opening.end(), limit)
        return (body.span() if body else (start, start)), True
    bare = re.compile(BARE_VALUE).match(text, start, limit)
    value = bare[0] if bare else ""
    return (start, start + len(value if value.startswith(("$", "{")) else value.rstrip(")]}`"))), False


def _is_secret(value: str, kind: Holds) -> bool:
    if kind is Holds.NO_SECRET or not value.strip(" \t([{") or _is_reference(value):
        return False
    if kind is Holds.MAYBE:
        return _looks_random(value)
    return kind is Holds.PASSWORD or not re.fullmatch(r"-?\d{1,6}", value)


def _is_reference(value: str) -> bool:
    return bool(re.fullmatch(REFERENCE, value))


def _is_expression(text: str, span: Span, name: str) -> bool:
    """Whether a value without quotes is code that fetches a secret, such as `args.token` or `getpass()`."""
    value, after = text[slice(*span)], text[span[1] : span[1] + 3]
    if re.fullmatch("[a-z_.]+", value):
        is_passed_on = after.startswith((",", ")")) and name.endswith(re.split("[_.]", value)[-1])
        if is_passed_on or ("." in value and is_secrets_name(value)) or after == " + ":
            return True
    is_a_call = re.match(r"(?:[a-z_][a-z_.]{2,80}|Optional|Union)[(\[](?:[a-z_\[(\d-]*$|[\"'])", value)
    return bool(is_a_call) or is_code(value)


def _looks_random(value: str) -> bool:
    """Whether a word mixes letters and digits, or small and capital letters, more than a name or a path would."""
    if len(value) < MIN_RANDOM_LENGTH or not re.fullmatch(r"[\w+=!#%*@$~^-][\w+/=!#%*@$~^.-]*", value):
        return False
    changes = len(re.findall(r"[A-Za-z]\d|\d(?=[A-Za-z])|[a-z][A-Z](?![a-z]{2})", value))
    return changes > max(1, len(re.findall("[_./-]", value)) - len(value) // 16)


def _in_urls(text: str) -> Iterator[Span]:
    """Find what stands between `://` and `@`."""
    for found in re.finditer(r"://((?:(?!://)[^\s\"])+)", text):
        login = _login_in(found[1], ends_the_text=found.end() == len(text))
        if login != "git" and not all(map(_is_reference, login.split(":"))):
            yield found.start(1), found.start(1) + len(login)


def _login_in(url: str, ends_the_text: bool) -> str:
    """The user and password that start a URL, after its scheme, or "". A password can hold `/` and `@`."""
    authority = url.partition("/")[0]
    user, colon, password = authority.partition(":")
    has_password = bool(colon and re.fullmatch(r"[\w.%+@$-]*", user))
    if re.match(r"\d{1,5}(?![\w@!#%*+=^~$&-])", password):  # It may be a host and its port.
        has_password &= not re.search(r"\.|localhost", user) and bool(re.search(r"@[\w-]+[.:/]", url))
    if not has_password or re.search(r"@[\w-]+\.[\w.:-]+$", authority):
        return authority.rpartition("@")[0]
    if "@" in url:
        return url.rpartition("@")[0]
    is_cut_off = ends_the_text and (url.endswith("…") or _looks_random(password))
    return url if is_cut_off and password[:1] not in "${<" and not password.rstrip("…").isdigit() else ""


def _in_commands(text: str) -> Iterator[Span]:
    """Find the secrets that commands such as `wandb login` take, in a line of shell or in a list of words."""
    done = 0
    for command in re.finditer(rf"(?<![\w.-])({'|'.join(SECRET_FLAGS)})(?![\w.-])", text):
        for start, end in _in_arguments(text, command) if command.start() >= done else ():
            done = end
            yield start, end


def _in_arguments(text: str, command: re.Match[str]) -> Iterator[Span]:
    """Find the values of one command's secret flags, and the key that it may take without a flag."""
    flags, before = SECRET_FLAGS[command[1]], text[max(0, command.start() - 80) : command.start()]
    takes_a_key = command[1] == "login" and re.search(TAKE_A_KEY_AFTER_LOGIN, before)
    previous = ""
    for position, word in islice(_words_from(text, command.end()), MAX_WORDS_OF_A_COMMAND):
        is_the_key = takes_a_key and not word.startswith("-") and previous not in ("--host", "--entity", *flags)
        if is_the_key and re.fullmatch("(?:[a-z]{1,7}|[a-z]+(?:ed|ful|ing|ly))[.,:]?", word):
            return  # A sentence goes on.
        is_joined = word[:2] in flags and len(word) > 2
        if (is_the_key or is_joined or previous in flags) and not _is_reference(word.rpartition(":")[2]):
            (start, end), _ = _value_at(text, position, len(text))
            yield start + 2 if is_joined else start, end
            if is_the_key and (_looks_random(word) or not previous.startswith("-")):
                return
        previous = word


def _words_from(text: str, position: int) -> Iterator[tuple[int, str]]:
    """Yield where each further word of a command starts, with any quote, and the word."""
    while True:
        gap = re.compile(BETWEEN_WORDS).match(text, position)
        if not gap:
            return
        (start, position), is_quoted = _value_at(text, gap.end(), gap.end() + GLANCE)
        if start == position or text[start:position] in SECRET_FLAGS or (not is_quoted and text[start] in "|&#>"):
            return
        yield gap.end(), text[start:position]


def _cut_off_from_its_name(text: str) -> Iterator[Span]:
    """Find a random word at the start of a line's excerpt, since whatever named it is gone."""
    for found in re.finditer(r"…[^\s…]*", text):
        words = re.compile(r"[\w+/-]+").finditer(text, *found.span())
        yield from (word.span() for word in words if _looks_random(word[0]))
