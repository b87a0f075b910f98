"""Lets one thread have requests under way for several tables at once."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Asking = Generator[None, None, T]  # It yields after it has sent requests, and before it waits.


def alone(asking: Asking[T]) -> T:
    while True:
        try:
            next(asking)
        except StopIteration as done:
            result: T = done.value
            return result


def together(*askings: Asking[T]) -> list[T]:
    """Runs them in turns, and returns their results."""
    results: dict[int, T] = {}
    while len(results) < len(askings):
        for number, asking in enumerate(askings):
            try:
                if number not in results:
                    next(asking)
            except StopIteration as done:
                results[number] = done.value
    return [results[number] for number in range(len(askings))]
