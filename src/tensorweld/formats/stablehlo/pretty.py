"""Parses the pretty forms of ops into the operands and attributes of their generic forms."""

import re
from collections.abc import Callable, Mapping

from tensorweld.formats.stablehlo import syntax
from tensorweld.formats.stablehlo.lexer import Lexer
from tensorweld.formats.stablehlo.parser import Parser
from tensorweld.formats.stablehlo.syntax import Argument, Operation

# What a pretty form calls an attribute, and its name in the generic form. A number stands for the
# position of an attribute that is written with no name.
_NAMES: Mapping[str, Mapping[str | int, str]] = {
    "broadcast": {"sizes": "broadcast_sizes"},
    "broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "compare": {0: "comparison_direction", 1: "compare_type"},
    "concatenate": {"dim": "dimension"},
    "dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "dynamic_iota": {"dim": "iota_dimension"},
    "dynamic_slice": {"sizes": "slice_sizes"},
    "fft": {"type": "fft_type", "length": "fft_length"},
    "get_dimension_size": {"dim": "dimension"},
    "iota": {"dim": "iota_dimension"},
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "reverse": {"dims": "dimensions"},
    "rng": {"distribution": "rng_distribution"},
    "rng_bit_generator": {"algorithm": "rng_algorithm"},
    "set_dimension_size": {"dim": "dimension"},
    "transpose": {"dims": "permutation"},
}
_WINDOW_NAMES = {
    "stride": "window_strides",
    "pad": "padding",
    "lhs_dilate": "lhs_dilation",
    "rhs_dilate": "rhs_dilation",
    "reverse": "window_reversal",
}
_KNOWN_DIALECTS = frozenset({"stablehlo", "mhlo", "chlo", "check"})
_FLOAT_FORMAT = re.compile(r"e([0-9]{1,9})m([0-9]{1,9})")
_BLOCK_ARGUMENTS = re.compile(r"\(\s*+(?:%[\w$.-]++\s*+:|\)\s*+\{)")


def parse_source(text: str, file: str) -> syntax.ParsedFile:
    return Parser(Lexer(text, file), _pretty_form).source()


def _pretty_form(parser: Parser, op: Operation) -> None:
    dialect, _, name = op.name.partition(".")
    form = _FORMS.get(f"stablehlo.{name}" if dialect == "mhlo" else op.name)
    if form:
        form(parser, op)
    elif dialect in _KNOWN_DIALECTS and parser.lexer.token == "(":
        parser.generic_form(op)
    elif dialect in _KNOWN_DIALECTS:
        _common(parser, op)
    elif dialect == "sdy":
        _sharding(parser, op)
    else:
        _foreign(parser, op)


def _common(parser: Parser, op: Operation) -> None:
    """The form of most ops: `%a, %b, name = value {attributes} : types`."""
    _items(parser, op)
    # A tensor literal has already taken the only type, as in `check.expect_eq_const %a, dense<1> : T`.
    if op.results or not any(isinstance(value, syntax.Dense) for value in op.attributes.values()):
        _tail(parser, op)
    else:
        op.attributes |= parser.optional_dictionary()


