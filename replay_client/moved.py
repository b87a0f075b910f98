"""Modules that have moved, under their old names too: pickles and programs refer to them."""

import importlib
import sys
import types

_MOVED = {
    "cluster": [],
    "cluster.shard": ["connection"],
    "cluster.tls": ["tls"],
    "data": [],
    "data.schema": ["nests"],
    "errors": ["errors"],
    "views": ["views.episodes", "views.sequences", "views.transitions"],
}


def keep_old_names() -> None:
    for old, news in _MOVED.items():
        module = types.ModuleType(name := f"replay_client.{old}")
        for new in news:
            contents = vars(importlib.import_module(f"replay_common.{new}"))
            vars(module).update({key: contents[key] for key in contents if key[:2] != "__"})
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module
        setattr(sys.modules[parent], child, module)
