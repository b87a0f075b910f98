"""GRPO: a language model learns to name opposites, through a queue with three stages.

python examples/grpo.py

It prints each generator's process id. Kill one with `kill -9`, and its prompts go to another.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replay_client import Actor, Learner, QueueEndedError, Ragged, ReplayError, ReplayTimeoutError
from replay_client.integrations.torch import to_torch
from replay_server import Server, Table

PROMPTS_PER_UPDATE, PROMPTS_PER_TAKE = 4, 2  # the trainer's, and a generator's
SAMPLES, NEW_TOKENS = 8, 4  # for each prompt, and at most in each sample
TRAINED_LAYERS, LEARNING_RATE, CLIP = 4, 6e-4, 0.2
TABLE = Table(
    "grpo",
    "queue",
    1000,
    stages=["generate", "score", "train"],
    # Generators may work one update ahead. A dropped group makes room for another prompt at once,
    # so the trainer's take fills however many are dropped.
    max_started=2 * PROMPTS_PER_UPDATE,
    lease=5,  # seconds until a dead worker's prompts go to another
)

PAIRS = """
    hot/cold big/small fast/slow up/down good/bad happy/sad light/dark rich/poor
    young/old high/low long/short hard/soft wet/dry full/empty strong/weak early/late
    open/closed clean/dirty loud/quiet thick/thin wide/narrow deep/shallow true/false left/right
    day/night love/hate win/lose buy/sell push/pull give/take start/stop laugh/cry
    north/south east/west top/bottom front/back inside/outside above/below before/after more/less
    first/last best/worst black/white male/female war/peace life/death friend/enemy summer/winter
    cheap/expensive safe/dangerous easy/difficult rough/smooth sweet/sour tight/loose sharp/dull
    always/never yes/no success/failure positive/negative question/answer remember/forget
    rise/fall enter/exit accept/reject increase/decrease import/export public/private
    major/minor maximum/minimum simple/complex ancient/modern guilty/innocent awake/asleep
    near/far profit/loss attack/defend arrive/depart vertical/horizontal present/absent odd/even
"""
Task = tuple[str, str]  # a prompt, and its answer


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="GRPO")
    parser.add_argument("--address", help="a server with the table 'grpo'; by default, start one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a path")
    parser.add_argument("--prompts", type=int, default=192)
    parser.add_argument("--generators", type=int, default=2)
    parser.add_argument("--log-every", type=int, default=10, help="updates")
    parser.add_argument("--device", default="cpu", help="the trainer's and the generators'")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args(argv)


def make_tasks(*, unseen: bool) -> list[Task]:
    """Both directions of each pair. Every fifth pair is kept out of training."""
    pairs = [pair.split("/") for n, pair in enumerate(PAIRS.split()) if (n % 5 == 0) == unseen]
    return [(f"The opposite of {a} is", b) for pair in pairs for a, b in (pair, pair[::-1])]


def reward(completion: str, answer: str) -> float:
    return float(re.findall(r"[a-z]+", completion.lower())[:1] == [answer])


class Policy:
    def __init__(self, args: argparse.Namespace) -> None:
        # Imported here, since that takes seconds and only some of the processes need it.
        import transformers

        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32
        )
        self.model.to(args.device).requires_grad_(False)
        # Only these layers change, so only they are published.
        self.trained: nn.Module = self.model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)

    @torch.no_grad()
    def sample(self, prompts: Sequence[str]) -> dict[str, Any]:
        """A row for each prompt. `tokens` starts with the prompt, and `logprobs` does not."""
        given, end = Ragged(self.tokenizer(list(prompts))["input_ids"]), self.tokenizer.eos_token_id
        tokens, mask = to_torch(given.padded(side="left"), self.model.device)
        output = self.model.generate(
            tokens,
            attention_mask=mask.long(),
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            top_k=0,
            eos_token_id=end,
            pad_token_id=end,
            output_scores=True,
            return_dict_in_generate=True,
        )
        new = output.sequences[:, tokens.shape[1] :]
        logprobs = torch.stack(output.scores, 1).log_softmax(2).gather(2, new[..., None])[..., 0]
        real = (new == end).cumsum(1) <= (new == end)  # up to the first end, and with it
        whole = torch.cat([mask, real], 1)
        return {
            "tokens": Ragged.from_lengths(output.sequences[whole].cpu(), whole.sum(1).cpu()),
            "logprobs": Ragged.from_lengths(logprobs[real].cpu(), real.sum(1).cpu()),
            "completion": self.tokenizer.batch_decode(new, skip_special_tokens=True),
        }

    def logprobs(self, rows: Ragged, count: int) -> Tensor:
        """Of each row's last `count` tokens."""
        tokens, mask = rows.padded(side="left")
        logits: Tensor = self.model(
            tokens,
            attention_mask=mask.long(),
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=count + 1,
        ).logits
        return logits[:, :-1].log_softmax(2).gather(2, tokens[:, -count:, None])[..., 0]


def write_prompts(args: argparse.Namespace, address: str) -> None:
    tasks = make_tasks(unseen=False)
    order = np.random.default_rng(args.seed).permutation(len(tasks))
    with Actor(address) as actor:
        for index in np.resize(order, args.prompts):
            prompt, answer = tasks[index]
            actor.insert(TABLE.name, {"prompt": prompt, "answer": answer})
        actor.end_input(TABLE.name)  # each stage will stop once no more can reach it


