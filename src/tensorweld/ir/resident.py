"""What the front ends need to know of an array that is not in the host's memory."""

from types import SimpleNamespace


class Resident:
    """It has a `shape` and a `dtype`, and `np.asarray` copies it to the host."""

    __slots__ = ()
    flags = SimpleNamespace(c_contiguous=True, writeable=True)
