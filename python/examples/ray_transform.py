"""Filters Parquet on a Ray cluster, runs a function over each partition, and writes the result.

python ray_transform.py lineitem/ out/ --where "l_quantity < 2" --row-group-size 100000
"""

import argparse
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

import hybrid_scan.ray


def add_revenue(table: pa.Table) -> pa.Table:
    """Stands for your own function, from one partition's Arrow table to another table."""
    price, discount = (table[name].cast(pa.float64()) for name in ("l_extendedprice", "l_discount"))
    return table.append_column("revenue", pc.multiply(price, pc.subtract(1, discount)))


def transform(
    source: str,
    target: str,
    where: str | None,
    row_group_size: int,
    function: Callable[[pa.Table], pa.Table] = add_revenue,
) -> dict[str, int]:
    """Returns the scan's metrics."""
    report = hybrid_scan.ray.ScanReport()
    dataset = hybrid_scan.ray.read_parquet(source, filters=where, report=report)
    # With no batch size, the function gets each block whole.
    dataset = dataset.map_batches(function, batch_format="pyarrow", batch_size=None)
    dataset.write_parquet(target, compression="zstd", row_group_size=row_group_size)
    return report.totals()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="TPC-H lineitem: a file, folder, glob or URL")
    parser.add_argument("target", help="the folder to write")
    parser.add_argument("--where", help="a SQL predicate")
    parser.add_argument("--row-group-size", type=int, default=100_000, help="rows")
    args = parser.parse_args()
    for name, value in transform(args.source, args.target, args.where, args.row_group_size).items():
        print(f"{name}: {value}")
