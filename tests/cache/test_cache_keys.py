"""A key changes with all that affects the code, and with nothing else."""

import types
import typing
from dataclasses import fields, is_dataclass, replace
from enum import Enum

import numpy as np
import pytest

from tensorweld.driver import store
from tensorweld.driver.store import key_of
from tensorweld.errors import InternalError
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Op
from tensorweld.ir.sizes import Symbol
from tensorweld.runtime.options import NOT_IN_KEY, Options
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import AVX2

TEXT = """func.func @main(%x: tensor<4x4xf32>, %y: tensor<4x4xf32>) -> tensor<4xf32> {
  %c = stablehlo.constant dense<0.0> : tensor<f32>
  %d = stablehlo.subtract %x, %y : tensor<4x4xf32>
  %r = stablehlo.reduce(%d init: %c) applies stablehlo.add across dimensions = [0] : (tensor<4x4xf32>, tensor<f32>) -> tensor<4xf32>
  %n = stablehlo.negate %r : tensor<4xf32>
  return %n : tensor<4xf32>
}"""


def digest(text):
    return graph_digest(import_module(parse_module(text)))


def test_every_change_to_a_graph_changes_its_digest():
    changes = [
        ("0.0", "-0.0"),
        ("%x, %y", "%y, %x"),
        ("subtract", "divide"),
        ("add", "maximum"),
        ("[0]", "[1]"),
    ]
    changes += [("f32", "f64"), ("4x", "5x"), ("return %n", "return %r")]
    texts = [TEXT, *(TEXT.replace(*x) for x in changes)]
    assert len(set(map(digest, texts))) == len(texts)


def test_names_and_lines_do_not_count():
    assert digest(TEXT) == digest("\n\n" + TEXT.replace("%d", "%difference"))


def test_every_option_that_the_code_depends_on_is_in_the_key():
    options = Options(threads=1)
    names = {field.name for field in fields(Options)} - NOT_IN_KEY
    assert names >= {"backend", "threads", "memory_limit", "exact", "pins", "tf32", "aliases", "bundles"}
    others = [replace(options, **{name: "other"}) for name in names]
    others += [replace(options, tuning=Tuning(**{field.name: 2.0})) for field in fields(Tuning)]
    assert len({key_of(each.key()) for each in (options, *others)}) == len(others) + 1
    assert replace(options, progress=print, observe=print).key() == options.key()


def test_the_target_and_the_compiler_are_in_the_key(monkeypatch):
    keys = [key_of(AVX2), key_of(replace(AVX2, l2_bytes=1)), key_of(replace(AVX2, features="+avx2"))]
    for name in "SOURCE", "VERSIONS":
        monkeypatch.setattr(store, name, "other")
        keys.append(key_of(AVX2))
    assert len(set(keys)) == len(keys)


def test_what_has_no_faithful_text_is_refused():
    for value in print, np.zeros(3), {1}:
        with pytest.raises(InternalError, match="cannot be part of a cache key"):
            key_of(value)


def can_be_keyed(hint):
    if typing.get_origin(hint) in (tuple, frozenset, types.UnionType, typing.Union):
        return all(map(can_be_keyed, typing.get_args(hint)))
    if is_dataclass(hint) or hasattr(hint, "_fields"):
        return all(map(can_be_keyed, typing.get_type_hints(hint).values()))
    return hint in (bool, int, float, str, bytes, type(None), ..., Symbol) or issubclass(hint, Enum)


def test_the_attributes_of_every_op_can_be_keyed():
    kinds = [each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, Op)]
    spelt_out = ops.Constant, ops.Check, ops.Composite  # `graph_digest` names what counts of these.
    assert [kind for kind in kinds if not issubclass(kind, spelt_out) and not can_be_keyed(kind)] == []


def test_the_source_digest_follows_names_and_contents(tmp_path):
    (tmp_path / "inner").mkdir()
    assert store.Sources(str(tmp_path)).digest is None
    path, digests = tmp_path / "inner" / "a.py", []
    for text in "x = 1", "x = 2":
        path.write_text(text)
        digests.append(store.Sources(str(tmp_path)).digest)
    path.rename(tmp_path / "inner" / "b.py")
    digests.append(store.Sources(str(tmp_path)).digest)
    (tmp_path / "inner" / "b.pyc").touch()
    assert len(set(digests)) == 3 and store.Sources(str(tmp_path)).digest == digests[-1]


def test_an_edit_after_the_digest_is_noticed(tmp_path):
    (path := tmp_path / "a.py").write_text("x = 1")
    sources = store.Sources(str(tmp_path))
    assert sources.are_unchanged()
    path.write_text("x = 10")
    assert not sources.are_unchanged()
    path.unlink()
    assert not sources.are_unchanged()
