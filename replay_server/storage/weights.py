"""The published weights, in a file of their own in the shard's folder."""

import logging
from pathlib import Path

from google.protobuf.message import DecodeError

from replay_common.errors import InvalidInputError, ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import read_header
from replay_server.config import ShardConfig
from replay_server.core.records import Code
from replay_server.storage.files import StoredRecord, frame, read_records, sync_path
from replay_server.storage.held_weights import HeldWeights
from replay_server.storage.labels import shard_folder
from replay_server.storage.layout import set_aside

log = logging.getLogger("replay_server")

WEIGHTS = "weights"


class WeightsFile:
    """A WEIGHTS record for each piece, then END. A new file replaces the old one whole."""

    def __init__(self, path: Path, salvage: bool) -> None:
        self._path, self._salvage = path, salvage

    @property
    def folder(self) -> Path:
        return self._path.parent

    def load(self) -> HeldWeights | None:
        if not self._path.exists():
            return None
        if (held := self._read()) is None:
            self._set_aside()
        return held

    def _read(self) -> HeldWeights | None:
        """Nothing, if the file is damaged."""
        held, ended = None, False
        for record in read_records(self._path):
            if ended or not isinstance(record, StoredRecord):
                return None
            ended = record.code == Code.END
            for part in record.buffers:
                try:
                    piece = pb.WeightsPiece.FromString(bytes(part))
                    held = held or HeldWeights(read_header(piece.header))
                except (DecodeError, InvalidInputError):
                    return None
                if held.filled + len(data := piece.data) > held.header.size:
                    return None
                held.append(data)
        return held if ended and held and held.filled == held.header.size else None

    def save(self, held: HeldWeights) -> None:
        new = self._path.with_suffix(".new")
        try:
            with new.open("wb") as file:
                for piece in held.pieces():
                    file.writelines(frame(Code.WEIGHTS, [piece]))
                file.writelines(frame(Code.END, []))
            sync_path(new)
            new.replace(self._path)
            sync_path(self.folder)
        finally:
            new.unlink(missing_ok=True)

    def _set_aside(self) -> None:
        if not self._salvage:
            raise ReplayError(
                f"{self._path} is damaged. Start without it with --salvage (salvage=True), "
                f"and publish the weights again"
            )
        log.warning("%s is damaged; going on without weights", self._path)
        set_aside([self._path])


def weights_file(config: ShardConfig) -> WeightsFile | None:
    if config.data_dir is None:
        return None
    return WeightsFile(shard_folder(config.data_dir, config.index) / WEIGHTS, config.salvage)
