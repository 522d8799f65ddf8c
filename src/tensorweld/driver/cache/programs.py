"""Loads a program from the cache, or else compiles it and keeps it there."""

from contextlib import suppress

from tensorweld.driver.cache import compiler
from tensorweld.driver.cache.entries import MissingWeightError, read_entry, write_entry
from tensorweld.driver.cache.keys import key_of, options_part
from tensorweld.driver.cache.outline import Outline
from tensorweld.driver.cache.store import Store
from tensorweld.driver.settings import Settings
from tensorweld.runtime.backend import Compiled, Images
from tensorweld.runtime.image import Image
from tensorweld.runtime.native.linking import Permanent
from tensorweld.target.host import host_target


def compile_cached(
    store: Store, images: Images, outline: Outline, settings: Settings, notices: list[str]
) -> Compiled:
    """`notices` is where the options' observer puts its warnings. They are kept, and put there again."""
    options = settings.options
    # A pin that names nothing leaves no mark in the graph, but it does have a warning.
    pins = [(pin.name, pin.placement) for pin in settings.pins]
    key = key_of("program", outline.digest(), options_part(options), pins, settings.backend, images.target())

    def load(image: Image) -> Compiled:
        for code in images.runtime(image):
            _share(store, code)
        return images.load(
            image, outline.parameter_types, outline.result_types, options.aliases, outline.check()
        )

    if entry := read_entry(store, key, outline):
        with suppress(MissingWeightError):
            compiled = load(entry[0])
            notices += entry[1]
            return compiled
    graph = outline.graph()
    compiled = load(image := images.build(graph, options))
    if compiler.is_unchanged():
        write_entry(store, key, image, notices, graph)
    return compiled


def _share(store: Store, code: Permanent) -> None:
    """Takes a part of the runtime from the cache, or puts it there."""
    key = key_of("runtime", code.name, host_target().triple)
    if (contents := store.read(key)) is None:
        store.write(key, code.emit())
    elif code.object_code is None:
        code.object_code = contents.tobytes()
