//! The steps, `FileReader` and SQL all return what a query on an in-memory copy does.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{Field, Int32Type};
use bytes::Bytes;
use datafusion_hybrid_scan::{ChunkLimits, Columns, Device, HybridScanReader, ReadOptions, Rows};
use fastrand::Rng;
use futures::TryStreamExt;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterVersion};

use super::{bring, open, steps};
use crate::common::{cells, file_bytes, layout, noise, query, register, session};

const ROWS: u64 = 600;

fn data(rng: &mut Rng) -> RecordBatch {
    let mut sparse = |below: i32| -> Vec<Option<i32>> {
        (0..ROWS).map(|_| (rng.u8(..8) > 0).then(|| rng.i32(..below).rem_euclid(below))).collect()
    };
    let words = |numbers: Vec<Option<i32>>| -> StringArray {
        numbers.into_iter().map(|n| n.map(|n| format!("word-{}", n * 2))).collect()
    };
    let a: ArrayRef = Arc::new(Int32Array::from(sparse(50)));
    let b: ArrayRef = Arc::new(words(sparse(9)));
    let field = |name, array: &ArrayRef| Field::new(name, array.data_type().clone(), true);
    let present = NullBuffer::from_iter(sparse(1).iter().map(Option::is_some));
    let pair =
        StructArray::new(vec![field("a", &a), field("b", &b)].into(), vec![a, b], Some(present));
    let lists = sparse(4).into_iter().map(|len| Some((0..len?).map(|n| (n != 1).then_some(n))));
    let floats = Float64Array::from_iter(sparse(999).iter().map(|n| n.map(|n| f64::from(n) / 8.0)));
    let unique = (0..ROWS as i64).map(|id| format!("{:x} and some more", noise(id)));
    RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(0..ROWS as i64)) as ArrayRef),
        ("k", Arc::new(Int32Array::from(sparse(100)))),
        ("f", Arc::new(floats)),
        ("s", Arc::new(words(sparse(12)))),
        ("u", Arc::new(StringArray::from_iter_values(unique))),
        ("d", Arc::new(DictionaryArray::<Int32Type>::from_iter(&words(sparse(5))))),
        ("pair", Arc::new(pair)),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists))),
    ])
    .unwrap()
}

fn write(rng: &mut Rng, batch: &RecordBatch) -> Bytes {
    let codecs =
        [Compression::UNCOMPRESSED, Compression::SNAPPY, Compression::ZSTD(Default::default())];
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    let mut properties = layout(rng.usize(130..700), rng.usize(30..150))
        .set_compression(rng.choice(codecs).unwrap())
        .set_writer_version(rng.choice(versions).unwrap())
        .set_dictionary_enabled(rng.u8(..4) > 0)
        .set_dictionary_page_size_limit(rng.choice([300, 1 << 20]).unwrap())
        .set_bloom_filter_enabled(rng.bool());
    if rng.u8(..3) == 0 {
        properties = (properties.set_statistics_enabled(EnabledStatistics::Chunk))
            .set_offset_index_disabled(true);
    }
    file_bytes(batch, properties)
}

fn predicate(rng: &mut Rng, depth: u8) -> String {
    let (row, small) = (rng.u64(..ROWS), rng.u8(..12));
    match rng.u8(..if depth == 0 { 13 } else { 20 }) {
        0 => format!("id BETWEEN {row} AND {}", row + 150),
        1 => format!("id IN ({row}, {small})"),
        2 => format!("k < {}", row % 100),
        3 => format!("k = {small}"),
        4 => "k IS NULL".into(),
        5 => format!("f > {}.5", row % 120),
        6 => format!("s = 'word-{small}'"),
        7 => format!("u LIKE '%{small:x}a%'"),
        8 => format!("d <> 'word-{small}'"),
        9 => format!("pair['a'] > {}", row % 50),
        10 => format!("cardinality(list) = {}", small % 4),
        11 => "id % 7 < k % 5".into(),
        12 => format!("1 = {}", small % 2),
        13..18 => format!("({} AND {})", predicate(rng, depth - 1), predicate(rng, depth - 1)),
        _ => format!("({} OR {})", predicate(rng, depth - 1), predicate(rng, depth - 1)),
    }
}

