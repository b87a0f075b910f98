"""Actors and a learner, each on a host of its own."""

import json

from tests.deploy.clients import COMMAND
from tests.support import PATIENCE, eventually

_SPACING = 1 << 32  # between the actors' first items


class Training:
    def __init__(self, network, actors, **variables):
        self._variables, self._drawn = variables, set()
        self.actors = [network.add(f"actor{number}") for number in range(actors)]
        self.learner = network.add("learner")
        self._learning = self.learner.start(*COMMAND, "learn", **variables)
        self._acting = [
            host.start(*COMMAND, "act", number * _SPACING, **variables)
            for number, host in enumerate(self.actors)
        ]

    def until(self, condition):
        """Draws until what the learner sees meets `condition`, and returns that."""

        def look():
            print(file=self._learning.stdin)
            line = self._learning.stdout.readline()
            assert line, self.learner.log
            seen = json.loads(line)
            self._drawn.update(seen.pop("drawn"))
            return condition(seen) and seen

        return eventually(look)

    def until_every_actor_is_heard(self):
        self.until(lambda _: len({item // _SPACING for item in self._drawn}) == len(self.actors))

    def until_growing(self, shards):
        """Until just these shards are up, are drawn from, and have each taken new items."""

        def only_these(seen):
            up = [index for index, size in enumerate(seen["sizes"]) if size is not None]
            return up == seen["drawn_from"] == shards

        before = self.until(only_these)["sizes"]
        return self.until(
            lambda seen: only_these(seen) and all(seen["sizes"][i] > before[i] for i in shards)
        )

    def finish(self):
        """Stops the clients, and requires that each item written is stored exactly once."""
        written = []
        for number, (host, process) in enumerate(zip(self.actors, self._acting, strict=True)):
            stop, _ = process.communicate(timeout=PATIENCE)
            assert process.returncode == 0, host.log
            assert int(stop) > number * _SPACING
            written += range(number * _SPACING, int(stop))
        self._learning.communicate(timeout=PATIENCE)
        assert self._learning.returncode == 0, self.learner.log
        assert self._drawn <= set(written)
        assert self.stored() == written

    def stored(self):
        done = self.learner.run(*COMMAND, "audit", **self._variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