def generate(args: argparse.Namespace, address: str, index: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(1000 * args.seed + index)
    policy = Policy(args)
    with Actor(address) as actor:
        version, published = actor.weights()
        policy.trained.load_state_dict(to_torch(published["layers"]))
        for lease in actor.leases(TABLE.name, PROMPTS_PER_TAKE, stage="generate"):
            with lease:
                with contextlib.suppress(ReplayTimeoutError):  # nothing newer
                    version, published = actor.weights(newer_than=version, timeout=0)
                    policy.trained.load_state_dict(to_torch(published["layers"]))
                # Each prompt's one row becomes a group of samples.
                rows = {name: column.repeat(SAMPLES) for name, column in lease.data.items()}
                rows |= policy.sample(rows["prompt"])
                sizes = [SAMPLES] * len(lease.keys)
                lease.ack(rows, sizes=sizes, version=published["updates"])


def score(address: str) -> None:
    with Actor(address) as actor:
        for lease in actor.leases(TABLE.name, PROMPTS_PER_UPDATE, stage="score"):
            with lease:
                texts = lease.data["completion"], lease.data["answer"]
                rewards = np.fromiter(map(reward, *texts), np.float32)
                # Where all of a prompt's samples earn the same, none has an advantage.
                differ = np.ptp(rewards.reshape(-1, SAMPLES), axis=1) > 0
                lease.ack({"reward": rewards}, keep=differ)


def grpo_loss(policy: Policy, data: dict[str, Any]) -> Tensor:
    rewards = data["reward"].view(-1, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    advantages = advantages.view(-1, 1)
    # The samples came from older weights, whose log-probabilities came with them.
    old, mask = data["logprobs"].padded(side="left")
    ratios = (policy.logprobs(data["tokens"], old.shape[1]) - old).exp()
    gains = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    loss: Tensor = -gains[mask].mean()
    return loss


def evaluate(policy: Policy) -> float:
    """The mean reward of four samples for each unseen prompt."""
    prompts, answers = zip(*make_tasks(unseen=True) * 4, strict=True)
    return float(np.mean(list(map(reward, policy.sample(prompts)["completion"], answers))))


def train(args: argparse.Namespace, address: str, learner: Learner) -> None:
    if learner.info(TABLE.name).inserted:
        raise SystemExit(f"The queue {TABLE.name!r} has been used: start a new server")
    policy = Policy(args)
    optimizer = torch.optim.Adam(policy.trained.parameters(), LEARNING_RATE, fused=True)
    updates = trained = total_lag = 0
    learner.publish({"layers": policy.trained.state_dict(), "updates": updates})

    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    prompter = spawn.Process(target=write_prompts, args=(args, address), daemon=True)
    scorer = spawn.Process(target=score, args=(address,), daemon=True)
    generators = [
        spawn.Process(target=generate, args=(args, address, index), daemon=True)
        for index in range(args.generators)
    ]
    for worker in [prompter, scorer, *generators]:
        worker.start()
    print("generators:", *(generator.pid for generator in generators), flush=True)
    started = time.monotonic()

    def log() -> None:
        steps = trained + learner.info(TABLE.name).dropped  # prompts
        seconds = time.monotonic() - started
        print(
            f"steps={steps} updates={updates} return={evaluate(policy):.3f} "
            f"lag={total_lag / max(trained, 1):.1f} "
            f"steps/s={steps / seconds:.2f} samples/s={trained * SAMPLES / seconds:.1f}",
            flush=True,
        )

    log()
    while True:
        try:
            lease = learner.take(TABLE.name, PROMPTS_PER_UPDATE, stage="train", timeout=1)
        except QueueEndedError:
            break
        except ReplayTimeoutError:
            if prompter.exitcode or scorer.exitcode or all(each.exitcode for each in generators):
                raise SystemExit("a stage has no worker left") from None
            continue
        with lease:  # acknowledged at the end, which lets the generators start more prompts
            optimizer.zero_grad()
            grpo_loss(policy, lease.to_torch(args.device)).backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(policy.trained.parameters(), 1.0)
            optimizer.step()
            trained += len(lease.keys)
            total_lag += int((updates - lease.versions).sum())
            updates += 1
            learner.publish({"layers": policy.trained.state_dict(), "updates": updates})
        if updates % args.log_every == 0:
            log()
    log()
    for worker in [prompter, scorer, *generators]:
        worker.join()

    info = learner.info(TABLE.name)
    print(
        f"prompts: inserted={info.inserted} trained={trained} dropped={info.dropped} "
        f"redelivered={info.redelivered}"
    )
    if trained + info.dropped != info.inserted:
        raise SystemExit("the prompts don't add up")


def main(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("transformers"):
        raise SystemExit("this needs transformers: pip install 'replay-server[examples]'")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    try:
        with contextlib.ExitStack() as stack:
            address = args.address or stack.enter_context(Server([TABLE])).address
            train(args, address, stack.enter_context(Learner(address)))
    except ReplayError as error:
        hint = "\n--address needs a server from: replay-server serve --config examples/tables.toml"
        raise SystemExit(f"Error: {error}{hint if args.address else ''}") from None


if __name__ == "__main__":
    main(parse_args())