/// Each column's values as text, by name.
fn by_name(batches: &[RecordBatch], into: &mut HashMap<String, Vec<String>>) {
    for batch in batches {
        for row in cells(std::slice::from_ref(batch)) {
            for (field, value) in batch.schema_ref().fields().iter().zip(row) {
                into.entry(field.name().clone()).or_default().push(value);
            }
        }
    }
}

/// Every pruning step, then both phases. It returns the rows of the selected columns.
fn two_phases(rng: &mut Rng, file: &Bytes, reader: &HybridScanReader) -> Vec<Vec<String>> {
    let groups = reader.filter_row_groups_with_stats(&reader.all_row_groups()).unwrap();
    let blooms = bring(file, reader.bloom_filter_ranges(&groups));
    let groups = reader.filter_row_groups_with_bloom_filters(&groups, &blooms).unwrap();
    let dictionaries = bring(file, reader.dictionary_page_ranges(&groups));
    let groups = reader.filter_row_groups_with_dictionary_pages(&groups, &dictionaries).unwrap();

    let (mut values, mut rows) = (HashMap::new(), 0);
    for groups in reader.row_group_passes(&groups, rng.choice([1, 1 << 30]).unwrap()).unwrap() {
        let mut mask = reader.row_mask_with_page_index_stats(&groups).unwrap();
        for columns in [Columns::Filter, Columns::Payload] {
            let buffers = match rng.bool() {
                true => bring(file, reader.page_ranges(columns, &groups, &mask)),
                false => bring(file, reader.column_chunk_ranges(columns, &groups)),
            };
            let batches = match (rng.bool(), columns) {
                (true, Columns::Filter) => {
                    let mut alone = mask.clone();
                    reader.apply_filter(&groups, &buffers, &mut alone).unwrap();
                    let batch = reader.materialize_filter_columns(&groups, &buffers, &mut mask);
                    assert_eq!(alone, mask);
                    vec![batch.unwrap()]
                }
                (true, _) => {
                    vec![reader.materialize_payload_columns(&groups, &buffers, &mask).unwrap()]
                }
                (false, _) => chunked(rng, reader, columns, &groups, &buffers, &mut mask),
            };
            assert!(batches.iter().all(|batch| batch.schema() == reader.schema(columns)));
            let returned: usize = batches.iter().map(RecordBatch::num_rows).sum();
            assert_eq!(returned, mask.count_set_bits());
            by_name(&batches, &mut values);
        }
        rows += mask.count_set_bits();
    }
    let schema = reader.schema(Columns::All);
    let row =
        |row: usize| Vec::from_iter(schema.fields().iter().map(|f| values[f.name()][row].clone()));
    (0..rows).map(row).collect()
}

fn chunked(
    rng: &mut Rng,
    reader: &HybridScanReader,
    columns: Columns,
    groups: &[usize],
    buffers: &datafusion_hybrid_scan::Buffers,
    mask: &mut BooleanBuffer,
) -> Vec<RecordBatch> {
    let limits = ChunkLimits {
        output_bytes: rng.choice([None, Some(1), Some(2000)]).unwrap(),
        pass_bytes: rng.choice([None, Some(1), Some(9000)]).unwrap(),
    };
    let mut chunks = reader.materialize_chunks(columns, groups, buffers, mask, limits).unwrap();
    let batches = chunks.by_ref().collect::<Result<_, _>>().unwrap();
    *mask = chunks.row_mask();
    batches
}

/// Some [`Rows`], and the positions that they stand for.
fn selections(rng: &mut Rng) -> [(Rows, Vec<u64>); 4] {
    let range = |_| {
        let start = rng.u64(..=ROWS);
        start..rng.u64(start..=ROWS.min(start + 200))
    };
    let ranges = Vec::from_iter((0..3).map(range));
    let mut any = Vec::from_iter((0..rng.usize(1..200)).map(|_| rng.u64(..ROWS)));
    any.push(any[0]);
    let ascending = Vec::from_iter((0..ROWS).filter(|_| rng.u8(..20) == 0));
    [
        (Rows::All, (0..ROWS).collect()),
        (Rows::Ranges(ranges.clone()), ranges.into_iter().flatten().collect()),
        (Rows::Indices(any.clone()), any),
        (Rows::Indices(ascending.clone()), ascending),
    ]
}

