"""The Python in docs/queues.md runs as shown."""

import numpy as np
import pytest

from tests.support import ROOT, python_blocks, run_blocks

PIPELINE, TRAINER = python_blocks(ROOT / "docs" / "queues.md")


def test_the_pipeline_trains_on_every_prompts_own_samples():
    trained = []

    def generate(prompts, samples):
        tokens = [[int(prompt)] * (1 + row) for prompt in prompts for row in range(samples)]
        return {"prompt": np.repeat(prompts, samples), "tokens": tokens}

    def train(data, sizes):
        assert set(sizes) == {8}
        trained.extend(zip(data["prompt"], data["reward"], strict=True))

    def score(data):
        return [row.sum() for row in data["tokens"]]

    prompts = list(map(str, range(40)))
    run_blocks([PIPELINE], prompts=prompts, generate=generate, score=score, train=train, step=0)
    assert trained == [(prompt, int(prompt) * (1 + row)) for prompt in prompts for row in range(8)]


@pytest.mark.layouts(1)
@pytest.mark.table(kind="queue", stages=["train"])
@pytest.mark.parametrize("saves_first", [False, True])
def test_a_trainer_that_dies_before_its_ack_trains_once(actor, learner, table, saves_first):
    actor.insert_batch(table, np.arange(40))
    actor.end_input(table)
    checkpoint, model, deaths = {"keys": [], "model": []}, [], [SystemExit]

    def load_checkpoint():
        model[:] = checkpoint["model"]
        return checkpoint["keys"]

    def save_checkpoint(keys):
        dies = len(keys) > 16 and deaths
        if saves_first or not dies:
            checkpoint.update(keys=keys, model=model[:])
        if dies:
            raise deaths.pop()

    class Named:
        def leases(self, _, *arguments, **options):
            for lease in learner.leases(table, *arguments, **options):
                held.append(lease)
                yield lease

    held, names = [], {"np": np, "learner": Named(), "load_checkpoint": load_checkpoint}
    names |= {
        "save_checkpoint": save_checkpoint,
        "train": lambda data, rows: model.extend(data[rows]),
    }
    with pytest.raises(SystemExit):
        run_blocks([TRAINER], **names)
    held[-1].release()  # as its lapse would
    run_blocks([TRAINER], **names)
    assert model == list(range(40))
    assert learner.info(table).redelivered == 16
