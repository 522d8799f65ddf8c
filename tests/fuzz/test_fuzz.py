"""A short seeded campaign, and proof that the fuzzer notices each kind of bug."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from fuzz import check
from fuzz.campaign import Campaign, draw_cases, draw_symbolic_cases
from fuzz.case import Case
from fuzz.effects import with_effects
from fuzz.saved import load, save
from fuzz.shrink import shrink, smaller_cases
from fuzz.worker import Worker

from tensorweld.backends.cpu import compiler
from tensorweld.codegen import formula
from tensorweld.codegen.context import CodegenContext
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import MEANINGS
from tensorweld.schedule import slots
from tensorweld.target import host_target

# The worker is forked from a process in which other tests may have started threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def test_generated_code_agrees_with_the_reference(tmp_path):
    campaign = Campaign(tmp_path).run(seed=0, programs=240, keep_going=True)
    assert not campaign.faults, campaign.summary()
    counts = campaign.counts
    assert counts["threaded"] > 20
    assert counts["limited"] > 5
    assert min(counts["called Python"], counts["checks failed"], counts["branched out"]) > 0
    assert counts["results bounded"] > 20
    assert counts["results exact"] > 5 * counts["results mostly unchecked"]


def test_one_compilation_is_right_at_every_size(tmp_path):
    campaign = Campaign(tmp_path, must_decide=True)
    campaign.run(seed=4, programs=12, keep_going=True, draw=draw_symbolic_cases)
    assert not campaign.faults, campaign.summary()
    assert campaign.counts["calls"] > 40
    assert min(campaign.counts["calls with a size of 0"], campaign.counts["threaded"]) > 4


def test_every_op_and_type_is_drawn():
    drawn = *itertools.islice(draw_cases(0), 500), *itertools.islice(draw_symbolic_cases(0), 40)
    graphs = [part for case in drawn for part in with_effects(case, not case.symbols).graph.walk()]
    nodes = [node for graph in graphs for node in graph.nodes]
    lowered = {op for op in MEANINGS if op.__module__ == ops.lowered.__name__}
    assert {type(node.op) for node in nodes} == set(MEANINGS) - lowered - {ops.WithSize, ops.Composite}
    assert {x.dtype for node in nodes for x in node.results} == set(DType)


def _case(formula, size=37):
    b = Builder()
    x = np.linspace(0.5, 3, size, dtype=np.float32)
    return Case(b.finish([formula(b, b.parameter(TensorType.of(x)))]), (x,), host_target(), guard_start=False)


def _fault(case):
    with Worker() as worker:
        return worker.check(case).fault


def _exp(b, x):
    return b.apply(Fn.EXP, x)


def _skew_exp(monkeypatch, ulps):
    compute = formula.compute

    def skewed(op, *arguments):
        result = compute(op, *arguments)
        return result * (1 + ulps * 2.0**-23) if op == ops.Apply(Fn.EXP) else result

    monkeypatch.setattr(formula, "compute", skewed)


def test_an_inaccurate_function_is_noticed(monkeypatch):
    assert not _fault(_case(_exp))
    _skew_exp(monkeypatch, ulps=5)
    assert _fault(_case(_exp)) == "inaccurate"


def test_reading_past_the_end_is_noticed(monkeypatch):
    read = CodegenContext.load

    def unmasked(self, value, at, point, epoch=None):
        return read(self, value, at, replace(point, mask=None), epoch)

    def shifted_sum(b, x):
        return b.reduce(
            Fn.ADD, b.add(ops.Pad((0,), (1 << 12,), (0,)), x, b.full(0, x.dtype)), b.full(0, x.dtype), (0,)
        )

    assert not _fault(_case(shifted_sum))
    monkeypatch.setattr(CodegenContext, "load", unmasked)
    monkeypatch.setattr(CodegenContext, "inside_all", lambda *arguments: None)
    assert _fault(_case(shifted_sum)) == "crash SIGSEGV"


def _unsafe_in_place(monkeypatch):
    monkeypatch.setattr(slots, "can_overwrite", lambda *arguments: True)


def _live_readers_ignored(monkeypatch):
    monkeypatch.setattr(slots.SlotAssigner, "_is_spent", lambda self, value: value in self._writable)


def _too_little_scratch(monkeypatch):
    assign = compiler.assign_memory

    def halved(plan):
        layout = assign(plan)
        return replace(layout, arena_bytes=layout.arena_bytes // 128 * 64)

    monkeypatch.setattr(compiler, "assign_memory", halved)


@pytest.mark.parametrize("plant", [_unsafe_in_place, _live_readers_ignored, _too_little_scratch])
def test_a_planted_bug_is_found_and_saved(plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    ((folder,),) = Campaign(tmp_path).run(seed=0, programs=400).faults.values()
    assert _fault(load(folder))
    monkeypatch.undo()
    assert not _fault(load(folder))


def test_a_planted_bug_in_symbolic_scratch_is_found_and_saved(monkeypatch, tmp_path):
    def starved(*arguments):
        module = compiler.build_module(*arguments)
        return replace(module, needs=replace(module.needs, arena_bytes=module.needs.arena_bytes // 128 * 64))

    monkeypatch.setattr(check, "build_module", starved)
    ((folder,),) = Campaign(tmp_path).run(seed=4, programs=12, draw=draw_symbolic_cases).faults.values()
    case = load(folder)
    save(next(smaller_cases(case)), folder)
    assert load(folder).calls == case.calls[:1]
    assert _fault(load(folder))
    monkeypatch.undo()
    assert not _fault(load(folder))


def test_a_failure_shrinks_to_the_op_at_fault(monkeypatch, tmp_path):
    _skew_exp(monkeypatch, ulps=1000)
    case = _case(lambda b, x: b.apply(Fn.ADD, _exp(b, b.apply(Fn.MULTIPLY, x, x)), x))
    with Worker() as worker:
        save(shrink(case, "inaccurate", worker), tmp_path)
    assert [node.op for node in load(tmp_path).graph.nodes] == [ops.Apply(Fn.EXP)]
