"""Cuts MLIR text into tokens, one at a time: shapes and literals need rules of their own."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tensorweld.errors import Location, ParseError
from tensorweld.formats.limits import MAX_NESTING, check_nesting

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?:\s++|//[^\n]*+)*+
    ( [A-Za-z_][\w$.]*+             # word
    | %[\w$.-]++(?:\#\d++)?         # value
    | \#-\} | \{-\# | ->
    | [@^\#!][\w$.-]++              # symbol, block, attribute or type name
    | -?0x[0-9a-fA-F]++
    | -?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?
    | .?                            # punctuation, or nothing at the end
    )""",
    re.VERBOSE | re.ASCII,
)
_STRING_REST = re.compile(r'(?:[^"\\\n]++|\\.)*+"')
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,32}|[0-9]{1,40})")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_KEPT_COLUMNS = 400  # A line may hold a whole model's weights; a location keeps only its start.


class Lexer:
    """`token` is the next token, at `start:end` of the text. It is empty at the end of the text."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text.removeprefix("\ufeff")
        self.file = file
        self.token = ""
        self.start = self.end = self.previous_end = 0
        self._depth = 0
        self._line, self._line_start, self._counted = 1, 0, 0
        self.advance()

    def advance(self) -> str:
        """Moves to the next token, and returns the one it leaves."""
        token = self.token
        self.resume(self.end)
        return token

    def resume(self, offset: int) -> None:
        """Moves to the first token from `offset`."""
        match = _TOKEN.match(self.text, offset)
        assert match, "the pattern matches the empty string"
        self.previous_end = offset
        self.token = match[1]
        self.start, self.end = match.span(1)
        if self.token == '"':
            self.end = self._string_end()
            self.token = self.text[self.start : self.end]

    def _string_end(self) -> int:
        # `find` is many times faster than a pattern, which matters for a blob of weights.
        end = self.text.find('"', self.end)
        if end >= 0 and self.text[end - 1] != "\\" and self.text.find("\n", self.end, end) < 0:
            return end + 1
        match = _STRING_REST.match(self.text, self.end)
        if match is None:
            raise self.error("this string is never closed")
        return match.end()

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.resume(self.end)
        return True

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                raise self.expected(f"'{token}'")

    def at_word(self) -> bool:
        return self.token[:1].isalpha() or self.token[:1] == "_"

    def word(self) -> str:
        if not self.at_word():
            raise self.expected("a name")
        return self.advance()

    def integer(self) -> int:
        if not _INTEGER.fullmatch(self.token):
            raise self.expected("an integer")
        token = self.advance()
        return int(token, 16 if "x" in token else 10)

    def string(self) -> str:
        if not self.token.startswith('"'):
            raise self.expected("a string")
        return unquote(self.advance())

    def symbol(self) -> str:
        if self.accept("@"):
            return self.string()
        if not self.token.startswith("@"):
            raise self.expected("a symbol such as @main")
        return self.advance()[1:]

    def listed(self, opener: str, item: Callable[[], T]) -> list[T]:
        """Items between brackets, separated by commas."""
        self.expect(opener)
        closer = _CLOSERS[opener]
        items: list[T] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                raise self.expected(f"',' or '{closer}'")
            if not (items and self.token == closer == ">"):  # StableHLO's structures may end with a comma.
                items.append(item())
        return items

    def skip(self) -> str:
        """Moves past one token, or past a whole bracketed group, and returns its text."""
        start = self.start
        closers: list[str] = []
        while True:
            if self.token in _CLOSERS:
                closers.append(_CLOSERS[self.token])
            elif closers and self.token == closers[-1]:
                closers.pop()
            elif self.token in ("", ")", "]", "}"):
                raise self.expected(f"'{closers[-1]}'" if closers else "more of this operation")
            self.advance()
            if not closers:
                return self.text[start : self.previous_end]

    def starts_line(self) -> bool:
        return self.text.find("\n", self.previous_end, self.start) >= 0

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Wraps each recursive rule, so that deep nesting is an error and not a stack overflow."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            check_nesting(self._depth, self.location(self.start))
        yield
        self._depth -= 1

    def here(self) -> Location:
        """The next token's place. Lines are counted from the last call, so all calls take linear time."""
        if newlines := self.text.count("\n", self._counted, self.start):
            self._line += newlines
            self._line_start = self.text.rfind("\n", self._counted, self.start) + 1
        self._counted = self.start
        column = self.start - self._line_start + 1
        kept = self._line_text(self._line_start, _KEPT_COLUMNS) if column < _KEPT_COLUMNS else ""
        return Location(self.file, self._line, column, kept)

    def location(self, offset: int) -> Location:
        """Any place, for an error: this counts lines from the top."""
        start = self.text.rfind("\n", 0, offset) + 1
        line = self._line_text(start, offset - start + _KEPT_COLUMNS)
        return Location(self.file, self.text.count("\n", 0, start) + 1, offset - start + 1, line)

    def _line_text(self, start: int, length: int) -> str:
        return self.text[start : start + length].partition("\n")[0].rstrip("\r")

    def error(self, problem: str, offset: int | None = None, fix: str = "") -> ParseError:
        return ParseError(problem, where=self.location(self.start if offset is None else offset), fix=fix)

    def expected(self, what: str) -> ParseError:
        if not self.token:
            return self.truncated(what, self.previous_end)
        shown = self.token if len(self.token) <= 40 else self.token[:37] + "..."
        return self.error(f"expected {what}, found {shown!r}")

    def truncated(self, what: str, offset: int) -> ParseError:
        fix = "check that the file was written or copied in full"
        return self.error(f"expected {what}, but the text ends here", offset, fix)


def unquote(token: str) -> str:
    """The contents of a string token. MLIR escapes each byte of a character on its own."""
    if "\\" not in token:
        return token[1:-1]
    return _ESCAPE.sub(_unescape, token[1:-1].encode(errors="replace")).decode(errors="replace")


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)
