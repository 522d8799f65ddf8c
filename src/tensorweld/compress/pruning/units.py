"""A unit is channels that stay or go together. A group is the units that pass through the same values.

Any units of a group can stand in for each other as far as shapes go, and no axis is empty while each group
keeps one.
"""

import numpy as np

from tensorweld.compress.pruning.tracks import Track, Tracks
from tensorweld.ir.types import Array


class Units:
    """A unit is named by the least of its labels."""

    def __init__(self, tracks: Tracks) -> None:
        self._unit = _components(tracks.count, tracks.coupled)
        self.reasons: dict[int, str] = {}  # Why a unit must stay.
        for labels, reason in reversed(tracks.held):
            self.reasons.update(dict.fromkeys(self._unit[labels].tolist(), reason))
        is_free = np.zeros(tracks.count, bool)
        for track in tracks.reads.values():
            is_free[self.of(track)] = True
        is_free[list(self.reasons)] = False
        free = np.flatnonzero(is_free)
        kinds = self._kinds(tracks)[free]
        self.groups: list[Array] = [free[kinds == kind] for kind in dict.fromkeys(kinds.tolist())]
        self._group = np.full(tracks.count, -1)
        for number, members in enumerate(self.groups):
            self._group[members] = number

    def of(self, track: Track) -> Array:
        """The unit at each index."""
        return np.asarray(self._unit[track.labels])

    def groups_in(self, track: Track) -> dict[int, int]:
        """For each group that the track holds, how many indices one of its units takes."""
        numbers, counts = np.unique(self._group[self.of(track)], return_counts=True)
        pairs = zip(numbers.tolist(), counts.tolist(), strict=True)
        return {number: count // len(self.groups[number]) for number, count in pairs if number >= 0}

    def _kinds(self, tracks: Tracks) -> Array:
        """Equal for units that every value holds equally often."""
        kinds, unused = np.zeros(tracks.count, int), 1
        for track in {id(track.labels): track for track in tracks.values.values()}.values():
            units, counts = np.unique(self.of(track), return_counts=True)
            refined = np.unique(kinds[units] * (counts.max() + 1) + counts, return_inverse=True)[1]
            kinds[units] = unused + refined
            unused += int(refined.max()) + 1
        return kinds


def _components(count: int, coupled: list[tuple[Array, Array]]) -> Array:
    parents = list(range(count))

    def root(label: int) -> int:
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label

    for left, right in coupled:
        for pair in zip(left.tolist(), right.tolist(), strict=True):
            low, high = sorted(map(root, pair))
            parents[high] = low
    return np.array([root(label) for label in range(count)])
