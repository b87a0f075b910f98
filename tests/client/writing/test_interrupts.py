"""Ctrl-C loses nothing that had returned, and leaves a client that can go on and be closed."""

import numpy as np
import pytest

from tests.support import SEED, run_python
from tests.support.pace import cases

pytestmark = [pytest.mark.layouts(1), pytest.mark.table(kind="prioritized")]

# Each step has a number of its own, which is its action and fills the frame and text after it.
# The script prints how many interrupts fired, and the numbers of the steps whose calls returned.
INTERRUPTED_WRITING = """
    import itertools, random, signal, sys
    import numpy as np
    from replay_client import Actor
    address, table, way, wanted, seed = sys.argv[1:]
    rng, returned = random.Random(seed), []
    calls = itertools.count(0, 10_000)

    def frames(numbers):
        frames = np.repeat(np.asarray(numbers, np.int32)[..., None], 1024, axis=-1)
        return frames, np.asarray(numbers).astype(str)

    def size():
        return 1100 if rng.random() < 0.002 else rng.randint(1, 4)  # the first takes two requests

    def insert(actor, first):
        for number in range(first, first + 5):
            actor.insert(table, {"action": number, "next_obs": frames(number)})
            returned.append(number)

    def insert_batch(actor, first):
        numbers = first + np.arange(size())
        actor.insert_batch(table, {"action": numbers, "next_obs": frames(numbers)})
        returned.extend(numbers)

    def insert_episode(actor, first):
        numbers = first + np.arange(size() + 1)
        none = np.zeros(len(numbers) - 1, bool)
        steps = dict(action=numbers[1:], reward=none, terminated=none, truncated=none)
        actor.insert_episode(table, {"obs": frames(numbers), **steps})
        returned.extend(numbers[1:])

    def single_writer(actor, first):
        writer = writers[actor] = writers.get(actor) or actor.writer(table)
        writer.reset(frames(first))
        for number in range(first + 1, first + 6):
            writer.step(number, frames(number), 0, number == first + 5 and first % 3 == 0, False)
            returned.append(number)

    def vector_writer(actor, first):
        writer = writers.get(actor) or actor.writer(table, num_envs=3, autoreset="next_step")
        writers[actor], numbers, ended = writer, first + np.array([0, 10, 20]), np.zeros(3, bool)
        writer.reset(frames(numbers))
        for _ in range(3):
            numbers, resetting = numbers + 1, ended
            ended = ~resetting & (numbers % 7 == 0)
            writer.step(numbers, frames(numbers), np.zeros(3), ended, np.zeros(3, bool))
            returned.extend(numbers[~resetting])

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    actor, writers, fired = Actor(address), {}, 0
    write = single_writer if way == "close" else globals()[way]
    while fired < int(wanted):
        if way == "close" or fired == 10:  # until then, interrupts may keep it from connecting
            write(actor, next(calls))
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, 2e-3 / 100 ** rng.random())
            if way == "close":
                actor.close()
            else:
                for _ in range(4):
                    write(actor, next(calls))
                    if rng.random() < 0.05:
                        actor.flush()
            armed = False
        except KeyboardInterrupt:
            armed, fired = False, fired + 1
        if way == "close":
            actor.close()
            actor = Actor(address)
    actor.close()
    print(fired, *returned)
"""
WAYS = ["insert", "insert_batch", "insert_episode", "single_writer", "vector_writer", "close"]


@pytest.mark.layouts(2)
@pytest.mark.table(kind="uniform", capacity=200_000)
@pytest.mark.parametrize(["way"], cases(WAYS, quick=[("vector_writer",), ("close",)]))
def test_signals_at_random_moments_lose_no_step_whose_call_returned(server, table, learner, way):
    wanted = 40 if way == "close" else 1000
    printed = run_python(INTERRUPTED_WRITING, server.address, table, way, wanted, SEED)
    fired, *returned = map(int, printed.split())
    assert fired == wanted and len(returned) > wanted / 10
    info = learner.info(table)
    stored = learner.sample(table, info.size, replace=False).data
    numbers = stored["action"]
    assert set(returned) - set(numbers.tolist()) == set()
    assert len(np.unique(numbers)) == info.inserted
    seen = {"next_obs": numbers, "obs": numbers - 1}
    for name in stored.keys() & seen:
        frames, texts = stored[name]
        assert (frames == seen[name][:, None]).all() and (texts.astype(int) == seen[name]).all()


CALLS = {
    "info": "learner.info(table)",
    "weights": "learner.publish(1), actor.weights()",
    "insert": "actor.insert(table, 0), actor.flush()",
    "update": "learner.update_priorities(table, next(batches).keys, [1]), learner.flush()",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_client_goes_on_after_an_interrupt_at_each_place(server, table, learner, call):
    """Interrupts as the first function returns, then the second, until the call gets through."""
    script = f"""
        import itertools, sys
        from replay_client import Actor, Learner
        address, table = sys.argv[1:]

        def interrupt(frame, event, _):
            # Python ignores what is raised as a generator is dropped.
            if event == "return" and frame.f_code.co_name != "<genexpr>" and next(countdown) == 0:
                raise KeyboardInterrupt

        with Actor(address) as actor, Learner(address) as learner:
            actor.insert(table, 0)
            batches = learner.batches(table, 1)
            for place in itertools.count():
                {call}
                actor.insert(table, 0)
                countdown = itertools.count(place, -1)
                try:
                    sys.setprofile(interrupt)
                    {call}
                    break
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.setprofile(None)
        print(place)
    """
    interrupts = int(run_python(script, server.address, table))
    assert interrupts > 5
    assert learner.info(table).inserted >= interrupts + 2


def test_an_interrupted_wait_does_not_go_on_in_the_background(server):
    """`interrupt_main` sends no signal that would wake the main thread."""
    script = """
        import _thread, signal, sys, threading, time, traceback
        from replay_client import Actor
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        def waiting():
            stacks = map(traceback.extract_stack, sys._current_frames().values())
            return any(call.name == "call_and_wait" for stack in stacks for call in stack)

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
