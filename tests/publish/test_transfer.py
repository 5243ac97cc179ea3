"""The copy loop, which maps large local files in windows and reads the rest."""

import errno
import random

import pytest

from fsshim.base.progress import Progress
from fsshim.publish import transfer

MIB = 1 << 20
DATA = random.Random(0).randbytes(17 * MIB + 5)


def pour(folder, start, end):
    (folder / "source").write_bytes(DATA)
    with open(folder / "target", "wb") as target:
        transfer.pour(transfer.Piece(str(folder / "source"), start, end), target.fileno(), Progress("", end))
    return (folder / "target").read_bytes()


@pytest.mark.parametrize(
    "start, end", [(0, 0), (3, 70), (0, len(DATA)), (8 * MIB - 1, 16 * MIB), (9 * MIB + 1, 11 * MIB)]
)
def test_exactly_the_piece_arrives(tmp_path, start, end):
    assert pour(tmp_path, start, end) == DATA[start:end]


@pytest.mark.parametrize("start", [0, len(DATA) - 1])
def test_a_source_that_is_too_short_is_an_error(tmp_path, start):
    with pytest.raises(OSError, match="shrank") as raised:
        pour(tmp_path, start, len(DATA) + 1)
    assert raised.value.errno == errno.EIO