def _items(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer
    names = _NAMES.get(op.name.partition(".")[2], {})
    position = 0
    more = lexer.token not in (":", "{")
    while more:
        if lexer.token.startswith("%"):
            op.operands.append(parser.operand())
        elif isinstance(item := parser.untyped(), str) and lexer.accept("="):
            op.attributes[names.get(item, item)] = _named_value(parser)
        else:
            op.attributes[names.get(position, str(position))] = item
            position += 1
        more = lexer.accept(",")


def _named_value(parser: Parser) -> syntax.Attribute:
    """A value, or a pair such as `[0] x [1]`."""
    value = parser.untyped()
    return [value, parser.untyped()] if parser.lexer.accept("x") else value


def _tail(parser: Parser, op: Operation) -> None:
    """`{attributes} : types`. With no arrow, the last of the types are the results'."""
    lexer = parser.lexer
    op.attributes |= parser.optional_dictionary()
    lexer.expect(":")
    if lexer.token == "(":
        parser.function_type(op)
        return
    types = parser.types()
    if lexer.accept("->"):
        op.result_types = parser.result_types()
    else:
        op.result_types = types[-(len(op.results) or 1) :]


def _operands(parser: Parser) -> list[str]:
    operands = [parser.operand()] if parser.lexer.token.startswith("%") else []
    while operands and parser.lexer.accept(","):
        operands.append(parser.operand())
    return operands


def _keyword_attributes(parser: Parser, op: Operation) -> None:
    if parser.lexer.accept("attributes"):
        op.attributes |= parser.dictionary()


def _module(parser: Parser, op: Operation) -> None:
    if parser.lexer.token.startswith("@"):
        op.attributes["sym_name"] = parser.lexer.symbol()
    _keyword_attributes(parser, op)
    op.regions = [parser.isolated_region()]


def _function(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer
    if lexer.token in ("public", "private", "nested"):
        op.attributes["sym_visibility"] = lexer.advance()
    op.attributes["sym_name"] = lexer.symbol()
    entries = lexer.listed("(", lambda: _function_argument(parser))
    arguments = [argument for argument, _ in entries]
    results: list[syntax.Type] = []
    if lexer.accept("->"):
        results = (
            lexer.listed("(", lambda: _function_result(parser)) if lexer.token == "(" else [parser.type()]
        )
    op.attributes["function_type"] = syntax.Signature(
        tuple(argument.type for argument in arguments), tuple(results)
    )
    op.attributes["arg_attrs"] = [attributes for _, attributes in entries]
    _keyword_attributes(parser, op)
    # Only a private function may be declared without a body.
    if lexer.token == "{" or op.attributes.get("sym_visibility") != "private":
        op.regions = [parser.isolated_region(arguments)]


def _function_argument(parser: Parser) -> tuple[Argument, syntax.Attributes]:
    name = ""
    if parser.lexer.token.startswith("%"):
        name = parser.new_name()
        parser.lexer.expect(":")
    type, attributes = parser.type(), parser.optional_dictionary()
    return Argument(name, type, parser.loc()), attributes


def _function_result(parser: Parser) -> syntax.Type:
    type = parser.type()
    parser.optional_dictionary()
    return type


def _return(parser: Parser, op: Operation) -> None:
    op.attributes = parser.optional_dictionary()
    op.operands = _operands(parser)
    op.attributes |= parser.optional_dictionary()
    if op.operands:
        parser.lexer.expect(":")
        start = parser.lexer.start
        op.operand_types = parser.types()
        if len(op.operand_types) != len(op.operands):
            raise parser.lexer.error(f"expected the types of {len(op.operands)} values", start)


def _call(parser: Parser, op: Operation) -> None:
    op.attributes["callee" if op.name == "func.call" else "call_target_name"] = parser.lexer.symbol()
    op.operands = parser.lexer.listed("(", parser.operand)
    _tail(parser, op)


def _composite(parser: Parser, op: Operation) -> None:
    op.attributes["name"] = parser.lexer.string()
    op.operands = _operands(parser)
    if parser.lexer.token == "(":
        op.regions = parser.lexer.listed("(", parser.region)
    _tail(parser, op)


def _constant(parser: Parser, op: Operation) -> None:
    if parser.lexer.token == "(":
        parser.generic_form(op)
        return
    op.attributes = parser.optional_dictionary()
    start = parser.lexer.start
    value = op.attributes["value"] = parser.attribute()
    if not isinstance(value, syntax.Dense):
        raise parser.lexer.error("expected a tensor literal such as dense<1.0> : tensor<f32>", start)
    op.result_types = (value.type,)


def _slice(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer

    def bounds() -> tuple[int, int, int]:
        start = lexer.integer()
        lexer.expect(":")
        return start, lexer.integer(), lexer.integer() if lexer.accept(":") else 1

    op.operands = [parser.operand()]
    ranges = lexer.listed("[", bounds)
    for index, name in enumerate(("start_indices", "limit_indices", "strides")):
        op.attributes[name] = [entry[index] for entry in ranges]
    _tail(parser, op)


def _tuple_element(parser: Parser, op: Operation) -> None:
    op.operands = [parser.operand()]
    parser.lexer.expect("[")
    op.attributes["index"] = parser.lexer.integer()
    parser.lexer.expect("]")
    _tail(parser, op)


def _barrier(parser: Parser, op: Operation) -> None:
    op.attributes = parser.optional_dictionary()
    if parser.lexer.accept("("):
        parser.lexer.expect(")")
    else:
        _common(parser, op)


def _reduce_precision(parser: Parser, op: Operation) -> None:
    op.operands = [parser.operand()]
    parser.lexer.expect(",", "format", "=")
    match = _FLOAT_FORMAT.fullmatch(parser.lexer.token)
    if match is None:
        raise parser.lexer.expected("a format such as e8m23")
    parser.lexer.advance()
    op.attributes = {"exponent_bits": int(match[1]), "mantissa_bits": int(match[2])}
    _tail(parser, op)


def _dot_general(parser: Parser, op: Operation) -> None:
    _items(parser, op)
    numbers: syntax.Attributes = {}
    for role in "batching", "contracting":
        pair = op.attributes.pop(f"{role}_dims", [[], []])
        if not isinstance(pair, list) or len(pair) != 2:
            raise parser.lexer.error(f"{role}_dims must be a pair such as [1] x [0]")
        numbers[f"lhs_{role}_dimensions"], numbers[f"rhs_{role}_dimensions"] = pair
    op.attributes["dot_dimension_numbers"] = numbers
    _tail(parser, op)


def _convolution(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer
    op.operands = lexer.listed("(", parser.operand)
    lexer.expect("dim_numbers", "=")
    op.attributes["dimension_numbers"] = parser.convolution_layouts()
    lexer.expect(",", "window", "=")
    start = lexer.start
    for name, value in parser.dictionary().items():
        if name not in _WINDOW_NAMES:
            raise lexer.error(f"a window has no {name!r}; it may have {', '.join(_WINDOW_NAMES)}", start)
        op.attributes[_WINDOW_NAMES[name]] = value
    _tail(parser, op)


def _top_k(parser: Parser, op: Operation) -> None:
    parser.lexer.expect("(")
    _items(parser, op)
    parser.lexer.expect(")")
    _tail(parser, op)


def _reduce(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer
    tensors: list[str] = []
    initial = []
    while not tensors or lexer.accept(","):
        lexer.expect("(")
        tensors.append(parser.operand())
        lexer.expect("init", ":")
        initial.append(parser.operand())
        lexer.expect(")")
    op.operands = tensors + initial
    applied = lexer.word() if lexer.accept("applies") else ""
    lexer.expect("across", "dimensions", "=")
    op.attributes["dimensions"] = parser.untyped()
    op.attributes |= parser.optional_dictionary()
    lexer.expect(":")
    parser.function_type(op)
    op.regions = [_applying(applied, op) if applied else _reducer(parser)]


def _applying(name: str, op: Operation) -> syntax.Region:
    """The region that `applies name` is short for."""
    tensor = op.operand_types[0]
    type = (
        syntax.Tensor(tensor.dtype, (), tensor.quantization) if isinstance(tensor, syntax.Tensor) else tensor
    )
    apply = Operation(name, op.where, ["result"], ["lhs", "rhs"], result_types=(type,))
    finish = Operation("stablehlo.return", op.where, operands=["result"])
    return syntax.Region([Argument("lhs", type), Argument("rhs", type)], [apply, finish])


def _reducer(parser: Parser) -> syntax.Region:
    """Arguments are written as a pair for each tensor, but the block takes all the firsts first."""
    lexer = parser.lexer
    lexer.expect("reducer")
    running, new = [], []
    while lexer.accept("("):
        running.append(parser.argument())
        lexer.expect(",")
        new.append(parser.argument())
        lexer.expect(")")
    return parser.region(running + new)


def _while(parser: Parser, op: Operation) -> None:
    lexer = parser.lexer

    def carried() -> str:
        name = parser.new_name()
        lexer.expect("=")
        op.operands.append(parser.operand())
        return name

    names = lexer.listed("(", carried)
    if names:
        lexer.expect(":")
        start = lexer.start
        op.operand_types = op.result_types = parser.types()
        if len(op.result_types) != len(names):
            raise lexer.error(f"expected the types of {len(names)} values", start)
    _keyword_attributes(parser, op)
    arguments = list(map(Argument, names, op.result_types))
    for keyword in "cond", "do":
        lexer.expect(keyword)
        op.regions.append(parser.region(arguments))


def _mesh(parser: Parser, op: Operation) -> None:
    op.attributes["sym_name"] = parser.lexer.symbol()
    parser.lexer.expect("=")
    op.attributes["mesh"] = syntax.Opaque(parser.lexer.skip())
    parser.optional_dictionary()


def _sharding(parser: Parser, op: Operation) -> None:
    """An op of the sdy dialect. Its shardings are kept as text."""
    lexer = parser.lexer
    while lexer.token != ":":
        if _BLOCK_ARGUMENTS.match(lexer.text, lexer.start):
            op.regions.append(parser.region(lexer.listed("(", parser.argument)))
        elif lexer.token == "(":
            op.operands += lexer.listed("(", parser.operand)
        elif lexer.token.startswith("%"):
            op.operands.append(parser.operand())
        elif (name := lexer.skip()) in ("in_shardings", "out_shardings", "manual_axes") and lexer.accept("="):
            op.attributes[name] = syntax.Opaque(lexer.skip())
    _tail(parser, op)
    op.result_types = op.result_types[: len(op.results)]


def _foreign(parser: Parser, op: Operation) -> None:
    """An op of an unknown dialect is skipped to the end of its line, to be reported with all the others."""
    lexer = parser.lexer
    while lexer.token not in ("", "}", "loc") and not lexer.starts_line():
        lexer.skip()
    op.result_types = (syntax.Opaque("an unknown type"),) * len(op.results)


_FORMS: Mapping[str, Callable[[Parser, Operation], None]] = {
    "builtin.module": _module,
    "chlo.constant": _constant,
    "chlo.scan": _foreign,
    "chlo.top_k": _top_k,
    "func.call": _call,
    "func.func": _function,
    "func.return": _return,
    "sdy.constant": _constant,
    "sdy.mesh": _mesh,
    "sdy.return": _return,
    "stablehlo.composite": _composite,
    "stablehlo.constant": _constant,
    "stablehlo.convolution": _convolution,
    "stablehlo.custom_call": _call,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.get_tuple_element": _tuple_element,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.return": _return,
    "stablehlo.slice": _slice,
    "stablehlo.topk": _top_k,  # Only mhlo has it.
    "stablehlo.while": _while,
}
