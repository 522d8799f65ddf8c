"""The format of `Program.save`: StableHLO text, with its large constants in binary beside it."""
