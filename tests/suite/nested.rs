//! What lists, maps and categoricals cost to read. The differential test compares their values.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Int8Type};
use datafusion::prelude::SessionContext;
use tempfile::TempDir;

use crate::common::{DEVICES, layout, noise, query, register, run, session, write_file};

const ROWS: i64 = 4000;
/// What the field `big` takes in the file, at least.
const BIG_BYTES: usize = 2 * ROWS as usize * 32;

/// Row `id` has the pairs `2 id` and `2 id + 1`, in a list `l` and in a map `m` under `a` and `b`.
/// Pair `n` has that number, and a string `big` that does not compress.
fn pairs() -> TempDir {
    let big =
        |n: i64| (0..4).map(|part| format!("{:016x}", noise(4 * n + part))).collect::<String>();
    let pairs = RecordBatch::try_from_iter([
        ("n", Arc::new(Int32Array::from_iter_values(0..2 * ROWS as i32)) as ArrayRef),
        ("big", Arc::new(StringArray::from_iter_values((0..2 * ROWS).map(big)))),
    ]);
    let pairs: ArrayRef = Arc::new(StructArray::from(pairs.unwrap()));
    let offsets = OffsetBuffer::<i32>::from_repeated_length(2, ROWS as usize);
    let keys = ["a", "b"].into_iter().cycle().take(pairs.len());
    let map = MapArray::new_from_strings(
        keys,
        &pairs,
        &Vec::from_iter(offsets.iter().map(|&at| at as u32)),
    );
    let item = Arc::new(Field::new_list_field(pairs.data_type().clone(), true));
    let batch = RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(0..ROWS)) as ArrayRef),
        ("l", Arc::new(ListArray::new(item, offsets, pairs, None))),
        ("m", Arc::new(map.unwrap())),
    ]);
    let folder = tempfile::tempdir().unwrap();
    write_file(folder.path().join("a.parquet"), &batch.unwrap(), layout(2000, 500));
    folder
}

async fn check_without_big(ctx: &SessionContext, sql: &str, expected: &str) {
    let answer = query(ctx, sql).await;
    assert_eq!(answer.rows(), [expected], "{sql}");
    assert_eq!(answer.metric("general_pages"), 0, "{sql}");
    assert!((1..BIG_BYTES).contains(&answer.metric("bytes_scanned")), "{sql}");
}

#[tokio::test]
async fn only_the_leaves_that_a_query_uses_are_read() {
    let folder = pairs();
    for device in DEVICES {
        let ctx = session(device);
        register(&ctx, "t", folder.path()).await;
        assert!(query(&ctx, "SELECT l FROM t").await.metric("bytes_scanned") > BIG_BYTES);
        check_without_big(&ctx, "SELECT max(l[1]['n']) FROM t", "7998").await;
        check_without_big(&ctx, "SELECT max(m['b']['n']) FROM t", "7999").await;
        check_without_big(&ctx, "SELECT id FROM t WHERE l[-1]['n'] = 21", "10").await;
        check_without_big(&ctx, "SELECT id FROM t WHERE m['a']['n'] = 20", "10").await;

        let declared = "CREATE EXTERNAL TABLE d (l STRUCT<n INT>[]) STORED AS PARQUET LOCATION";
        run(&ctx, &format!("{declared} '{}/'", folder.path().display())).await;
        let sql = "SELECT l FROM d WHERE l[2]['n'] = 3";
        check_without_big(&ctx, sql, "[{n: 2}, {n: 3}]").await;
    }
}

#[tokio::test]
async fn boolean_and_decimal_categoricals_are_read() {
    let keys = || Int8Array::from(vec![Some(1), None, Some(0), Some(1)]);
    let prices = Decimal128Array::from(vec![150, -275]).with_precision_and_scale(20, 2).unwrap();
    let coded = |values| Arc::new(DictionaryArray::<Int8Type>::new(keys(), values)) as ArrayRef;
    let batch = RecordBatch::try_from_iter([
        ("flag", coded(Arc::new(BooleanArray::from(vec![false, true])))),
        ("price", coded(Arc::new(prices))),
    ]);
    let folder = tempfile::tempdir().unwrap();
    write_file(folder.path().join("a.parquet"), &batch.unwrap(), layout(100, 100));
    for device in DEVICES {
        let ctx = session(device);
        register(&ctx, "t", folder.path()).await;
        let all = query(&ctx, "SELECT * FROM t").await;
        assert_eq!(all.rows(), ["true -2.75", "NULL NULL", "false 1.50", "true -2.75"]);
        assert_eq!(all.metric("general_pages"), 0);
        let is_coded = |own: &ArrayRef| matches!(own.data_type(), DataType::Dictionary(..));
        assert!(all.batches[0].columns().iter().all(is_coded));
        assert_eq!(query(&ctx, "SELECT flag FROM t WHERE price > 0").await.rows(), ["false"]);
    }
}
