"""What `format-3` holds: tables that an admin made and changed, one of them on disk.

It was made by `python -m tests.server.storage.format_3 FOLDER`. Once released, it never changes.
"""

import sys

import numpy as np

from replay_client import Actor, Admin, Learner
from replay_server import Server, Table

TABLES = [Table("dropped")]


def item(number):
    return {"number": number, "frame": np.full(2048, number, np.uint8), "text": f"item {number}"}


def make(folder):
    with Server(TABLES, data_dir=folder) as server, Admin(server.address) as admin:
        admin.drop("dropped")
        admin.create("filed", capacity=8, storage="disk")
        admin.create("work", "queue")
        with Actor(server.address) as actor, Learner(server.address) as learner:

            def write(table, numbers):
                for number in numbers:
                    actor.insert(table, item(number), priority=number)
                actor.flush()

            def delete(number):
                batch = learner.sample("filed", 1000)
                admin.delete("filed", batch.keys[batch.data["number"] == number])

            for table in "filed", "work":
                write(table, range(3))
                admin.clear(table)
                write(table, range(10, 14))
            delete(10)
            admin.checkpoint("first")  # So far in a snapshot, and the rest in journals.
            admin.alter("filed", kind="prioritized", alpha=1, epsilon=0)
            write("filed", [18])
            delete(11)
            admin.delete("work", learner.take("work").keys)


if __name__ == "__main__":
    make(sys.argv[1])
