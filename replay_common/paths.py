"""Paths: how users name fields, by their keys and positions joined with dots."""

import ast
import difflib
import functools
from collections.abc import Collection, Iterable

from replay_common.errors import InvalidInputError


@functools.lru_cache(maxsize=4096)
def dotted(indexed: str) -> str:
    """From "obs['cam'][0]" to "obs.cam.0". A plain item's paths start below the item."""
    node, keys = ast.parse(indexed, mode="eval").body, []
    while isinstance(node, ast.Subscript):
        keys.append(str(ast.literal_eval(node.slice)))
        node = node.value
    root = ast.unparse(node)
    return ".".join(keys[::-1] if root == "item" else [root, *keys[::-1]])


def is_named(field: str, paths: Iterable[str]) -> bool:
    """Whether one of the paths is this field's, or lies above it. The empty one lies above all."""
    return any(field == path or field.startswith(f"{path}.") or not path for path in paths)


def check_paths(option: str, paths: Iterable[str], fields: Collection[str]) -> None:
    for path in paths:
        if not any(is_named(field, [path]) for field in fields):
            above = {field.rsplit(".", cut)[0] for field in fields for cut in (0, 1, 2)}
            nearest = difflib.get_close_matches(path[:1000], above, n=1, cutoff=0)
            hint = f"The nearest is {nearest[0]!r}" if nearest else "There is none to name"
            raise InvalidInputError(f"{option}: the path {path[:200]!r} names no field. {hint}")
