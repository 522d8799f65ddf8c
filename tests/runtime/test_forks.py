"""A child can compile, whatever another thread of its parent was doing at the fork."""

from runtime.entries import run_alone

PRELUDE = """
        import gc, sys
        import tensorweld as tw
        first, second = tw.jit(lambda x: np.sort(x + 1)), tw.jit(lambda x: np.sort(x * 2))

        def child_compiles():
            if not (child := os.fork()):
                signal.alarm(100)  # A child that hangs must not outlive the test.
                os._exit(second(np.ones(3)).tolist() != [2, 2, 2] or not gc.isenabled())
            return os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_waits_for_an_import() -> None:
    script = """
        import logging
        inside = threading.Event()
        def pause(frame, event, argument):
            if frame.f_globals.get("__name__") == "tensorweld.schedule.tiling" and not inside.is_set():
                inside.set()
                time.sleep(0.2)
                logging.getLogger("a package's own")  # This takes a lock that forking also takes.

        threading.settrace(pause)
        threading.Thread(target=first, args=(np.ones(3),)).start()
        assert inside.wait(100)
        print(child_compiles())
    """
    assert run_alone(PRELUDE + script) == "True"


def test_a_fork_during_planning_leaves_no_lock_held_and_the_collector_on() -> None:
    script = """
        inside, forked = threading.Event(), threading.Event()
        def pause(frame, event, argument):
            if frame.f_code.co_qualname == "Nest.reads" and not inside.is_set():  # A cached property.
                inside.set()
                forked.wait()

        threading.settrace(pause)
        threading.Thread(target=first, args=(np.ones(3),)).start()
        assert inside.wait(100)
        print(child_compiles())
        forked.set()
    """
    assert run_alone(PRELUDE + script) == "True"


def test_a_fork_does_not_wait_for_somebody_elses_import(tmp_path) -> None:
    (tmp_path / "server.py").write_text("import __main__\n__main__.inside.set()\n__main__.forked.wait()")
    script = f"""
        from tensorweld.runtime.os import forks
        forks._PATIENCE_SECONDS = float("inf")
        sys.path.append({str(tmp_path)!r})
        inside, forked = threading.Event(), threading.Event()
        threading.Thread(target=__import__, args=("server",)).start()
        assert inside.wait(100)
        print(child_compiles())
        forked.set()
    """
    assert run_alone(PRELUDE + script) == "True"


def test_a_fork_waits_for_a_product_that_is_being_folded() -> None:
    script = """
        inside, events = threading.Event(), []
        class Slow:
            __matmul__ = staticmethod(time.sleep)  # As BLAS does, it runs no Python and releases the GIL.

        def fold(weights):
            inside.set()
            weights @ 0.3
            events.append("folded")

        ours = type(fold)(fold.__code__, {**globals(), "__name__": "tensorweld.passes.fold"})
        threading.Thread(target=ours, args=(Slow(),)).start()
        assert inside.wait(100)
        if not (child := os.fork()):
            os._exit(len(events))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_alone(PRELUDE + script) == "1"
