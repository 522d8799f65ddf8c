"""The files: checksums, privacy, the bound, and disks that fail."""

import errno
import os
import resource
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorweld.driver import store as module
from tensorweld.driver.store import ABANDONED_SECONDS, BLOCK, MAGIC, TALLY, Store, open_store
from tensorweld.errors import ArgumentError

BOUND = 64 * BLOCK


def key(number):
    return f"{number:032x}"


def file(store, number):
    return store.root / "programs" / f"{key(number)}.tw"


def used_bytes(store):
    return sum(path.stat().st_size for path in store.root.glob("programs/*.tw*"))


@pytest.fixture
def store(root):
    store = Store(root, BOUND)
    assert store.write(key(0), b"machine ", b"code")
    return store


def test_what_is_written_is_read(store):
    assert store.read(key(0)).tobytes() == b"machine code" and store.holds(key(0))
    assert store.read(key(1)) is None and not store.holds(key(1))


def test_every_truncation_and_flipped_byte_is_noticed(store):
    whole = file(store, 0).read_bytes()
    cut = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in *cut, *flipped, whole + b"\0", whole.replace(MAGIC, MAGIC.replace(b"1", b"2")):
        file(store, 0).write_bytes(damaged)
        assert store.read(key(0)) is None and not store.holds(key(0))


def test_a_file_under_another_key_is_refused(store):
    file(store, 0).rename(file(store, 1))
    assert store.read(key(1)) is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink(f"{path}.moved", path)])
def test_only_regular_files_are_read(store, make):
    file(store, 0).rename(f"{file(store, 0)}.moved")
    make(file(store, 0))
    assert store.read(key(0)) is None
    assert store.write(key(0), b"new") == (make is not os.mkdir)
    assert not list(store.root.glob("programs/*-draft"))


def test_all_is_private_whatever_the_umask(root):
    previous = os.umask(0)
    try:
        Store(root, BOUND).write(key(0), b"code")
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_may_write_is_replaced(store, mode):
    file(store, 0).chmod(mode)
    assert store.read(key(0)) is None
    assert store.write(key(0), b"new") and store.read(key(0)).tobytes() == b"new"


@pytest.mark.parametrize("name", [".", "programs"])
def test_a_folder_that_others_may_write_is_not_used(store, name):
    (store.root / name).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user owns it or may write to it") as caught:
        assert store.read(key(0)) is None and not store.write(key(1), b"code")
    assert len(caught) == 1 and not file(store, 1).exists()


def test_another_users_folder_is_not_used(store, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="another user owns it"):
        assert store.read(key(0)) is None


@pytest.mark.parametrize("function", ["mkdir", "write", "replace", "utime", "ftruncate"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_is_still_read(store, monkeypatch, function, code):
    def fail(*arguments, **named):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, function, fail)
    written = store.write(key(1), bytes(8 * BLOCK))
    assert written == file(store, 1).exists() and store.read(key(0)).tobytes() == b"machine code"
    assert not list(store.root.glob("programs/*-draft"))


def test_a_write_that_is_cut_short_leaves_nothing(store):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK, limits[1]))
    try:
        written = store.write(key(0), bytes(2 * BLOCK))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not written and store.read(key(0)).tobytes() == b"machine code"
    assert not list(store.root.glob("programs/*-draft"))


def test_the_least_recently_used_go_first(store):
    for number in range(1, 200):
        assert store.write(key(number), bytes(BLOCK + number))
        os.utime(file(store, number), (number, number))
        assert store.read(key(0)) is not None and used_bytes(store) <= BOUND
    kept = [number for number in range(1, 200) if file(store, number).exists()]
    assert kept == list(range(kept[0], 200)) and len(kept) >= 25


def test_most_stores_do_not_list_the_folder(root, monkeypatch):
    listings, listed = [], module._listed
    monkeypatch.setattr(module, "_listed", lambda folder: listings.append(1) or listed(folder))
    for number in range(600):
        Store(root, 256 * BLOCK).write(key(number), b"code")
    assert 0 < len(listings) < 60


@pytest.mark.parametrize("tally", [None, bytes(1000)])
def test_a_lost_or_wrong_tally_is_counted_again(store, tally):
    path = store.root / "programs" / TALLY
    path.write_bytes(tally) if tally else path.unlink()
    assert store.write(key(1), b"code") and store.holds(key(0)) and path.stat().st_size == 2


def test_only_our_own_files_are_removed(store):
    (store.root / "autotune").mkdir()
    names = f"autotune/{key(1)}.json", f"{key(1)}.tw", "programs/notes.tw", f"programs/{key(1)}"
    for name in names:
        (store.root / name).write_bytes(b"mine")
        os.utime(store.root / name, (0, 0))
    for number in range(100):
        store.write(key(number), bytes(BLOCK))
    assert all((store.root / name).exists() for name in names)


def test_abandoned_drafts_are_removed(store):
    old, new = (store.root / "programs" / f"{key(number)}.tw-draft" for number in (1, 2))
    old.touch()
    new.touch()
    os.utime(old, (0, time.time() - 2 * ABANDONED_SECONDS))
    store.write(key(3), bytes(8 * BLOCK))
    assert new.exists() and not old.exists()


def test_what_would_take_much_of_the_bound_is_not_kept(store):
    assert not store.write(key(1), bytes(BOUND // 2)) and store.holds(key(0))


def test_racing_writers_and_readers_see_whole_files(store):
    def work(worker):
        seen = []
        for step in range(100):
            store.write(key(step % 40), bytes([worker]) * 2 * BLOCK)
            seen.append(store.read(key(step % 40)))
        return [each for each in seen if each is not None]

    with ThreadPoolExecutor(4) as threads:
        seen = [each for some in threads.map(work, range(4)) for each in some]
    assert seen and all(each.size == 2 * BLOCK and each.min() == each.max() for each in seen)
    assert used_bytes(store) <= BOUND


def test_the_settings(root, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_BYTES", "1000000")
    assert open_store() == Store(root, 1000000)
    for setting in "2GB", "0", "-1", "²", "9" * 5000:
        monkeypatch.setenv("TENSORWELD_CACHE_BYTES", setting)
        with pytest.raises(ArgumentError, match="TENSORWELD_CACHE_BYTES is"):
            open_store()
    monkeypatch.setenv("TENSORWELD_CACHE", "off")
    assert open_store() is None
