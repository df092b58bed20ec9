//! Variant columns, which each file shreds in its own way.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, DictionaryArray, Int64Array, RecordBatch, StringArray, StructArray,
};
use arrow::datatypes::{DataType, Field, Int32Type, Schema};
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::{Device, HybridScanExt};
use parquet_variant::VariantType;
use parquet_variant_compute::{json_to_variant, shred_variant};

use crate::common::{DEVICES, cells, layout, noise, query, session, try_query, write_file};

/// Writes JSON texts as a variant `v`, with the fields `shredded`, and numbers them from `first`.
pub fn write(
    path: impl AsRef<Path>,
    first: i64,
    texts: Vec<Option<String>>,
    shredded: &[(&str, DataType)],
) {
    let ids = Int64Array::from_iter_values(first..first + texts.len() as i64);
    let mut variants = json_to_variant(&(Arc::new(StringArray::from(texts)) as ArrayRef)).unwrap();
    if !shredded.is_empty() {
        let fields = shredded.iter().map(|(name, own)| Field::new(*name, own.clone(), true));
        variants = shred_variant(&variants, &DataType::Struct(fields.collect())).unwrap();
    }
    let schema = Schema::new(vec![Field::new("id", DataType::Int64, false), variants.field("v")]);
    let batch = RecordBatch::try_new(Arc::new(schema), vec![Arc::new(ids), variants.into()]);
    write_file(path, &batch.unwrap(), layout(1000, 250));
}

async fn open(device: Device, folder: &Path) -> SessionContext {
    let ctx = session(device);
    ctx.register_hybrid_parquet("t", folder.to_str().unwrap(), Default::default()).await.unwrap();
    ctx
}

#[tokio::test]
async fn files_that_shred_differently_are_one_table() {
    let texts = [
        Some(r#"{"size":5}"#),
        Some(r#"{"size":"large"}"#),
        Some(r#"{"more":{"a":[1,2]},"size":7}"#),
        Some(r#"{"size":null}"#),
        Some("{}"),
        Some("3"),
        None,
    ];
    let shreddings: [&[_]; 4] = [
        &[],
        &[("size", DataType::Int64)],
        &[("size", DataType::Utf8)],
        &[("other", DataType::Boolean)],
    ];
    let folder = tempfile::tempdir().unwrap();
    for (file, shredded) in shreddings.into_iter().enumerate() {
        let own = Vec::from_iter(texts.map(|text| text.map(str::to_owned)));
        write(folder.path().join(format!("{file}.parquet")), 7 * file as i64, own, shredded);
    }
    for device in DEVICES {
        let ctx = open(device, folder.path()).await;
        let all = query(&ctx, "SELECT v FROM t").await;
        assert!(all.batches[0].schema().field(0).has_valid_extension_type::<VariantType>());
        assert_eq!(all.metric("general_pages"), 0);
        let check = async |expr: &str, expected: [&str; 7]| {
            let answer = query(&ctx, &format!("SELECT {expr} FROM t ORDER BY id")).await;
            assert_eq!(answer.rows(), expected.repeat(4), "{expr}");
        };
        let null = "NULL";
        check("variant_to_json(v)", texts.map(|text| text.unwrap_or(null))).await;
        check("variant_get(v, 'size', 'Int64')", ["5", null, "7", null, null, null, null]).await;
        check("variant_get(v, 'size', 'Utf8')", [null, "large", null, null, null, null, null])
            .await;
        check("variant_get(v, 'more.a[1]', 'Int64')", [null, null, "2", null, null, null, null])
            .await;
        let sizes = ["5", "\"large\"", "7", "null", null, null, null];
        check("variant_to_json(variant_get(v, 'size'))", sizes).await;
        let sql = "SELECT id FROM t WHERE variant_get(v, 'size', 'Int64') > 5 ORDER BY id";
        assert_eq!(query(&ctx, sql).await.rows(), ["2", "9", "16", "23"]);
        for wrong in ["variant_get(v, id)", "variant_get(id, 'a')", "variant_get(v, 'a', 'Whole')"]
        {
            assert!(try_query(&ctx, &format!("SELECT {wrong} FROM t")).await.is_err(), "{wrong}");
        }
    }
}

#[tokio::test]
async fn a_shredded_field_is_pruned_and_filtered_as_a_column() {
    let text = |id: i64| Some(format!(r#"{{"at":{},"note":"{:x}"}}"#, 10 * id, noise(id)));
    let folder = tempfile::tempdir().unwrap();
    write(
        folder.path().join("a.parquet"),
        0,
        (0..8000).map(text).collect(),
        &[("at", DataType::Int64)],
    );
    for device in DEVICES {
        let ctx = open(device, folder.path()).await;
        let whole = query(&ctx, "SELECT v FROM t").await.metric("bytes_scanned");
        let one = query(&ctx, "SELECT id FROM t WHERE variant_get(v, 'at', 'Int64') = 43210").await;
        assert_eq!(one.rows(), ["4321"]);
        assert_eq!(one.metric("row_groups_pruned_statistics"), 7);
        let sum = query(&ctx, "SELECT sum(variant_get(v, 'at', 'Int64')) FROM t").await;
        assert_eq!(sum.rows(), ["319960000"]);
        assert!(sum.metric("bytes_scanned") < whole / 2);
    }
}

#[tokio::test]
async fn a_shredded_field_converts_to_a_list_or_a_struct() {
    let texts = [r#"{"a":1,"c":[1,2]}"#, r#"{"a":{"a":5}}"#].map(|text| Some(text.to_owned()));
    let (folder, list) = (tempfile::tempdir().unwrap(), DataType::new_list(DataType::Int64, true));
    write(folder.path().join("a.parquet"), 0, texts.into(), &[("a", DataType::Int64), ("c", list)]);
    let sql = r#"SELECT variant_get(v, 'c', 'List(Int64)'), variant_get(v, 'a', 'Struct("a": Int64)')
        FROM t ORDER BY id"#;
    let answer = query(&open(Device::Cpu, folder.path()).await, sql).await;
    assert_eq!(cells(&answer.batches), [["[1, 2]", "NULL"], ["NULL", "{a: 5}"]]);
}

#[tokio::test]
async fn a_shredded_field_that_was_written_from_a_dictionary_is_read() {
    let plain =
        json_to_variant(&(Arc::new(StringArray::from(vec![r#""x""#])) as ArrayRef)).unwrap();
    let metadata = Arc::clone(plain.inner().column_by_name("metadata").unwrap());
    let coded: ArrayRef = Arc::new(DictionaryArray::<Int32Type>::from_iter(["x"]));
    let stored =
        StructArray::try_from(vec![("metadata", metadata), ("typed_value", coded)]).unwrap();
    let field = Field::new("v", stored.data_type().clone(), true).with_extension_type(VariantType);
    let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![Arc::new(stored)]);
    let folder = tempfile::tempdir().unwrap();
    write_file(folder.path().join("a.parquet"), &batch.unwrap(), layout(10, 10));
    let answer =
        query(&open(Device::Cpu, folder.path()).await, "SELECT variant_to_json(v) FROM t").await;
    assert_eq!(answer.rows(), [r#""x""#]);
}
