"""Times pyarrow on every chunk's statistics, as the `footer` microbenchmark times us."""

from pathlib import Path

import pyarrow.parquet as pq

from suite import parser, positive, warm_median


def read_statistics(metadata: pq.FileMetaData) -> list[tuple[object, ...]]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (
        group.column(leaf).statistics for group in groups for leaf in range(group.num_columns)
    )
    return [(chunk.min, chunk.max, chunk.null_count, chunk.distinct_count) for chunk in chunks]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("file", type=Path)
    options.add_argument("--runs", type=positive, default=5)
    args = options.parse_args()
    parsed = pq.read_metadata(args.file)
    print(f"{parsed.num_columns} columns, {parsed.num_row_groups} row groups")
    for name, call in {
        "from_the_file": lambda: read_statistics(pq.read_metadata(args.file)),
        "from_a_parsed_footer": lambda: read_statistics(parsed),
        "parsing alone": lambda: pq.read_metadata(args.file),
    }.items():
        print(f"{name:24}{warm_median(call, args.runs):10.1f} ms")


if __name__ == "__main__":
    main()