/// Returns how many rows pass the filter.
async fn check(seed: u64, device: Device) -> usize {
    let rng = &mut Rng::with_seed(seed);
    let batch = data(rng);
    let file = write(rng, &batch);
    let schema = batch.schema();
    let mut names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
    rng.shuffle(&mut names);
    names.truncate(rng.usize(1..=8));
    let filter = (rng.u8(..8) > 0).then(|| predicate(rng, 2));
    println!("seed {seed}: {names:?} where {filter:?}");

    let (ctx, folder) = (session(device), tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("a.parquet"), &file).unwrap();
    register(&ctx, "stored", folder.path()).await;
    ctx.register_batch("copy", batch).unwrap();
    let select = async |table: &str| {
        let (names, filter) = (names.join(", "), filter.as_deref().unwrap_or("true"));
        let sql = format!("SELECT {names}, id AS position FROM {table} WHERE {filter} ORDER BY id");
        let rows = cells(&query(&ctx, &sql).await.batches).into_iter();
        Vec::from_iter(rows.map(|mut row| (row.pop().unwrap().parse::<u64>().unwrap(), row)))
    };
    let passing = select("copy").await;
    assert_eq!(select("stored").await, passing, "SQL");
    let expected = Vec::from_iter(passing.iter().map(|row| row.1.clone()));
    let passing = HashMap::<_, _>::from_iter(passing);

    let batch_size = rng.choice([7, 100, 8192]).unwrap();
    let mut parquet = ctx.copied_table_options().parquet;
    parquet.global.schema_force_view_types = rng.bool();
    let mut options = (ReadOptions::new().with_columns(names.clone()).with_device(device))
        .with_parquet_options(parquet)
        .with_batch_size(batch_size)
        .with_read_ahead(rng.usize(1..4));
    if let Some(filter) = &filter {
        options = options.with_sql_filter(filter);
    }

    for indexed in [false, true] {
        let reader = steps(&file, indexed, options.clone());
        assert_eq!(two_phases(rng, &file, &reader), expected, "two phases, indexed: {indexed}");
        let groups = reader.all_row_groups();
        let buffers = bring(&file, reader.column_chunk_ranges(Columns::All, &groups));
        let batch = reader.materialize_all_columns(&groups, &buffers).unwrap();
        assert_eq!(cells(&[batch]), expected, "one step, indexed: {indexed}");
    }

    let reader = open(&file, options);
    for (rows, positions) in selections(rng) {
        let way = rng.choice(["stream", "blocking", "tasks"]).unwrap();
        let batches: Vec<RecordBatch> = match way {
            "stream" => reader.stream(rows.clone()).try_collect().await.unwrap(),
            "blocking" => reader.blocking(rows.clone()).collect::<Result<_, _>>().unwrap(),
            _ => {
                let mut batches = Vec::new();
                for task in reader.tasks(rows.clone()).await.unwrap().into_iter().rev() {
                    batches.splice(0..0, task.await.unwrap());
                }
                batches
            }
        };
        for batch in &batches {
            assert!((1..=batch_size).contains(&batch.num_rows()));
            assert_eq!(batch.schema(), reader.schema());
        }
        let expected = positions.iter().filter_map(|position| passing.get(position).cloned());
        assert_eq!(cells(&batches), Vec::from_iter(expected), "{way} of {rows:?}");
    }
    expected.len()
}

async fn check_seeds(seeds: std::ops::Range<u64>, device: Device) {
    let mut selective = 0;
    for seed in seeds.clone() {
        selective += usize::from((1..ROWS as usize).contains(&check(seed, device).await));
    }
    assert!(selective * 3 >= seeds.count(), "too few filters pass some rows and fail others");
}

#[tokio::test]
async fn every_way_to_read_agrees_on_the_cpu() {
    check_seeds(0..60, Device::Cpu).await;
}

#[tokio::test]
async fn every_way_to_read_agrees_on_the_gpu() {
    check_seeds(100..108, Device::Gpu).await;
}
