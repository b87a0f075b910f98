"""Fuzzes a reader with atheris: `python -m tests.server.fuzz messages -max_total_time=600`.

The others are `journal`, `queue-messages` and `queue-journal`. Further arguments are libFuzzer's.
"""

import logging
import sys

import atheris

with atheris.instrument_imports(include=["replay_client", "replay_server"]):
    from tests.server.queue import damaged as queue_damaged
    from tests.server.queue import mutated as queue_mutated
    from tests.server.rpc import mutated
    from tests.server.storage import damaged

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    reader = {
        "messages": mutated,
        "journal": damaged,
        "queue-messages": queue_mutated,
        "queue-journal": queue_damaged,
    }[sys.argv.pop(1)]
    atheris.Setup(
        [*sys.argv, "-max_len=64", "-len_control=0", "-timeout=20"], reader.check_mutation
    )
    atheris.Fuzz()
