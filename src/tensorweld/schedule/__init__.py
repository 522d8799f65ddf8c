"""Decides what is computed where and when, on any machine: fusion, tiles, memory and rematerialization."""
