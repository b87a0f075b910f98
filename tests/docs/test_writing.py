"""The `Ragged` in docs/writing.md gives what its comments say."""

from tests.support import ROOT, python_blocks, run_blocks


def test_ragged_rows_are_padded_as_shown():
    names = run_blocks(python_blocks(ROOT / "docs" / "writing.md", "`Ragged`"))
    assert names["array"].tolist() == [[7, 8, 9], [0, 0, 0], [4, 0, 0]]
    assert names["mask"].sum(axis=1).tolist() == [3, 0, 1]
