"""Ctrl-C leaves a client that can go on, and can be closed."""

import pytest

from tests.support import run_python

pytestmark = [pytest.mark.layouts(1), pytest.mark.table(kind="prioritized")]

CALLS = {
    "info": "learner.info(table)",
    "weights": "learner.publish(1), actor.weights()",
    "insert": "actor.insert(table, 0), actor.flush()",
    "update": "learner.update_priorities(table, next(batches).keys, [1]), learner.flush()",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_interrupt_in_grpc_or_as_a_lock_is_taken(server, table, call):
    """Interrupts at the first such place, then at the second, until the call gets through."""
    script = f"""
        import itertools, sys
        from replay_client import Actor, Learner
        address, table = sys.argv[1:]

        def interrupt(frame, event, _):
            in_grpc = frame.f_globals.get("__name__", "").startswith("grpc")
            locking = frame.f_code.co_qualname == "Condition.__enter__"
            if event == "return" and (in_grpc or locking) and next(countdown) == 0:
                raise KeyboardInterrupt

        for place in itertools.count():
            with Actor(address) as actor, Learner(address) as learner:
                actor.insert(table, 0)
                batches = learner.batches(table, 1)
                {call}
                countdown = itertools.count(place, -1)
                try:
                    sys.setprofile(interrupt)
                    {call}
                    break
                except KeyboardInterrupt:
                    {call}
                finally:
                    sys.setprofile(None)
        print("closed")
    """
    assert run_python(script, server.address, table) == "closed\n"


def test_an_interrupted_wait_does_not_go_on_in_the_background(server):
    script = """
        import signal, sys, threading
        from replay_client import Actor
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with Actor(sys.argv[1]) as actor:
            actor.tables()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                actor.weights(newer_than=2**62)
            except KeyboardInterrupt:
                for thread in threading.enumerate():
                    if thread.name == "replay call" and thread.is_alive():
                        thread.join()
                print("ended")
    """
    assert run_python(script, server.address) == "ended\n"
