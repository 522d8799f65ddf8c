"""Hands optimised StableHLO to a PJRT device."""
