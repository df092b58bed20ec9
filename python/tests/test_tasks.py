import pyarrow as pa
import pytest

from hybrid_scan._tasks import in_blocks


@pytest.mark.parametrize("batch_rows", [1, 3, 4, 10])
def test_blocks_do_not_depend_on_batches(batch_rows: int) -> None:
    table = pa.table({"id": range(10)})
    blocks = list(in_blocks(table.to_batches(batch_rows), table.schema, 4))
    assert blocks == [table[:4], table[4:8], table[8:]]
    assert list(in_blocks([], table.schema, 4)) == [table[:0]]
