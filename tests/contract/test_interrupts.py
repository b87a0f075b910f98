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
        LOCKING = "Condition.__enter__", "Condition._release_save"

        def interrupt(frame, event, _):
            in_grpc = frame.f_globals.get("__name__", "").startswith("grpc")
            locking = frame.f_code.co_qualname in LOCKING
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
    """`interrupt_main` sends no signal that would wake the main thread."""
    script = """
        import _thread, signal, sys, threading, time, traceback
        from replay_client import Actor
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        def waiting():
            stacks = map(traceback.extract_stack, sys._current_frames().values())
            return any(call.name == "_wait_for_any" for stack in stacks for call in stack)

        def interrupt():
            while not waiting():
                time.sleep(0.01)
            _thread.interrupt_main()

        with Actor(sys.argv[1]) as actor:
            try:
                threading.Thread(target=interrupt).start()
                actor.weights(newer_than=2**62)
            except KeyboardInterrupt:
                while waiting():
                    time.sleep(0.01)
                print("ended")
    """
    assert run_python(script, server.address) == "ended\n"


@pytest.mark.parametrize("pieces_sent", [0, 1])
def test_an_interrupted_publish_leaves_the_weights_as_they_were(server, pieces_sent):
    script = """
        import _thread, itertools, signal, sys, threading
        import numpy as np
        from replay_client import Actor, Learner, weights
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        write_pieces, upload = weights.write_pieces, weights._upload
        overwritten, ended = threading.Event(), threading.Event()

        def interrupted_pieces(*args):
            pieces = write_pieces(*args)
            yield from itertools.islice(pieces, int(sys.argv[2]))
            _thread.interrupt_main()
            overwritten.wait()
            yield from pieces

        def watched_upload(*args):
            try:
                upload(*args)
            finally:
                ended.set()

        with Actor(sys.argv[1]) as actor, Learner(sys.argv[1]) as learner:
            array = np.zeros(5_000_000, np.uint8)
            learner.publish(array)
            weights.write_pieces, weights._upload = interrupted_pieces, watched_upload
            try:
                array[:] = 1
                learner.publish(array)
            except KeyboardInterrupt:
                array[:] = 2
                overwritten.set()
            ended.wait()
            print(np.unique(actor.weights()[1]))
    """
    assert run_python(script, server.address, pieces_sent) == "[0]\n"
