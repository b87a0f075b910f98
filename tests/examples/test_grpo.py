"""The GRPO example, on a tiny model with random weights."""

import collections
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

from examples import grpo, plot  # noqa: E402
from replay_client.integrations.torch import to_torch  # noqa: E402
from tests.examples import watched_grpo  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

PROMPTS = ["The opposite of big is", "up is"]  # of two lengths, so that one is padded


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """So few words that about half of all groups hold a right answer by chance."""
    folder = tmp_path_factory.mktemp("model")
    words = ["<end>", "The", "opposite", "of", "is", *re.findall(r"\w+", watched_grpo.PAIRS)]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def policy(model):
    torch.manual_seed(0)
    return grpo.Policy(grpo.parse_args(["--model", str(model)]))


def test_every_prompt_is_accounted_for_though_a_generator_is_killed(model, tmp_path):
    done = subprocess.run(
        [sys.executable, watched_grpo.__file__, "--model", model, "--prompts", "100"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    def noted(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    def groups(name):
        rows = noted(name)
        return [rows[at : at + grpo.SAMPLES] for at in range(0, len(rows), grpo.SAMPLES)]

    scored, trained, (held,) = groups("scored"), groups("trained"), noted("killed")
    answers = collections.Counter(group[0][0] for group in scored)
    assert answers == dict.fromkeys(["big", "small", "up", "down"], 25)
    assert sorted(trained) == sorted(each for each in scored if len({row[2] for row in each}) > 1)
    assert 0 < len(trained) < 100
    assert done.stdout.splitlines()[-1] == (
        f"prompts: inserted=100 trained={len(trained)} dropped={100 - len(trained)} "
        f"redelivered={len(held) // grpo.SAMPLES}"
    )
    log = plot.read_log(done.stdout)
    assert log["steps"][-1] == 100
    assert log["samples/s"][-1] > 0
    # Without new weights, the mean lag would be about half the number of updates.
    assert log["lag"][-1] <= 2


def test_stored_log_probabilities_are_those_that_the_trainer_finds(policy):
    rows = to_torch(policy.sample(PROMPTS * 32))
    stored, mask = rows["logprobs"].padded(side="left")
    assert set(mask.sum(1).tolist()) == {1, 2, 3, 4}  # some samples end early
    found = policy.logprobs(rows["tokens"], stored.shape[1])
    torch.testing.assert_close(found[mask], stored[mask])
    assert (rows["tokens"].lengths - rows["logprobs"].lengths).tolist() == [5, 2] * 32


def test_updates_favour_the_rewarded_samples_until_the_ratio_is_clipped(policy):
    data = to_torch(policy.sample(np.repeat(PROMPTS, grpo.SAMPLES)))
    rewarded = torch.arange(2 * grpo.SAMPLES) % 4 == 0
    data["reward"] = rewarded.float()
    stored, mask = data["logprobs"].padded(side="left")
    grpo.grpo_loss(policy, data).backward()
    torch.optim.SGD(policy.trained.parameters(), 0.01).step()
    change = ((policy.logprobs(data["tokens"], stored.shape[1]) - stored) * mask).sum(1)
    assert change[rewarded].mean() > change[~rewarded].mean()

    # As if the weights had already moved far in the direction that each sample asks for.
    moved = torch.where(rewarded, 1.0, -1.0).repeat_interleave(data["logprobs"].lengths)
    data["logprobs"].values -= moved
    policy.trained.zero_grad()
    grpo.grpo_loss(policy, data).backward()
    assert not any(parameter.grad.any() for parameter in policy.trained.parameters())


def test_no_unseen_word_is_trained_on():
    seen, unseen = ({word for _, word in grpo.make_tasks(unseen=flag)} for flag in (False, True))
    assert (len(seen), len(unseen)) == (128, 32)
    assert not seen & unseen


def test_only_the_first_word_earns_a_reward():
    completions = [' "Cold."', " cold, of", " not cold", " colder", ""]
    assert [grpo.reward(completion, "cold") for completion in completions] == [1, 1, 0, 0, 0]
