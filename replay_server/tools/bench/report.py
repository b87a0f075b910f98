"""Runs the jobs of `replay-server bench` on a server, and prints the figures."""

import contextlib
from typing import Any

import numpy as np

from replay_client import Actor, InvalidInputError, Learner
from replay_client.reading import table_spec
from replay_server import Server, Table
from replay_server.tools.bench.jobs import Figures, Plan, measure
from replay_server.tools.terminal import print_grid

_MOST_STEPS, _MOST_BYTES = 1_000_000, 500_000_000  # in the table of a server started for the run
_LEAST_STEPS_PER_SHARD = 4
_HEADINGS = ("steps/s", "MB/s", "client CPU µs/step", "median ms", "99th percentile ms")


def benchmark(
    plan: Plan, address: str | None, shards: int | None, credentials: dict[str, Any]
) -> None:
    """With no `address`, on a server that it starts."""
    server_name = address or "started for this run"
    with contextlib.ExitStack() as stack:
        if address is None:
            shards, steps = shards or 1, min(_MOST_STEPS, _MOST_BYTES // plan.obs_bytes)
            table = Table(plan.table, "prioritized", max(steps, _LEAST_STEPS_PER_SHARD * shards))
            address = stack.enter_context(Server([table], shards=shards, **credentials)).address
        elif shards is not None:
            raise InvalidInputError(
                "--shards is for the server that bench starts: drop --address and REPLAY_ADDRESS"
            )
        actor = Actor(address, connect_timeout=10, **credentials)
        learner = stack.enter_context(Learner(address, connect_timeout=10, **credentials))
        _check_table(learner, plan.table)
        try:
            rows = [_row(figures, plan.obs_bytes) for figures in measure(plan, actor, learner)]
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{error}\nThe benchmark needs a roomy table of its own, which is empty or was "
                f"last used with the same --obs-bytes, and a batch that is within the limits"
            ) from None
        info, spec = learner.info(plan.table), table_spec(learner, plan.table)
    print_grid(["job"], _HEADINGS, rows)
    updates = ", each with an update" if spec.traits.prioritized else ""
    print(
        f"\nServer: {server_name}. Shards: {len(info.shards)}. Clients: {plan.clients}.\n"
        f"Steps in the {info.kind} table: {info.size:,}. Batches of {plan.batch_size:,}{updates}.\n"
        f"MB/s counts observations, of which a drawn transition has two."
    )


def _check_table(learner: Learner, table: str) -> None:
    if table not in learner.tables():
        raise InvalidInputError(
            f"there is no table {table!r}. The benchmark fills one with noise, so give it its "
            f"own: add `--table bench:prioritized:1000000` to the server's command"
        )
    if (spec := table_spec(learner, table)).traits.queue:
        raise InvalidInputError(
            f"table {table!r} is a queue, and the benchmark writes episodes and draws from them: "
            f"give it a uniform or prioritized table"
        )
    if spec.ragged or spec.jpeg:
        raise InvalidInputError(
            f"table {table!r} has ragged or jpeg fields, and the benchmark writes noise of one "
            f"fixed size: give it a table without those settings"
        )
    if spec.samples_per_insert:
        raise InvalidInputError(
            f"table {table!r} has samples_per_insert, which would make the benchmark wait"
        )


def _row(figures: Figures, obs_bytes: int) -> list[str]:
    observations_per_step = 2 if figures.job.startswith("draw") else 1
    megabytes = figures.rate * obs_bytes * observations_per_step / 1e6
    row = [figures.job, f"{figures.rate:,.0f}", f"{megabytes:,.1f}", f"{1e6 * figures.cpu:,.2f}"]
    if figures.calls is not None:
        row += [f"{1e3 * each:,.2f}" for each in np.percentile(figures.calls, [50, 99])]
    return row
