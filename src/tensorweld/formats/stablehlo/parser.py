"""Parses the structure of a file: operations in the generic form, regions, and the names of values."""

from collections.abc import Callable, Sequence

from tensorweld.errors import ParseError
from tensorweld.formats.stablehlo.attributes import AttributeParser
from tensorweld.formats.stablehlo.lexer import Lexer
from tensorweld.formats.stablehlo.syntax import Argument, Operation, ParsedFile, Region

_SHORT_NAMES = {"module": "builtin.module", "func": "func.func", "call": "func.call", "return": "func.return"}


class Parser(AttributeParser):
    """`pretty_form` reads the rest of an op whose name is not quoted."""

    def __init__(self, lexer: Lexer, pretty_form: Callable[["Parser", Operation], None]) -> None:
        super().__init__(lexer)
        self._pretty_form = pretty_form
        self._result_count = 0
        self._open = [Region([])]  # The regions being read, outermost first.
        self._levels: dict[str, int] = {}  # For each visible value, its region's place in `_open`.

    def source(self) -> ParsedFile:
        lexer = self.lexer
        source = ParsedFile([], {})
        blobs: dict[str, str] = {}
        while lexer.token:
            if lexer.token == "{-#":
                blobs |= self._resources()
            elif lexer.token[0] in "#!":
                self._alias(source)
            else:
                source.operations.append(self._operation())
        self.fill_resources(blobs)
        return source

    def _alias(self, source: ParsedFile) -> None:
        name = self.lexer.advance()
        self.lexer.expect("=")
        if name.startswith("!"):
            self.define_type(name)
        elif self.lexer.token == "loc":
            source.locs[name] = self.loc()
        else:
            self.aliases[name] = self.attribute()

    def _resources(self) -> dict[str, str]:
        """Reads `{-# dialect_resources: { builtin: { name: "0x..." } } #-}`; the groups do not matter."""
        lexer = self.lexer
        blobs = {}
        lexer.expect("{-#")
        while not lexer.accept("#-}"):
            if lexer.accept(",") or lexer.accept("}"):
                continue
            name = lexer.string() if lexer.token.startswith('"') else lexer.word()
            lexer.expect(":")
            if not lexer.accept("{"):
                blobs[name] = lexer.advance()
        return blobs

    def _operation(self) -> Operation:
        lexer = self.lexer
        operation = Operation("", lexer.here())
        if lexer.token.startswith("%"):
            operation.results = self._result_names()
        if lexer.token.startswith('"'):
            operation.name = lexer.string()
            self.generic_form(operation)
        elif lexer.token in _SHORT_NAMES or (lexer.at_word() and "." in lexer.token):
            operation.name = _SHORT_NAMES.get(lexer.token, lexer.token)
            lexer.advance()
            self._pretty_form(self, operation)
        else:
            raise lexer.expected("an operation" if len(self._open) == 1 else "an operation or '}'")
        operation.loc = self.loc()
        self._define_results(operation)
        return operation

    def _result_names(self) -> list[str]:
        lexer = self.lexer
        names: list[str] = []
        while not names or lexer.accept(","):
            name = self.new_name()
            count = lexer.integer() if lexer.accept(":") else 1
            self._result_count += count
            if count < 1 or self._result_count > len(lexer.text):  # Each result needs a type in the text.
                raise lexer.error(f"{name} cannot stand for {count} results")
            names += [name, *(f"{name}#{index}" for index in range(1, count))]
        lexer.expect("=")
        return names

    def _define_results(self, operation: Operation) -> None:
        named, declared = len(operation.results), len(operation.result_types)
        if named and named != declared:
            raise ParseError(f"{named} results are named, but {declared} have types", where=operation.where)
        for name in operation.results:
            if name in self._levels:
                raise ParseError(f"{name} is defined twice", where=operation.where)
            self._levels[name] = len(self._open) - 1

    def generic_form(self, operation: Operation) -> None:
        """`(operands) <{properties}> (regions) {attributes} : (types) -> types`"""
        lexer = self.lexer
        operation.operands = lexer.listed("(", self.operand)
        if lexer.accept("<"):
            operation.attributes = self.dictionary()
            lexer.expect(">")
        if lexer.token == "(":
            isolated = operation.name in ("func.func", "builtin.module")
            operation.regions = lexer.listed("(", self.isolated_region if isolated else self.region)
        operation.attributes |= self.optional_dictionary()
        lexer.expect(":")
        self.function_type(operation)

    def function_type(self, operation: Operation) -> None:
        start = self.lexer.start
        signature = self.signature()
        given, declared = len(operation.operands), len(signature.operands)
        if given != declared:
            raise self.lexer.error(f"there are {given} operands, but {declared} have types", start)
        operation.operand_types, operation.result_types = signature.operands, signature.results

    def new_name(self) -> str:
        token = self.lexer.token
        if not token.startswith("%") or len(token) == 1 or "#" in token:
            raise self.lexer.expected("a name such as %x")
        return self.lexer.advance()

    def operand(self) -> str:
        lexer = self.lexer
        name = lexer.token.removesuffix("#0")
        level = self._levels.get(name)
        if level is None:
            if name.startswith("%") and lexer.end < len(lexer.text):
                raise lexer.error(f"{lexer.token} is not defined")
            raise lexer.expected("a value such as %x")
        for region in self._open[level + 1 :]:
            region.captures[name] = None
        lexer.advance()
        return name

    def argument(self) -> Argument:
        name = self.new_name()
        self.lexer.expect(":")
        return Argument(name, self.type(), self.loc())

    def region(self, arguments: Sequence[Argument] = ()) -> Region:
        """One block in braces. Its arguments are those given, or else those of its label."""
        lexer = self.lexer
        start = lexer.start
        lexer.expect("{")
        region = Region(list(arguments) or self._label())
        for argument in region.arguments:
            if argument.name in self._levels:
                raise lexer.error(f"{argument.name} is defined twice", start)
            self._levels[argument.name] = len(self._open)
        self._open.append(region)
        with lexer.nested():
            while not lexer.accept("}"):
                region.operations.append(self._operation())
        self._close(self._open.pop())
        return region

    def isolated_region(self, arguments: Sequence[Argument] = ()) -> Region:
        """The body of a function or module, which sees no value from outside."""
        outer, self._levels = self._levels, {}
        region = self.region(arguments)
        self._levels = outer
        return region

    def _label(self) -> list[Argument]:
        if not self.lexer.token.startswith("^"):
            return []
        self.lexer.advance()
        arguments = self.lexer.listed("(", self.argument) if self.lexer.token == "(" else []
        self.lexer.expect(":")
        return arguments

    def _close(self, region: Region) -> None:
        for argument in region.arguments:
            del self._levels[argument.name]
        for operation in region.operations:
            for name in operation.results:
                del self._levels[name]
