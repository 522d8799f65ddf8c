"""Compiles a graph for the CPU without the driver or its cache."""

from dataclasses import replace

from tensorweld.backends.cpu import CPU
from tensorweld.backends.cpu.compiler import build_module
from tensorweld.target import host_target


def compile_graph(graph, options, target=None):
    """`target` may be any that this processor can run."""
    backend = replace(CPU, build=lambda *_: build_module(graph, target or host_target(), options))
    return backend.compile(graph, options)
