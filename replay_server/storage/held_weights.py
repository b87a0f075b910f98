"""The bytes of one version of the weights, in memory that goes back to the system at once."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from replay_common import limits
from replay_common.wire.weights import Header, write_header, write_pieces

_PIECE_BYTES = limits.MIB // 2  # small, since every fetch under way holds a few pieces


class HeldWeights:
    """Its maker appends all the bytes before any are read, and releases it in the end."""

    def __init__(self, header: Header) -> None:
        self.header, self.filled = header, 0
        self._start, self._spans = write_header(header), header.spans()
        self._memory = mmap.mmap(-1, header.size or 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # fewer page faults, on Linux
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._spill: IO[bytes] | None = None
        self._holders = 1

    @property
    def in_memory(self) -> bool:
        return not self._memory.closed

    def append(self, data: bytes) -> None:
        self.filled += self._memory.write(data)

    def pieces(self, tied: bool = True) -> Iterator[bytes]:
        """Unless `tied`, each tied leaf gets its source's bytes again."""
        if tied or not self.header.ties:
            start, spans = self._start, [range(self.header.size)]
        else:
            start = write_header(self.header.untied())
            spans = [self._spans[source] for source in self.header.sources]
        data = (
            self._read(at, min(_PIECE_BYTES, span.stop - at))
            for span in spans
            for at in span[::_PIECE_BYTES]
        )
        return write_pieces(start, data, _PIECE_BYTES)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._holders += 1
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        """The last holder frees it. The collector would be late, wherever an error made a cycle."""
        self._holders -= 1
        if not self._holders:
            self._memory.close()
            if self._spill is not None:
                self._spill.close()

    def write_spill(self, folder: Path | None) -> IO[bytes]:
        """A copy in a file that has no name. Reads may go on meanwhile, on another thread."""
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
            file.write(self._memory)
            file.flush()
            on_failure.pop_all()
        return file

    def move_to(self, spill: IO[bytes]) -> None:
        self._spill = spill
        self._memory.close()

    def _read(self, start: int, size: int) -> bytes:
        if self._spill is None:
            return self._memory[start : start + size]
        return os.pread(self._spill.fileno(), size, start)
