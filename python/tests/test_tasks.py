import pyarrow as pa
import pytest

from hybrid_scan._tasks import RowGroup, balance, in_blocks


@pytest.mark.parametrize(
    ("sizes", "count", "expected"),
    [
        ([1] * 6, 3, [2, 2, 2]),
        ([9, 1, 1, 1, 3, 3], 2, [1, 5]),
        ([1, 1, 1, 100], 3, [2, 1, 1]),
        ([5, 5], 9, [1, 1]),
        ([], 4, [0]),
    ],
)
def test_balance(sizes: list[int], count: int, expected: list[int]) -> None:
    groups = [RowGroup(0, position, 1, size) for position, size in enumerate(sizes)]
    runs = balance(groups, count)
    assert [len(run) for run in runs] == expected
    assert [group for run in runs for group in run] == groups


@pytest.mark.parametrize("batch_rows", [1, 3, 4, 10])
def test_blocks_do_not_depend_on_batches(batch_rows: int) -> None:
    table = pa.table({"id": range(10)})
    blocks = list(in_blocks(table.to_batches(batch_rows), table.schema, 4))
    assert blocks == [table[:4], table[4:8], table[8:]]
    assert list(in_blocks([], table.schema, 4)) == [table[:0]]
