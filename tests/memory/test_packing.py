"""Slots that are live together never share bytes, and those that are not do."""

import itertools
import random

import jax.numpy as jnp
import pytest
from memory.layouts import arrays, assert_matches_jax, generated, graph_of

from tensorweld.schedule import arena
from tensorweld.schedule.actions import Slot
from tensorweld.schedule.arena import height, pack


def slot(nbytes, first, last):
    made = Slot(nbytes, first)
    made.last = last
    return made


def random_slots(seed):
    dice = random.Random(seed)
    return [
        slot(64 << dice.randrange(10), tick, tick + dice.choice((0, 1, 1, 2, 5, 40))) for tick in range(150)
    ]


@pytest.mark.parametrize("largest", [20, 2048])
@pytest.mark.parametrize("seed", range(5))
def test_live_slots_never_overlap(seed, largest, monkeypatch):
    monkeypatch.setattr(arena, "_LARGEST", largest)
    slots = random_slots(seed)
    offsets = pack(slots)
    for x, y in itertools.combinations(slots, 2):
        if x.first <= y.last and y.first <= x.last:
            assert offsets[x] + x.nbytes <= offsets[y] or offsets[y] + y.nbytes <= offsets[x]


@pytest.mark.parametrize("seed", range(5))
def test_packing_wastes_little(seed):
    slots = random_slots(seed)
    most_live = max(sum(x.nbytes for x in slots if x.first <= tick <= x.last) for tick in range(150))
    assert height(pack(slots)) <= 1.1 * most_live


def test_a_small_lasting_slot_does_not_split_a_gap():
    assert height(pack([slot(1024, 0, 1), slot(64, 1, 3), slot(2048, 2, 3)])) == 2048 + 64


def test_offsets_are_aligned():
    assert sorted(pack([slot(1, 0, 1), slot(0, 0, 1), slot(65, 1, 1)]).values()) == [0, 64, 128]


def test_a_chain_needs_two_buffers_however_long_it_is():
    def chain(x):
        for step in range(12):
            x = jnp.cumsum(x, axis=step % 2) / 16
        return x

    (x,) = arrays((512, 512))
    assert 0 < generated(graph_of(chain, x)).layout.arena_bytes <= 2 * x.nbytes
    assert_matches_jax(chain, x)
