"""The published weights, in a file of their own in the shard's folder."""

import logging
from pathlib import Path

from replay_common.errors import ReplayError
from replay_common.wire import replay_pb2 as pb
from replay_server.config import ShardConfig
from replay_server.core.records import Code
from replay_server.storage.files import StoredRecord, frame, read_records, sync_path
from replay_server.storage.layout import set_aside

log = logging.getLogger("replay_server")


class WeightsFile:
    """A WEIGHTS record for each piece, then END. A new file replaces the old one whole."""

    def __init__(self, path: Path, salvage: bool) -> None:
        self._path, self._salvage = path, salvage

    def load(self) -> list[pb.WeightsPiece]:
        if not self._path.exists():
            return []
        pieces, ended = [], False
        for record in read_records(self._path):
            if ended or not isinstance(record, StoredRecord):
                return self._damaged()
            ended = record.code == Code.END
            pieces += [pb.WeightsPiece.FromString(bytes(part)) for part in record.buffers]
        return pieces if ended else self._damaged()

    def save(self, pieces: list[pb.WeightsPiece]) -> None:
        new = self._path.with_suffix(".new")
        try:
            with new.open("wb") as file:
                for piece in pieces:
                    file.writelines(frame(Code.WEIGHTS, [piece.SerializeToString()]))
                file.writelines(frame(Code.END, []))
            sync_path(new)
            new.replace(self._path)
            sync_path(self._path.parent)
        finally:
            new.unlink(missing_ok=True)

    def _damaged(self) -> list[pb.WeightsPiece]:
        if not self._salvage:
            raise ReplayError(
                f"{self._path} is damaged. Start without it with --salvage (salvage=True), "
                f"and publish the weights again"
            )
        log.warning("%s is damaged; going on without weights", self._path)
        set_aside([self._path])
        return []


def weights_file(config: ShardConfig) -> WeightsFile | None:
    if config.data_dir is None:
        return None
    return WeightsFile(config.data_dir / f"shard-{config.index}" / "weights", config.salvage)
