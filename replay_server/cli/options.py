"""Options that a variable can set too, and options that several commands share."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import typer

from replay_client import InvalidInputError

Command = Callable[..., None]


def option(name: str, metavar: str | None, help: str) -> Any:
    """An option that `--some-name` sets, or failing that the variable `REPLAY_SOME_NAME`."""
    variable = "REPLAY_" + name.upper().replace("-", "_")
    return typer.Option(envvar=variable, metavar=metavar, help=help, show_default=False)


def with_options(hints: Mapping[str, Any], **defaults: Any) -> Callable[[Command], Command]:
    """Gives a command these options, which arrive in its `**` argument. The default is None."""

    def decorate(command: Command) -> Command:
        # Typer makes its options from the signature, so spell the `**` argument out there.
        *own, rest = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults.get(name), annotation=hint)
            for name, hint in hints.items()
        ]
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        return command

    return decorate


def read_text(file: Path, role: str) -> str:
    """Of a file that an option names. `role` is what errors call the file."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"cannot read the {role} {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"the {role} {file} is not UTF-8: save it as UTF-8") from None
