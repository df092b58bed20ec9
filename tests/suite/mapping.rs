//! A table of given files finds its columns by their field ids, or by their stored names.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, ListArray, RecordBatch, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion_hybrid_scan::{HybridTable, STORED_NAMES_KEY};
use itertools::iproduct;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use crate::common::{DEVICES, layout, query, session, write_file};

fn with(field: Field, key: &str, value: impl ToString) -> Field {
    let mut metadata = HashMap::from_iter(field.metadata().clone());
    metadata.insert(key.to_owned(), value.to_string());
    field.with_metadata(metadata)
}

fn field(name: &str, id: Option<u32>, data_type: DataType) -> Field {
    id.into_iter()
        .fold(Field::new(name, data_type, true), |own, id| with(own, PARQUET_FIELD_ID_META_KEY, id))
}

/// One row of integers, each with its name and id: as columns, and as the struct in a list `l`.
fn row(cells: &[(&str, Option<u32>, i32)], list_id: Option<u32>) -> RecordBatch {
    let cell = |first_id: u32| {
        cells.iter().map(move |&(name, id, value)| {
            let own = field(name, id.map(|id| id + first_id), DataType::Int32);
            (Arc::new(own), Arc::new(Int32Array::from(vec![value])) as ArrayRef)
        })
    };
    let inner: ArrayRef = Arc::new(StructArray::from(Vec::from_iter(cell(20))));
    let item = Arc::new(field("element", list_id.map(|id| id + 1), inner.data_type().clone()));
    let list: ArrayRef =
        Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([1]), inner, None));
    let list = (Arc::new(field("l", list_id, list.data_type().clone())), list);
    StructArray::from(Vec::from_iter(cell(0).chain([list]))).into()
}

#[tokio::test]
async fn columns_are_found_after_renames_and_drops() {
    let rows = [
        // Before `a` and `b` swapped their names, and `c` was dropped and added again.
        row(&[("a", Some(1), 1), ("b", Some(2), 2), ("c", Some(3), 3)], Some(10)),
        row(&[("a", Some(2), 20), ("b", Some(1), 10), ("c", Some(4), 40)], Some(10)),
        row(&[("first", None, 100), ("a", None, 200)], None),
    ];
    let folder = tempfile::tempdir().unwrap();
    let file = |(index, batch): (usize, &RecordBatch)| {
        let path = folder.path().join(format!("{index}.parquet"));
        write_file(&path, batch, layout(10, 10));
        PartitionedFile::new(path.to_str().unwrap(), path.metadata().unwrap().len())
    };
    let files = Vec::from_iter(rows.iter().enumerate().map(file));
    let cells = |first_id: u32| {
        let own = |name, id: u32| field(name, Some(first_id + id), DataType::Int64);
        vec![own("a", 2), with(own("b", 1), STORED_NAMES_KEY, "one\nfirst"), own("c", 4)]
    };
    let item = field("element", Some(11), DataType::Struct(cells(20).into()));
    let list = field("l", Some(10), DataType::List(Arc::new(item)));
    let schema = Arc::new(Schema::new([cells(0), vec![list]].concat()));
    let table = HybridTable::from_files(ObjectStoreUrl::local_filesystem(), schema, files);
    for device in DEVICES {
        let ctx = session(device);
        ctx.register_table("t", Arc::new(table.clone())).unwrap();
        let all = [
            "2 1 NULL [{a: 2, b: 1, c: NULL}]",
            "20 10 40 [{a: 20, b: 10, c: 40}]",
            "200 100 NULL [{a: 200, b: 100, c: NULL}]",
        ];
        assert_eq!(query(&ctx, "SELECT * FROM t ORDER BY a").await.rows(), all);
        for (test, expected) in
            [("a = 2", "1"), ("l[1]['a'] = 2", "1"), ("c > 0", "10"), ("l[1]['c'] > 0", "10")]
        {
            assert_eq!(
                query(&ctx, &format!("SELECT b FROM t WHERE {test}")).await.rows(),
                [expected]
            );
        }
        assert_eq!(query(&ctx, "SELECT sum(a), count(c) FROM t").await.rows(), ["222 1"]);
    }
}

#[tokio::test]
async fn a_struct_whose_fields_were_all_replaced_is_still_null_or_not() {
    let rows = "SELECT n, s, [s, NULL] AS l, map(['k'], [s]) AS m, {'n': n, 'inner': s} AS o \
        FROM (SELECT n, CASE WHEN n = 1 THEN {'old': 7} END AS s FROM (VALUES (1), (2)) v(n))";
    let frame = |sql: String| async move { session(DEVICES[0]).sql(&sql).await.unwrap() };
    let written = frame(rows.to_owned()).await.collect().await.unwrap();
    let present = Arc::clone(frame(rows.replace("'old'", "'new'")).await.schema().inner());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("old.parquet");
    write_file(&path, &written[0], layout(10, 10));
    let file = PartitionedFile::new(path.to_str().unwrap(), path.metadata().unwrap().len());
    let nullable = present.fields().iter().map(|own| Field::clone(own).with_nullable(true));
    let plain = Vec::from_iter(nullable);
    let mapped = plain.iter().map(|own| with(own.clone(), STORED_NAMES_KEY, own.name())).collect();
    for (fields, device) in iproduct!([plain, mapped], DEVICES) {
        let (store, schema) = (ObjectStoreUrl::local_filesystem(), Arc::new(Schema::new(fields)));
        let table = HybridTable::from_files(store, schema, vec![file.clone()]);
        let ctx = session(device);
        ctx.register_table("t", Arc::new(table)).unwrap();
        let all = [
            "1 {new: NULL} [{new: NULL}, NULL] {k: {new: NULL}} {n: 1, inner: {new: NULL}}",
            "2 NULL [NULL, NULL] {k: NULL} {n: 2, inner: NULL}",
        ];
        assert_eq!(query(&ctx, "SELECT * FROM t ORDER BY n").await.rows(), all);
        for own in ["s", "l[1]", "m['k']", "o['inner']"] {
            let sql = format!("SELECT n, {own}, {own}['new'] FROM t WHERE {own} IS NOT NULL");
            assert_eq!(query(&ctx, &sql).await.rows(), ["1 {new: NULL} NULL"], "{sql}");
        }
    }
}
