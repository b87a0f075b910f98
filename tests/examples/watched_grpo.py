"""Runs the GRPO example on few words, notes what it does, and kills one generator at work.

Every process of the example imports this file again, and so gets the same changes.
"""

import contextlib
import json
import os
import signal
from pathlib import Path

from examples import grpo

PAIRS = "hot/cold big/small up/down"


def note(name, value):
    with Path(name).open("a") as file:
        print(json.dumps(value), file=file)


def watch():
    sample, reward, loss = grpo.Policy.sample, grpo.reward, grpo.grpo_loss
    trainer = __name__ == "__main__"

    def sample_or_die(policy, prompts):
        # A generator samples only under a lease. The first to do so after an update dies.
        if not trainer and Path("trained").exists():
            with contextlib.suppress(FileExistsError):
                Path("killed").touch(exist_ok=False)
                note("killed", list(prompts))
                os.kill(os.getpid(), signal.SIGKILL)
        return sample(policy, prompts)

    def noted_reward(completion, answer):
        if not trainer:
            note("scored", [answer, completion, reward(completion, answer)])
        return reward(completion, answer)

    def noted_loss(policy, data):
        for row in zip(data["answer"], data["completion"], data["reward"].tolist(), strict=True):
            note("trained", row)
        return loss(policy, data)

    grpo.PAIRS, grpo.Policy.sample = PAIRS, sample_or_die
    grpo.reward, grpo.grpo_loss = noted_reward, noted_loss


if __name__ in ("__main__", "__mp_main__"):
    watch()
if __name__ == "__main__":
    grpo.main(grpo.parse_args())
