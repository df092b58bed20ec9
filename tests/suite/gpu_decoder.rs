//! The GPU decoder, through its public interface. The oracle is the data that was written.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, slice, thread};

use arrow::array::*;
use arrow::buffer::Buffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, Int32Type, TimeUnit};
use bytes::Bytes;
use cudarc::driver::sys;
use datafusion_hybrid_scan::decode::gpu::sample::{Layout, Random, Sample, demand, read_all};
use datafusion_hybrid_scan::decode::gpu::{self, Demand, GpuDecoder, GpuOptions, Gpus};
use datafusion_hybrid_scan::decode::*;
use datafusion_hybrid_scan::{Error, Result};
use futures::FutureExt;
use futures::executor::block_on;
use parquet::basic::{Compression, Encoding as Written};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;

use crate::emulator::{Stats, emulator_env, ensure_gpu};

// Running the decoder

fn gpus_with(options: &GpuOptions) -> Gpus {
    ensure_gpu();
    block_on(Gpus::require(options)).unwrap()
}

fn admit(gpus: &Gpus, chunks: &[Chunk]) -> (GpuDecoder, Arc<Counters>) {
    let counters = Arc::default();
    (block_on(gpus.admit(demand(chunks), &counters)).unwrap(), counters)
}

fn decoder(chunks: &[Chunk]) -> (GpuDecoder, Arc<Counters>) {
    admit(&gpus_with(&GpuOptions::default()), chunks)
}

fn slice_of(chunks: &[Chunk], mask: &RowMask) -> Slice {
    Slice { first_row: 0, mask: mask.clone(), chunks: chunks.to_vec() }
}

fn all_rows(chunk: &Chunk) -> RowMask {
    RowMask::filled(chunk.pages.last().unwrap().rows.end as usize, true)
}

fn select(decoder: &mut GpuDecoder, chunk: &Chunk, mask: &RowMask) -> Result<ArrayRef> {
    let mut readers = block_on(decoder.select(vec![slice_of(slice::from_ref(chunk), mask)]))?;
    read_all(&mut *readers[0][0], mask, 333)
}

fn decode(chunk: &Chunk) -> Result<ArrayRef> {
    select(&mut decoder(slice::from_ref(chunk)).0, chunk, &all_rows(chunk))
}

fn run_filter(decoder: &mut GpuDecoder, slice: Slice, program: Program) -> Result<RowMask> {
    Ok(block_on(decoder.filter(vec![(slice, program)]))?.remove(0))
}

fn taken(data: &dyn Array, mask: &RowMask) -> ArrayRef {
    filter(data, &BooleanArray::new(mask.clone().into_bitmap(), None)).unwrap()
}

fn mask_of(rows: usize, has: impl Fn(usize) -> bool) -> RowMask {
    RowMask::from_bitmap(&(0..rows).map(has).collect())
}

fn list_of(data_type: DataType, nullable: bool) -> DataType {
    DataType::List(Field::new_list_field(data_type, nullable).into())
}

fn written(name: &str, data: &ArrayRef, layout: Layout) -> Chunk {
    Sample::write(name, data.clone(), layout).unwrap().chunk().unwrap()
}

fn layout(encoding: Written, dictionary_bytes: usize, page_rows: usize) -> Layout {
    Layout { encoding, dictionary_bytes, page_rows, ..Layout::default() }
}

/// Runs `body` in a process of its own on the emulator, for what is set once a process.
/// Returns what the emulator counted there, except in that process itself.
fn isolated(settings: &[(&str, &str)], body: impl FnOnce()) -> Option<Stats> {
    const CHILD: &str = "HSCAN_GPU_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let stats = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .envs(emulator_env())
        .envs([(CHILD, "1"), ("HSCAN_EMULATOR_CHECKS", "1")])
        .envs(settings.iter().copied())
        .env("HSCAN_EMULATOR_STATS", stats.path())
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    assert!(output.status.success() && said.contains("1 passed"), "{settings:?}: {said}");
    Some(Stats::read(stats.path()))
}

/// The same as [`gpus_with`], for an isolated test: the library path already leads to the emulator.
fn emulated(options: &GpuOptions) -> Result<Gpus> {
    block_on(Gpus::require(options))
}

fn wait_for_trust() -> Gpus {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(gpus) = Gpus::trusted(&GpuOptions::default()) {
            return gpus;
        }
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(10));
    }
}

// Programs, and what they mean on the data

#[derive(Clone, Debug, PartialEq, PartialOrd)]
enum Cell {
    Key(i128),
    Bytes(Vec<u8>),
}

/// The values as programs see them, if programs can.
fn cells(column: &Column, data: &ArrayRef) -> Option<Vec<Option<Cell>>> {
    if column.is_bytes() {
        let bytes = cast(data, &DataType::Binary).unwrap();
        let cell = |bytes: Option<&[u8]>| Some(Cell::Bytes(bytes?.to_vec()));
        return Some(bytes.as_binary::<i32>().iter().map(cell).collect());
    }
    let (number, width, raw) = (column.number()?, column.width(), data.to_data());
    let key = |row: usize| {
        if width == 0 {
            return data.as_boolean().value(row).into();
        }
        let mut bytes = [0; 16];
        bytes[..width].copy_from_slice(&raw.buffers()[0][row * width..][..width]);
        let (bits, spare) = (i128::from_le_bytes(bytes), 128 - 8 * width);
        match number {
            Number::Unsigned => bits,
            Number::Signed => bits << spare >> spare,
            Number::Float => float_key(bits as u64, width).into(),
        }
    };
    Some((0..data.len()).map(|row| data.is_valid(row).then(|| Cell::Key(key(row)))).collect())
}

fn is_like(value: &[u8], pattern: &Pattern) -> bool {
    let inner = value
        .strip_prefix(&pattern.prefix[..])
        .and_then(|rest| rest.strip_suffix(&pattern.suffix[..]));
    let after =
        |rest: &'_ [u8], part: &Vec<u8>| Some(memchr::memmem::find(rest, part)? + part.len());
    let rest = inner.and_then(|inner| {
        pattern.middle.iter().try_fold(inner, |rest, part| Some(&rest[after(rest, part)?..]))
    });
    rest.is_some() != pattern.negated
}

fn passes(program: &Program, columns: &[Vec<Option<Cell>>], row: usize) -> bool {
    match program {
        Program::All(parts) => parts.iter().all(|part| passes(part, columns, row)),
        Program::Any(parts) => parts.iter().any(|part| passes(part, columns, row)),
        &Program::Compare(left, comparison, right) => {
            let pair = columns[left][row].as_ref().zip(columns[right][row].as_ref());
            pair.is_some_and(|(left, right)| match comparison {
                Comparison::Equal => left == right,
                Comparison::NotEqual => left != right,
                Comparison::Less => left < right,
                Comparison::LessOrEqual => left <= right,
            })
        }
        Program::Leaf(leaf) => match (&columns[leaf.column][row], leaf.test.as_deref().unwrap()) {
            (None, _) => leaf.null_passes,
            (_, &Test::Always(answer)) => answer,
            (&Some(Cell::Key(key)), Test::Keys(keys)) => keys.overlaps(key, key),
            (Some(Cell::Bytes(value)), Test::Bytes(ranges)) => {
                ByteRange::first_reaching(ranges, value).is_some_and(|range| &range.start <= value)
            }
            (Some(Cell::Bytes(value)), Test::Like(pattern)) => is_like(value, pattern),
            mismatch => panic!("{mismatch:?}"),
        },
    }
}

fn leaf(column: usize, test: Test, null_passes: bool) -> Program {
    Program::Leaf(Leaf { column, null_passes, test: Some(Arc::new(test)), codes: None })
}

fn keys(low: i128, high: i128) -> Program {
    leaf(0, Test::Keys(KeySet::new(vec![(low, high)])), false)
}

/// A test whose constants come from `cells`, so that it passes some and not others.
fn random_test(random: &mut Random, cells: &[Option<Cell>]) -> Test {
    let present: Vec<_> = cells.iter().flatten().collect();
    let mut picks: Vec<_> = (0..6).map(|_| present[random.below(present.len())].clone()).collect();
    picks.sort_by(|a, b| a.partial_cmp(b).unwrap());
    picks.dedup();
    let bytes = |cell: &Cell| {
        if let Cell::Bytes(bytes) = cell { bytes.clone() } else { Vec::new() }
    };
    let key = |cell: &Cell| if let Cell::Key(key) = cell { *key } else { 0 };
    match (&picks[picks.len() / 2], random.below(7)) {
        (_, 0) => Test::Always(random.below(2) == 0),
        (&Cell::Key(near), 1..4) => Test::Keys(
            KeySet::new((-4..5).map(|i| (near + 3 * i, near + 3 * i)).collect()).indexed(),
        ),
        (Cell::Key(_), _) => {
            let range = |pair: &[Cell]| (key(&pair[0]), pair.get(1).map_or(i128::MAX, key));
            Test::Keys(KeySet::new(picks.chunks(2).map(range).collect()))
        }
        (Cell::Bytes(like), 1..4) => Test::Like(Pattern {
            prefix: like[..random.below(3).min(like.len())].to_vec(),
            middle: like
                .chunks(2)
                .skip(1)
                .step_by(3)
                .take(random.below(3))
                .map(<[u8]>::to_vec)
                .collect(),
            suffix: like[like.len() - random.below(2).min(like.len())..].to_vec(),
            negated: random.below(2) == 0,
        }),
        (Cell::Bytes(_), _) => {
            let range =
                |pair: &[Cell]| ByteRange { start: bytes(&pair[0]), end: pair.get(1).map(bytes) };
            Test::Bytes(picks.chunks(2).map(range).collect())
        }
    }
}

fn random_program(random: &mut Random, columns: &[Vec<Option<Cell>>], depth: usize) -> Program {
    use Comparison::*;
    let column = random.below(columns.len());
    let parts = |random: &mut Random| {
        (0..random.below(4)).map(|_| random_program(random, columns, depth - 1)).collect()
    };
    match random.below(if depth == 0 { 4 } else { 8 }) {
        0 => Program::Compare(
            column,
            [Equal, NotEqual, Less, LessOrEqual][random.below(4)],
            random.below(columns.len()),
        ),
        1..4 => leaf(column, random_test(random, &columns[column]), random.below(2) == 0),
        4 | 5 => Program::All(parts(random)),
        _ => Program::Any(parts(random)),
    }
}

/// One pass over a column for each encoding and page version of each type: filtered, filtered
/// again, and selected whole, by a mask and by the filter's outcome.
fn round_trip(types: &[DataType]) {
    const ROWS: usize = 1100;
    let codecs =
        [Compression::UNCOMPRESSED, Compression::SNAPPY, Compression::GZIP(Default::default())];
    let mut random = Random(1);
    for data_type in types {
        let (mut arrays, mut chunks) = (Vec::new(), Vec::new());
        for (layout, v2) in Layout::encodings(data_type)
            .into_iter()
            .flat_map(|layout| [(layout, false), (layout, true)])
        {
            let compression = codecs[random.below(codecs.len())];
            let layout = Layout { v2, compression, page_rows: 90 + random.below(500), ..layout };
            let nullable = random.below(4) > 0;
            arrays.push(random.array(data_type, ROWS, nullable).unwrap());
            chunks.push(written(
                &format!("{data_type} {layout:?}"),
                arrays.last().unwrap(),
                layout,
            ));
        }
        let (mut decoder, counters) = decoder(&chunks);
        let mut masks =
            vec![RowMask::filled(ROWS, true), random.mask(ROWS, 2), random.mask(ROWS, 200)];

        let columns = chunks.iter().zip(&arrays).map(|(chunk, data)| cells(&chunk.column, data));
        if let Some(columns) = columns.collect::<Option<Vec<_>>>() {
            for _ in 0..2 {
                let each = |column| leaf(column, random_test(&mut random, &columns[column]), false);
                let mut programs: Vec<_> = (0..columns.len()).map(each).collect();
                programs.extend((0..8).map(|_| random_program(&mut random, &columns, 3)));
                let slices = masks.iter().rev().cycle().map(|mask| slice_of(&chunks, mask));
                let work: Vec<_> = slices.zip(programs).collect();
                let passed = block_on(decoder.filter(work.clone())).unwrap();
                for ((slice, program), passed) in work.iter().zip(&passed) {
                    let expected =
                        mask_of(ROWS, |row| slice.mask.get(row) && passes(program, &columns, row));
                    assert_eq!(*passed, expected, "{data_type}: {program:?}");
                }
                masks.extend(passed.into_iter().find(|mask| (1..ROWS / 2).contains(&mask.count())));
            }
        }
        let readers =
            block_on(decoder.select(masks.iter().map(|mask| slice_of(&chunks, mask)).collect()));
        for (readers, mask) in readers.unwrap().into_iter().zip(&masks) {
            for ((mut reader, data), chunk) in readers.into_iter().zip(&arrays).zip(&chunks) {
                let actual = read_all(&mut *reader, mask, 333).unwrap();
                actual.to_data().validate_full().unwrap();
                assert_eq!(&actual, &taken(data, mask), "{}", chunk.origin.file.name);
            }
        }
        let pages: usize = chunks.iter().map(|chunk| chunk.pages.len()).sum();
        assert_eq!(counters.gpu_pages.load(Relaxed), pages as u64);
    }
}

#[test]
fn integers_round_trip() {
    use DataType::*;
    round_trip(&[Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64]);
}

#[test]
fn floats_and_times_round_trip() {
    use DataType::*;
    round_trip(&[
        Float16,
        Float32,
        Float64,
        Date32,
        Time64(TimeUnit::Microsecond),
        Timestamp(TimeUnit::Nanosecond, None),
    ]);
}

#[test]
fn decimals_round_trip() {
    use DataType::*;
    round_trip(&[
        Decimal32(7, 1),
        Decimal64(15, 2),
        Decimal128(5, 2),
        Decimal128(18, 0),
        Decimal128(25, 3),
        Decimal256(12, 0),
        Decimal256(50, 4),
    ]);
}

#[test]
fn bytes_round_trip() {
    use DataType::*;
    round_trip(&[Utf8View, Utf8, LargeBinary, FixedSizeBinary(3), FixedSizeBinary(24)]);
}

#[test]
fn lists_round_trip() {
    use DataType::*;
    round_trip(&[
        list_of(Float32, false),
        list_of(Boolean, true),
        list_of(Decimal128(25, 0), true),
        list_of(Utf8View, true),
    ]);
}

#[test]
fn pages_longer_than_a_block_takes_in_one_step_round_trip() {
    const ROWS: usize = 40_000;
    let mut random = Random(11);
    for (data_type, encoding) in [
        (DataType::Utf8View, Written::DELTA_BYTE_ARRAY),
        (DataType::Utf8View, Written::PLAIN),
        (list_of(DataType::Int64, true), Written::DELTA_BINARY_PACKED),
    ] {
        let data = random.array(&data_type, ROWS, true).unwrap();
        let chunk = written("long", &data, layout(encoding, 0, ROWS));
        assert_eq!(&decode(&chunk).unwrap(), &data);
    }
}

#[test]
fn the_self_check_passes_and_its_short_form_runs_every_decoding_kernel() {
    let stats = isolated(&[], || {
        assert!(Gpus::trusted(&GpuOptions::default()).is_none(), "it must not wait");
        wait_for_trust();
    });
    let Some(stats) = stats else { return };
    for (kernel, ..) in KERNELS {
        assert!(stats.kernels.contains_key(kernel), "{kernel}");
    }
    ensure_gpu();
    let checks = gpu::self_check(0).unwrap();
    let failed: Vec<_> = checks.iter().filter(|check| check.outcome.is_err()).collect();
    assert!(checks.len() > 40 && failed.is_empty(), "{failed:#?}");
    assert!(gpu::describe().unwrap().devices[0].capability >= (7, 5));
}

#[test]
fn masks_of_every_density_cross_the_bus_in_a_slice_with_missing_pages() {
    const ROWS: usize = 120_000;
    const FIRST: usize = 1234;
    // Each segment of the outcome is packed in another way.
    let value = |row: usize| [row % 997 == 1, row % 997 != 1, row % 3 == 1, false][row / 33_500];
    let data: ArrayRef = Arc::new(BooleanArray::from_iter((0..ROWS).map(|row| Some(value(row)))));
    let mut chunk = written("flags", &data, layout(Written::RLE, 0, 5000));
    let missing = chunk.pages.remove(21).rows.clone();
    let wanted =
        |row: usize| !missing.contains(&((FIRST + row) as u32)) && (row < 20_000 || row % 500 != 7);
    let slice = |mask| Slice { first_row: FIRST as u32, mask, chunks: vec![chunk.clone()] };
    let (mut decoder, _) = decoder(slice::from_ref(&chunk));
    let passed =
        run_filter(&mut decoder, slice(mask_of(ROWS - FIRST, wanted)), keys(1, 1)).unwrap();
    assert_eq!(passed, mask_of(ROWS - FIRST, |row| wanted(row) && value(FIRST + row)));
    for mask in [passed, mask_of(ROWS - FIRST, |row| wanted(row) && row % 101 == 0)] {
        let mut readers = block_on(decoder.select(vec![slice(mask.clone())])).unwrap();
        let actual = read_all(&mut *readers[0][0], &mask, 8192).unwrap();
        assert_eq!(&actual, &taken(&data.slice(FIRST, ROWS - FIRST), &mask));
    }
}

// Pages that arrow-rs does not write

/// A chunk of the one leaf of `schema`, from V1 pages given as encoding, levels and body.
fn built(schema: &str, data_type: DataType, pages: &[(Encoding, u32, Vec<u8>)]) -> Chunk {
    let schema = parse_message_type(&format!("message m {{ {schema} }}")).unwrap();
    let leaf = SchemaDescriptor::new(Arc::new(schema)).column(0);
    let mut row = 0;
    let page = |(index, (encoding, values, body)): (usize, &(Encoding, u32, Vec<u8>))| {
        row += values;
        let kind = PageKind::V1 { rle_repetition: true, rle_definition: true };
        built_page(kind, *encoding, body, 1 + index as u64, row - values..row)
    };
    Chunk {
        column: Arc::new(Column::new(&leaf, &data_type).unwrap()),
        pages: pages.iter().enumerate().map(page).collect(),
        origin: Origin {
            file: Arc::new(FileId { name: "built".into(), version: None }),
            row_group: 0,
            leaf,
        },
        dictionary: None,
        rows_known: true,
        reused: false,
    }
}

fn built_page(
    kind: PageKind,
    encoding: Encoding,
    body: &[u8],
    offset: u64,
    rows: std::ops::Range<u32>,
) -> Arc<Page> {
    let (values, len) = (rows.len() as u32, body.len() as u32);
    let header =
        PageHeader { kind, encoding, values, len: 0, stored_len: len, plain_len: len, crc: None };
    Arc::new(
        Page::try_new(header, Bytes::copy_from_slice(body), Codec::Uncompressed, offset, rows)
            .unwrap(),
    )
}

fn with_dictionary(chunk: Chunk, entries: u32, body: &[u8]) -> Chunk {
    Chunk {
        dictionary: Some(built_page(PageKind::Dictionary, Encoding::Plain, body, 0, 0..entries)),
        ..chunk
    }
}

/// `PLAIN` byte arrays, and also how V1 pages hold their levels.
fn prefixed(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().flat_map(|part| [&(part.len() as u32).to_le_bytes(), *part].concat()).collect()
}

fn codes(values: u32, body: &[u8]) -> Chunk {
    let chunk = built(
        "required int32 x;",
        DataType::Int32,
        &[(Encoding::Dictionary, values, body.to_vec())],
    );
    with_dictionary(chunk, 3, bytemuck::cast_slice(&[10, 11, 12]))
}

fn integers(chunk: &Chunk) -> Vec<i32> {
    decode(chunk).unwrap().as_primitive::<Int32Type>().values().to_vec()
}

fn varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// `DELTA_BINARY_PACKED` without wrapping, as DuckDB writes it, and with junk for unused widths.
fn deltas(values: &[i64], block: usize, miniblock: usize) -> Vec<u8> {
    let zigzag = |value: i64| (value << 1 ^ value >> 63) as u64;
    let mut out = Vec::new();
    for field in [block as u64, (block / miniblock) as u64, values.len() as u64, zigzag(values[0])]
    {
        varint(field, &mut out);
    }
    for own in values.windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>().chunks(block) {
        let least = *own.iter().min().unwrap();
        varint(zigzag(least), &mut out);
        let width =
            |part: &[i64]| 64 - (part.iter().max().unwrap() - least).leading_zeros() as usize;
        out.extend(
            own.chunks(miniblock)
                .map(|part| width(part) as u8)
                .chain([0xee; 64])
                .take(block / miniblock),
        );
        for part in own.chunks(miniblock) {
            let bits = width(part);
            let bit = |at: usize| {
                part.get(at / bits).is_some_and(|delta| (delta - least) >> (at % bits) & 1 == 1)
            };
            out.extend(
                &bytemuck::cast_slice(mask_of(miniblock * bits, bit).words())
                    [..miniblock * bits / 8],
            );
        }
    }
    out
}

#[test]
fn runs_may_be_empty_padded_cut_short_wide_or_absent() {
    assert_eq!(integers(&codes(3, &[0])), [10; 3]);
    assert_eq!(integers(&codes(3, &[0, 6])), [10; 3]);
    assert_eq!(integers(&codes(2, &[32, 4, 2, 0, 0, 0, 0, 0, 0])), [12; 2]);
    assert_eq!(integers(&codes(5, &[2, 0, 3, 1, 2, 1, 3, 0b1001_0010])), [11, 12, 10, 11, 12]);
    let long = [&[8, 0xe9, 0x07][..], &[0, 1, 2, 1].repeat(1000)].concat();
    assert_eq!(integers(&codes(3999, &long)), [10, 11, 12, 11].repeat(1000)[..3999]);
}

#[test]
fn deltas_have_any_block_size_and_wrap() {
    let mut random = Random(2);
    let mut values: Vec<_> = (0..4500).map(|_| random.bits() as i32 >> random.below(32)).collect();
    values[..3].copy_from_slice(&[i32::MIN, i32::MAX, i32::MIN]);
    for (block, miniblock) in [(128, 32), (256, 64), (1024, 256), (2048, 256), (384, 96)] {
        let body =
            deltas(&values.iter().map(|&value| value.into()).collect::<Vec<_>>(), block, miniblock);
        assert_eq!(
            integers(&built(
                "required int32 x;",
                DataType::Int32,
                &[(Encoding::DeltaBinaryPacked, 4500, body)]
            )),
            values
        );

        let body = [deltas(&[2, 0, 1], block, miniblock), b"abc".to_vec()].concat();
        let chunk = built(
            "required binary x;",
            DataType::Utf8,
            &[(Encoding::DeltaLengthByteArray, 3, body)],
        );
        assert_eq!(decode(&chunk).unwrap().as_string(), &StringArray::from(vec!["ab", "", "c"]));
    }
}

#[test]
fn pages_of_nulls_need_no_values() {
    let nulls = |encoding| (encoding, 4, prefixed(&[&[8, 0]]));
    let pages = [Encoding::Dictionary, Encoding::Plain, Encoding::DeltaByteArray].map(nulls);
    let chunk = with_dictionary(built("optional binary x;", DataType::Utf8, &pages), 0, &[]);
    assert_eq!(&decode(&chunk).unwrap(), &new_null_array(&DataType::Utf8, 12));
    let program = leaf(0, Test::Bytes(Vec::new()), true);
    let (chunks, all) = ([chunk], RowMask::filled(12, true));
    assert_eq!(run_filter(&mut decoder(&chunks).0, slice_of(&chunks, &all), program).unwrap(), all);
}

#[test]
fn v2_level_bytes_are_skipped_where_there_are_no_levels() {
    let kind = PageKind::V2 { rows: 2, repetition_len: 1, definition_len: 2, compressed: false };
    let page = built_page(kind, Encoding::Plain, &[4, 4, 0, 7, 0, 0, 0, 9, 0, 0, 0], 1, 0..2);
    assert_eq!(integers(&Chunk { pages: vec![page], ..codes(1, &[0]) }), [7, 9]);
}

#[test]
fn plain_strings_that_look_like_lengths_are_found() {
    let mut random = Random(3);
    let value = |_| {
        (0..[0, 3, 9, 700][random.below(4)])
            .map(|at| if at % 4 == 1 { random.below(9) as u8 } else { 0 })
            .collect()
    };
    let data: ArrayRef =
        Arc::new(BinaryArray::from_iter_values((0..300).map(value).collect::<Vec<Vec<u8>>>()));
    assert_eq!(&decode(&written("zeros", &data, Layout::default())).unwrap(), &data);
}

#[test]
fn strings_that_outgrow_their_pages_take_one_more_sync() {
    let data: ArrayRef =
        Arc::new(StringArray::from_iter_values((0..200).map(|row| "x".repeat(300 + row))));
    let chunks = [written("prefixes", &data, layout(Written::DELTA_BYTE_ARRAY, 0, 200))];
    let (mut decoder, counters) = decoder(&chunks);
    assert_eq!(&select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap(), &data);
    assert_eq!(counters.syncs.load(Relaxed), 2);
}

fn decimals(values: &[&[u8]]) -> Chunk {
    built(
        "required binary x;",
        DataType::Decimal32(9, 0),
        &[(Encoding::Plain, values.len() as u32, prefixed(values))],
    )
}

fn int96(unit: TimeUnit) -> Chunk {
    let stored = |nanos: i64, day: i32| [&nanos.to_le_bytes()[..], &day.to_le_bytes()].concat();
    let body = [stored(1500, 2_440_588), stored(1000, 2_440_587), stored(0, 5_373_484)].concat();
    built("required int96 x;", DataType::Timestamp(unit, None), &[(Encoding::Plain, 3, body)])
}

#[test]
fn decimals_of_any_length_and_int96_convert() {
    let actual =
        decode(&decimals(&[&[], &[0xff], &[1, 0], &[0xff, 0xff, 0xff, 0xff, 0xff, 0xfe]])).unwrap();
    assert_eq!(actual.to_data().buffer::<i32>(0), [0, -1, 256, -2]);
    let actual = decode(&int96(TimeUnit::Microsecond)).unwrap();
    assert_eq!(actual.to_data().buffer::<i64>(0), [1, -86_399_999_999, 253_402_214_400_000_000]);
    let chunks = [int96(TimeUnit::Nanosecond)];
    let passed = run_filter(
        &mut decoder(&chunks).0,
        slice_of(&chunks, &mask_of(3, |row| row < 2)),
        keys(i128::MIN, 0),
    );
    assert_eq!(passed.unwrap(), mask_of(3, |row| row == 1));
}

#[test]
fn zeros_are_one_key_and_nan_is_beyond_infinity() {
    let data: ArrayRef =
        Arc::new(Float32Array::from(vec![0.0, -0.0, f32::NAN, f32::INFINITY, -1.0]));
    let chunks = [written("floats", &data, Layout::default())];
    let past_infinity = i128::from(f32::INFINITY.to_bits()) + 1;
    let program = Program::Any(vec![keys(0, 0), keys(past_infinity, i128::MAX)]);
    let passed =
        run_filter(&mut decoder(&chunks).0, slice_of(&chunks, &all_rows(&chunks[0])), program);
    assert_eq!(passed.unwrap(), mask_of(5, |row| row < 3));
}

#[test]
fn a_leaf_with_codes_needs_no_dictionary_on_the_device() {
    let mut chunks = [codes(4, &[2, 3, 0b1001_0010])];
    // Reading this dictionary would be a fault.
    chunks[0] = with_dictionary(chunks[0].clone(), 3, &[]);
    let set = Some(Arc::new(mask_of(3, |code| code == 2)));
    let program = Program::Leaf(Leaf { column: 0, null_passes: false, test: None, codes: set });
    let passed =
        run_filter(&mut decoder(&chunks).0, slice_of(&chunks, &all_rows(&chunks[0])), program);
    assert_eq!(passed.unwrap(), mask_of(4, |row| row % 3 == 0));
}

fn presence(chunk: &Chunk, level: u8) -> Vec<bool> {
    let chunk = Chunk { column: Arc::new(chunk.column.presence(level)), ..chunk.clone() };
    decode(&chunk).unwrap().as_boolean().iter().map(Option::unwrap).collect()
}

#[test]
fn presence_reads_the_levels_of_a_struct() {
    let body = [prefixed(&[&[3, 0b0110_0100, 0]]), vec![7, 0, 0, 0]].concat();
    let chunk = built(
        "optional group s { optional int32 x; }",
        DataType::Int32,
        &[(Encoding::Plain, 4, body)],
    );
    assert_eq!(presence(&chunk, 1), [false, true, true, true]);
    assert_eq!(
        decode(&chunk).unwrap().as_primitive(),
        &Int32Array::from(vec![None, None, Some(7), None])
    );
}

/// The lists `[1, 2, 3, 4]`, null, `[]` and `[5]`, in pages that each claim to hold `rows`.
fn spanning_lists(rows: u32) -> Chunk {
    let page = |levels, repetition: &[u8], definition: &[u8], values: &[i32]| {
        (
            Encoding::Plain,
            levels,
            [&prefixed(&[repetition, definition]), bytemuck::cast_slice(values)].concat(),
        )
    };
    let pages = [
        page(2, &[3, 0b10], &[4, 2], &[1, 2]),
        page(1, &[2, 1], &[2, 2], &[3]),
        page(4, &[3, 0b0001], &[3, 0b1001_0010], &[4, 5]),
    ];
    let chunk = built("optional group l { repeated int32 x; }", DataType::Int32, &pages);
    let list =
        List { element: Field::new_list_field(DataType::Int32, true).into(), element_level: 2 };
    let shared = |page: &Arc<Page>| {
        Page::try_new(page.header, page.raw.clone(), page.codec, page.offset, 0..rows)
    };
    Chunk {
        column: Arc::new(Column { list: Some(list), ..(*chunk.column).clone() }),
        pages: chunk.pages.iter().map(|page| Arc::new(shared(page).unwrap())).collect(),
        rows_known: false,
        ..chunk
    }
}

#[test]
fn list_rows_span_pages() {
    let lists = [Some(vec![1, 2, 3, 4]), None, Some(vec![]), Some(vec![5])];
    let expected = ListArray::from_iter_primitive::<Int32Type, _, _>(
        lists.map(|list| Some(list?.into_iter().map(Some))),
    );
    assert_eq!(decode(&spanning_lists(4)).unwrap().as_list(), &expected);
    assert_eq!(presence(&spanning_lists(4), 1), [true, false, true, true]);
}

#[test]
fn list_pages_may_be_missing_where_their_rows_are_known() {
    let data = Random(4).array(&list_of(DataType::Int64, true), 900, true).unwrap();
    let mut chunk = written("indexed", &data, Layout { v2: true, ..Layout::default() });
    let mut row = 0;
    for page in &mut chunk.pages {
        let rows = chunk.origin.rows_of(&page.header, row).unwrap();
        row = rows.end;
        *page = Arc::new(
            Page::try_new(page.header, page.raw.clone(), page.codec, page.offset, rows).unwrap(),
        );
    }
    chunk.rows_known = true;
    let missing = chunk.pages.remove(1).rows.clone();
    let mask = mask_of(900, |row| !missing.contains(&(row as u32)));
    assert_eq!(
        &select(&mut decoder(slice::from_ref(&chunk)).0, &chunk, &mask).unwrap(),
        &taken(&data, &mask)
    );
}

// Damage

fn strings(values: &[&[u8]]) -> Chunk {
    built(
        "required binary x;",
        DataType::Utf8View,
        &[(Encoding::Plain, values.len() as u32, prefixed(values))],
    )
}

#[test]
fn each_kind_of_damage_gives_its_fault() {
    let page = |schema, data_type, encoding, body: &[u8]| {
        built(schema, data_type, &[(encoding, 2, body.to_vec())])
    };
    let coded = page("required binary x;", DataType::Utf8, Encoding::Dictionary, &[1, 4, 1]);
    let long_prefix = [deltas(&[0, 2], 128, 32), deltas(&[1, 0], 128, 32), vec![b'a']].concat();
    let cases = [
        (codes(2, &[2, 4, 3]), Fault::BAD_CODE),
        (codes(3, &[2, 4, 1]), Fault::TRUNCATED),
        (codes(1, &[33, 2, 0, 0, 0, 0, 0]), Fault("bit width is out of range")),
        (with_dictionary(codes(1, &[0]), 1 << 29, &[0; 4]), Fault::TRUNCATED),
        (page("required int64 x;", DataType::Int64, Encoding::Plain, &[0; 15]), Fault::TRUNCATED),
        (
            page("required int64 x;", DataType::Int64, Encoding::ByteStreamSplit, &[0; 15]),
            Fault::TRUNCATED,
        ),
        (
            page("required int64 x;", DataType::Int64, Encoding::DeltaBinaryPacked, &[0, 1, 2, 0]),
            Fault("DELTA encoding is damaged"),
        ),
        (
            page("optional int64 x;", DataType::Int64, Encoding::Plain, &prefixed(&[&[4, 2]])),
            Fault::BAD_LEVEL,
        ),
        (
            page(
                "required binary x;",
                DataType::Utf8,
                Encoding::Plain,
                &[0, 0, 0, 0, 9, 0, 0, 0, 1],
            ),
            Fault::TRUNCATED,
        ),
        (
            page("required binary x;", DataType::Utf8, Encoding::DeltaByteArray, &long_prefix),
            Fault("byte array has an impossible length"),
        ),
        (with_dictionary(coded, 2, &prefixed(&[b"a", &[0xff]])), Fault::BAD_UTF8),
        (strings(&[&[0xc3], &[0xa9]]), Fault::BAD_UTF8),
        (decimals(&[&[0, 0x80, 0, 0, 0]]), Fault::BAD_DECIMAL),
        (int96(TimeUnit::Nanosecond), Fault::INT96_OVERFLOW),
        (spanning_lists(5), Fault("pages do not hold the rows that the footer claims")),
    ];
    for (index, (chunk, fault)) in cases.into_iter().enumerate() {
        let outcome = select(&mut decoder(&[]).0, &chunk, &all_rows(&chunk));
        assert_eq!(
            outcome.unwrap_err().to_string(),
            chunk.origin.error(fault).to_string(),
            "case {index}"
        );
    }
}

#[test]
fn utf8_is_judged_as_the_standard_library_does_and_only_where_selected() {
    const EDGES: [u8; 16] = [
        0x41, 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc1, 0xc2, 0xdf, 0xe0, 0xed, 0xef, 0xf0, 0xf4,
        0xf5,
    ];
    let mut random = Random(5);
    let mut values = Vec::new();
    for lead in EDGES {
        for second in &EDGES[..8] {
            let len =
                (lead.leading_ones() as usize).clamp(1, 4) + usize::from(random.below(5) == 0);
            values.push([lead, *second, 0x80, 0xbf, 0x80][..len - random.below(8) / 7].to_vec());
        }
    }
    let chunks = [strings(&values.iter().map(Vec::as_slice).collect::<Vec<_>>())];
    let (mut decoder, _) = decoder(&chunks);
    for (index, value) in values.iter().enumerate() {
        let outcome = select(&mut decoder, &chunks[0], &mask_of(values.len(), |row| row == index));
        assert_eq!(outcome.is_ok(), str::from_utf8(value).is_ok(), "{value:x?}");
    }
}

#[test]
fn mutated_pages_give_rows_or_an_error() {
    use DataType::*;
    let mut random = Random(6);
    let (mut rows, mut errors) = (0, 0);
    for data_type in [Boolean, Int32, Decimal128(25, 0), Utf8View, list_of(Utf8View, true)] {
        for layout in Layout::encodings(&data_type) {
            let data = random.array(&data_type, 150, true).unwrap();
            let plain = Compression::UNCOMPRESSED;
            let sound = [(false, plain), (true, plain), (false, Compression::SNAPPY)].map(
                |(v2, compression)| {
                    written("mutated", &data, Layout { v2, compression, page_rows: 100, ..layout })
                },
            );
            for round in 0..60 {
                let mut chunk = sound[round % sound.len()].clone();
                let mut pages: Vec<_> =
                    chunk.pages.iter_mut().chain(&mut chunk.dictionary).collect();
                let page = pages.swap_remove(random.below(pages.len()));
                let (mut raw, mut header) = (page.raw.to_vec(), page.header);
                let body = header.stored_len as usize;
                for _ in 0..1 + random.below(3) {
                    // The front is where the headers of runs and blocks are.
                    let reach = if random.below(2) == 0 { body.min(24) } else { body };
                    raw[header.len as usize + random.below(reach)] =
                        [0, 0xff, random.bits() as u8][random.below(3)];
                }
                if random.below(4) == 0 {
                    header.stored_len -= random.below(body - header.levels_len() + 1) as u32;
                    header.plain_len = header.stored_len;
                    raw.truncate(header.page_len());
                }
                *page = Arc::new(
                    Page::try_new(header, raw.into(), page.codec, page.offset, page.rows.clone())
                        .unwrap(),
                );

                let (chunks, mask) = ([chunk], all_rows(&sound[0]));
                let (mut decoder, _) = decoder(&chunks);
                let mut outcomes = vec![
                    select(&mut decoder, &chunks[0], &mask)
                        .map(|array| array.to_data().validate_full().unwrap()),
                ];
                if let Some(cells) = cells(&chunks[0].column, &data) {
                    let program = random_program(&mut random, &[cells], 0);
                    outcomes.push(
                        run_filter(&mut decoder, slice_of(&chunks, &mask), program).map(drop),
                    );
                }
                for outcome in outcomes {
                    match outcome {
                        Ok(()) => rows += 1,
                        Err(Error::Chunk { .. }) => errors += 1,
                        Err(other) => panic!("{data_type}, {layout:?}: {other}"),
                    }
                }
            }
        }
    }
    assert!(rows > 100 && errors > 100, "{rows} and {errors}");
}

// Costs

fn noise(rows: usize, below: usize) -> ArrayRef {
    let mut random = Random(below as u64);
    Arc::new(Int64Array::from_iter_values((0..rows).map(|_| random.below(below) as i64)))
}

/// The same chunk, read into the decoder's own memory as a scan would.
fn read_pinned(decoder: &mut GpuDecoder, sample: &Sample) -> Chunk {
    let mut buffer = decoder.read_buffer(sample.file.len()).unwrap();
    buffer.as_mut().copy_from_slice(&sample.file);
    Sample { file: Bytes::from_owner(buffer), ..sample.clone() }.chunk().unwrap()
}

#[test]
fn syncs_and_launches_do_not_grow_with_pages_or_slices() {
    let cost = |page_rows, files| {
        let data = Random(7).array(&DataType::Utf8View, 1000, true).unwrap();
        let layout =
            Layout { compression: Compression::SNAPPY, ..layout(Written::PLAIN, 400, page_rows) };
        let chunks: Vec<_> =
            (0..files).map(|file| written(&format!("{file}"), &data, layout)).collect();
        let (mut decoder, counters) = decoder(&chunks);
        let slices = |mask| chunks.chunks(1).map(move |chunk| slice_of(chunk, &mask));
        let program =
            leaf(0, Test::Bytes(vec![ByteRange { start: b"b".to_vec(), end: None }]), false);
        let passed =
            block_on(decoder.filter(
                slices(all_rows(&chunks[0])).map(|slice| (slice, program.clone())).collect(),
            ));
        block_on(decoder.select(slices(passed.unwrap().remove(0)).collect())).unwrap();
        [&counters.syncs, &counters.launches].map(|counter| counter.load(Relaxed))
    };
    let [syncs, launches] = cost(500, 1);
    assert!(syncs == 2 && launches <= 14, "{syncs} syncs, {launches} launches");
    assert_eq!(cost(40, 6), [syncs, launches]);
}

#[test]
fn only_stored_pages_go_up_and_only_survivors_come_down() {
    const ROWS: usize = 150_000;
    const FIXED: u64 = 1024;
    let stats = isolated(&[], || {
        let layout =
            Layout { compression: Compression::SNAPPY, ..layout(Written::PLAIN, 0, 20_000) };
        let sample = Sample::write("bus", noise(ROWS, 100_000), layout).unwrap();
        let gpus = emulated(&GpuOptions::default()).unwrap();
        for (highest, is_pinned) in [(9, true), (999, false), (49_999, true)] {
            let (mut decoder, counters) = admit(&gpus, &[sample.chunk().unwrap()]);
            let chunks = [if is_pinned {
                read_pinned(&mut decoder, &sample)
            } else {
                sample.chunk().unwrap()
            }];
            let mut mask = run_filter(
                &mut decoder,
                slice_of(&chunks, &all_rows(&chunks[0])),
                keys(0, highest),
            )
            .unwrap();
            // The host drops a row, so the mask has to go up again.
            mask.fill(mask.last().unwrap()..ROWS, false);
            assert_eq!(
                &select(&mut decoder, &chunks[0], &mask).unwrap(),
                &taken(&sample.data, &mask)
            );
            let (up, down) =
                (counters.bytes_to_device.load(Relaxed), counters.bytes_from_device.load(Relaxed));
            let (stored, rows) = (demand(&chunks).stored_bytes as u64, mask.count() as u64);
            assert!((stored * 99 / 100..=stored * 105 / 100).contains(&up), "{up} up for {stored}");
            // A sparse mask is two bytes a survivor, and a dense one a bit a row.
            let most = 8 * rows + (2 * rows).min(ROWS as u64 / 8) + FIXED;
            assert!((8 * rows..=most).contains(&down), "{down} down for {rows} rows");
        }
    });
    let Some(stats) = stats else { return };
    assert_eq!(stats.calls("cuEventSynchronize") + stats.calls("cuStreamSynchronize"), 6);
    assert!(stats.calls("cuMemcpyHtoDAsync") <= 3 * 8, "pages must share copies");
}

#[test]
fn dictionary_strings_come_down_as_codes_and_batches_count_only_their_rows() {
    const ROWS: usize = 20_000;
    let words = (0..ROWS).map(|row| format!("a string that is too long to inline {}", row % 100));
    let data: ArrayRef = Arc::new(StringViewArray::from_iter_values(words));
    let chunks = [
        written("codes", &data, layout(Written::PLAIN, 1 << 20, ROWS)),
        written("plain", &data.slice(0, 4000), layout(Written::PLAIN, 0, ROWS)),
        written("numbers", &noise(ROWS, 9), layout(Written::PLAIN, 0, ROWS)),
    ];
    let (mut decoder, counters) = decoder(&chunks);
    assert_eq!(&select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap(), &data);
    assert!(counters.bytes_from_device.load(Relaxed) < ROWS as u64 + 512);
    for (chunk, row_bytes) in chunks[1..].iter().zip([16 + 38, 8]) {
        let mut readers =
            block_on(decoder.select(vec![slice_of(slice::from_ref(chunk), &all_rows(chunk))]))
                .unwrap();
        let batch = readers[0][0].read(&Vec::from_iter(0..100)).unwrap();
        assert!(batch.get_buffer_memory_size() <= 100 * row_bytes);
    }
}

/// Each decoding kernel's least lane utilisation and longest thread, on the pages of the next test.
const KERNELS: [(&str, f64, u64); 14] = [
    ("runs_index", 0.5, 5000),
    ("levels_rank", 0.7, 300),
    ("plain_offsets", 0.3, 3000),
    ("delta_decode", 0.8, 4500),
    ("mask_unpack", 0.6, 300),
    ("mask_pack", 0.8, 80),
    ("filter_rows", 0.8, 1800),
    ("gather_rows", 0.8, 400),
    ("gather_sums", 0.7, 50),
    ("bytes_copy", 0.8, 1700),
    ("list_pages", 0.4, 350),
    ("list_lengths", 0.75, 800),
    ("list_elements", 0.75, 1200),
    ("download_used", 0.9, 100),
];

#[test]
fn no_kernel_leaves_its_work_to_one_lane() {
    const ROWS: usize = 30_000;
    let stats = isolated(&[], || {
        let mut random = Random(8);
        let mut column = |data_type, layout: Layout| {
            written(&format!("{layout:?}"), &random.array(&data_type, ROWS, true).unwrap(), layout)
        };
        let chunks = [
            column(DataType::Int64, layout(Written::PLAIN, 1 << 30, ROWS)),
            column(DataType::Int64, layout(Written::DELTA_BINARY_PACKED, 0, ROWS)),
            column(DataType::Utf8View, layout(Written::PLAIN, 0, ROWS)),
            column(list_of(DataType::Float32, false), layout(Written::PLAIN, 0, 400)),
        ];
        let (mut decoder, _) = admit(&emulated(&GpuOptions::default()).unwrap(), &chunks);
        let program =
            Program::Any(vec![keys(i128::MIN, -9), Program::Compare(0, Comparison::Less, 1)]);
        let passed =
            run_filter(&mut decoder, slice_of(&chunks, &random.mask(ROWS, 2)), program).unwrap();
        block_on(decoder.select(vec![slice_of(&chunks, &passed)])).unwrap();
    });
    let Some(stats) = stats else { return };
    for (kernel, utilisation, longest) in KERNELS {
        let actual = &stats.kernels[kernel];
        assert!(
            actual.lane_utilisation >= utilisation && actual.longest_thread <= longest,
            "{kernel}: {actual:?}"
        );
    }
}

// Memory, devices and failures

#[test]
fn results_held_forever_cost_no_allocation_past_the_cap() {
    let stats = isolated(&[], || {
        gpu::set_pinned_result_limit(1 << 20);
        let data = Random(9).array(&DataType::Decimal256(12, 0), 10_000, false).unwrap();
        let sample = Sample::write("held", data, layout(Written::PLAIN, 0, 10_000)).unwrap();
        let gpus = emulated(&GpuOptions::default()).unwrap();
        let pass = |_| {
            let (mut decoder, _) = admit(&gpus, &[sample.chunk().unwrap()]);
            let chunks = [read_pinned(&mut decoder, &sample)];
            let mut readers =
                block_on(decoder.select(vec![slice_of(&chunks, &all_rows(&chunks[0]))])).unwrap();
            readers[0][0].read(&Vec::from_iter(0..10_000)).unwrap()
        };
        // Together they are several times the pool's first slab.
        let held: Vec<_> = (0..50).map(pass).collect();
        assert!(held.iter().all(|array| array == &sample.data));
        assert_eq!(gpus.memory_in_use(), 0);
    });
    let Some(stats) = stats else { return };
    assert_eq!((stats.device_allocations, stats.pinned_allocations), (1, 1));
    assert_eq!((stats.calls("cuStreamCreate"), stats.calls("cuEventCreate")), (1, 1));
}

#[test]
fn concurrent_and_cancelled_passes_stay_within_the_limit() {
    const LIMIT: usize = 3 << 20;
    let stats = isolated(&[], || {
        gpu::set_gpu_memory_limit(LIMIT);
        let gpus = emulated(&GpuOptions::default()).unwrap();
        let data = noise(2000, 1000);
        let chunks = [written("shared", &data, Layout::default())];
        let query = |seed| {
            let mut random = Random(seed);
            for _ in 0..12 {
                let demand = Demand { stored_bytes: random.below(LIMIT / 2), ..demand(&chunks) };
                let mut decoder = block_on(gpus.admit(demand, &Arc::default())).unwrap();
                let mask = random.mask(2000, 5);
                if random.below(2) == 0 {
                    drop(decoder.select(vec![slice_of(&chunks, &mask)]).now_or_never());
                }
                if random.below(3) > 0 {
                    assert_eq!(
                        &select(&mut decoder, &chunks[0], &mask).unwrap(),
                        &taken(&data, &mask)
                    );
                }
            }
        };
        thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || query(seed)))));

        let asking = |bytes: usize| Demand {
            stored_bytes: bytes - Demand::default().device_bytes(),
            ..Demand::default()
        };
        let counters = Arc::default();
        let everything = block_on(gpus.admit(asking(LIMIT), &counters)).unwrap();
        assert!(gpus.try_decoder(Demand::default(), &counters).is_none());
        drop(everything);
        assert!(matches!(
            block_on(gpus.admit(asking(LIMIT + 1), &counters)),
            Err(Error::Device(_))
        ));
        let large = written("large", &noise(LIMIT / 8, 1000), layout(Written::PLAIN, 0, 100_000));
        let outcome = select(&mut admit(&gpus, &[]).0, &large, &all_rows(&large));
        assert!(matches!(outcome, Err(Error::Device(_))));
        assert_eq!(gpus.memory_in_use(), 0);
    });
    assert!(stats.is_none_or(|stats| stats.peak_device_bytes <= LIMIT as u64));
}

#[test]
fn the_cache_spares_the_bus_and_forgets_the_least_recently_used() {
    isolated(&[], || {
        let options = GpuOptions {
            cache_bytes: 100_000,
            memory_limit: Some(2 << 20),
            ..GpuOptions::default()
        };
        let gpus = emulated(&options).unwrap();
        let data = noise(5000, 1 << 60);
        let files = ["a", "b", "c"].map(|name| {
            written(name, &data, Layout { v2: true, ..layout(Written::PLAIN, 0, 1000) })
        });
        // Returns how many pages were resident.
        let scan = |file: &Chunk| {
            let (mut decoder, counters) = admit(&gpus, slice::from_ref(file));
            let mut chunk = file.clone();
            for page in &mut chunk.pages {
                *page = decoder.resident_page(&file.origin, page.offset).unwrap_or(page.clone());
            }
            assert_eq!(&select(&mut decoder, &chunk, &all_rows(file)).unwrap(), &data);
            let resident = chunk.pages.iter().filter(|page| page.raw.is_empty()).count();
            assert_eq!(counters.bytes_to_device.load(Relaxed) / 8000, 5 - resident as u64);
            drop(decoder);
            assert!(gpus.memory_in_use() <= options.cache_bytes);
            resident
        };
        assert_eq!([0, 1, 0, 2, 0].map(|file| scan(&files[file])), [0, 0, 5, 0, 5]);
        assert!(scan(&files[1]) < 5);
        let mut changed = files[0].clone();
        changed.origin.file = Arc::new(FileId { name: "a".into(), version: Some("new".into()) });
        assert_eq!(scan(&changed), 0);
        let all = Demand {
            stored_bytes: (2 << 20) - Demand::default().device_bytes(),
            ..Demand::default()
        };
        assert!(gpus.try_decoder(all, &Arc::default()).is_some(), "the cache must give way");
    });
}

#[test]
fn devices_share_passes() {
    isolated(&[("HSCAN_EMULATOR_DEVICES", "2")], || {
        let gpus = emulated(&GpuOptions { streams: 1, ..GpuOptions::default() }).unwrap();
        let data = noise(500, 9);
        let chunks = [written("either", &data, Layout::default())];
        let mut decoders = [admit(&gpus, &chunks).0, admit(&gpus, &chunks).0];
        assert_eq!(decoders.each_ref().map(GpuDecoder::ordinal), [0, 1]);
        assert!(gpus.try_decoder(Demand::default(), &Arc::default()).is_none());
        for decoder in &mut decoders {
            assert_eq!(&select(decoder, &chunks[0], &all_rows(&chunks[0])).unwrap(), &data);
        }
        assert!(emulated(&GpuOptions::only(2)).unwrap_err().to_string().contains("no device 2"));
    });
}

#[test]
fn any_driver_call_may_fail() {
    const CALLS: [&str; 12] = [
        "cuInit",
        "cuModuleLoadData",
        "cuMemGetInfo",
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuStreamCreate",
        "cuEventCreate",
        "cuMemsetD8Async",
        "cuMemcpyHtoDAsync",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync",
        "cuEventSynchronize",
    ];
    let scan = || {
        let data = noise(300, 9);
        let chunks = [written("fails", &data, Layout::default())];
        let gpus = emulated(&GpuOptions::default())?;
        let mut decoder = block_on(gpus.admit(demand(&chunks), &Arc::default()))?;
        let mask = run_filter(&mut decoder, slice_of(&chunks, &all_rows(&chunks[0])), keys(0, 4))?;
        assert_eq!(&select(&mut decoder, &chunks[0], &mask)?, &taken(&data, &mask));
        Ok(())
    };
    let first = CALLS.map(|call| format!("{call}:1:719"));
    let later = (2..7).map(|nth| format!("cuLaunchKernel:{nth}:700:sticky"));
    let others = ["cuMemHostAlloc:1:2", "cuEventRecord:2:719"].map(String::from);
    for failure in first.into_iter().chain(later).chain(others) {
        let ran = isolated(&[("HSCAN_EMULATOR_FAIL", &failure)], || {
            assert!(matches!(scan(), Err(Error::Device(_))));
            // Only a lack of memory leaves the device in use.
            assert_eq!(scan().is_ok(), env::var("HSCAN_EMULATOR_FAIL").unwrap().ends_with(":2"));
        });
        if ran.is_none() {
            return;
        }
    }
}

#[test]
fn a_lost_device_is_no_longer_trusted_and_is_logged_once() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    struct Counting;
    impl log::Log for Counting {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, _: &log::Record) {
            WARNINGS.fetch_add(1, Relaxed);
        }
        fn flush(&self) {}
    }
    // Only timing makes this call, so the device is lost when the test chooses.
    isolated(&[("HSCAN_EMULATOR_FAIL", "cuEventElapsedTime:1:719:sticky")], || {
        log::set_logger(&Counting).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        let gpus = wait_for_trust();
        let chunks = [written("lost", &noise(300, 9), Layout::default())];
        gpu::set_kernel_timing(true);
        for (mut decoder, _) in [admit(&gpus, &chunks), admit(&gpus, &chunks)] {
            let outcome = select(&mut decoder, &chunks[0], &all_rows(&chunks[0]));
            assert!(matches!(outcome, Err(Error::Device(_))));
        }
        assert!(Gpus::trusted(&GpuOptions::default()).is_none());
        assert!(block_on(gpus.decoder(Demand::default(), &Arc::default())).is_err());
        assert_eq!((WARNINGS.load(Relaxed), gpus.memory_in_use()), (1, 0));
    });
}

#[test]
fn a_forked_child_sees_no_gpu() {
    unsafe extern "C" {
        fn fork() -> c_int;
        fn waitpid(process: c_int, status: *mut c_int, options: c_int) -> c_int;
        fn _exit(status: c_int) -> !;
    }
    isolated(&[], || {
        let options = GpuOptions::default();
        let (gpus, mut status) = (emulated(&options).unwrap(), -1);
        // SAFETY: the child calls only the code under test, and leaves without running destructors.
        unsafe {
            let child = fork();
            if child == 0 {
                let has_decoder = gpus.try_decoder(Demand::default(), &Arc::default()).is_some();
                _exit(
                    (has_decoder
                        || Gpus::trusted(&options).is_some()
                        || emulated(&options).is_ok())
                    .into(),
                );
            }
            waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn ptx_loads_from_a_directory_if_one_is_named() {
    let empty = tempfile::tempdir().unwrap();
    isolated(&[("HSCAN_PTX_DIR", empty.path().to_str().unwrap())], || {
        assert!(emulated(&GpuOptions::default()).unwrap_err().to_string().contains("runs.ptx"));
    });
}

#[test]
fn kernels_and_copies_are_timed() {
    isolated(&[], || {
        let chunks = [written("timed", &noise(1000, 9), Layout::default())];
        let (mut decoder, counters) = admit(&emulated(&GpuOptions::default()).unwrap(), &chunks);
        gpu::set_kernel_timing(true);
        select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap();
        let timings = gpu::take_kernel_timings();
        assert_eq!(
            timings.iter().map(|timing| timing.launches).sum::<u64>(),
            counters.launches.load(Relaxed)
        );
        assert!(timings.iter().any(|timing| timing.name == "gather_rows"
            && timing.bytes == 8000
            && timing.seconds > 0.0));
        gpu::set_kernel_timing(false);
        select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap();
        assert_eq!(gpu::take_kernel_timings(), []);
        let rates = gpu::copy_rates(0, 1 << 20).unwrap();
        assert!(rates.to_device.is_normal() && rates.from_device.is_normal());
    });
}

// Results that stay on the device

/// Copies an exported array to the host, as a consumer of the interface would read it.
///
/// # Safety
///
/// The array must be live and of `data_type`, and its device's context current.
unsafe fn import(array: &gpu::ArrowArray, data_type: &DataType) -> ArrayData {
    let rows = array.length as usize;
    // SAFETY: the caller vouches for the array, whose buffers have the lengths of its type.
    unsafe {
        let pointers = slice::from_raw_parts(array.buffers, array.n_buffers as usize);
        let buffer = |index: usize, len: usize| {
            let mut bytes = vec![0u8; len];
            sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), pointers[index] as u64, len)
                .result()
                .unwrap();
            Buffer::from_slice_ref(bytes)
        };
        let (buffers, fields) = match data_type {
            DataType::Struct(fields) => (vec![], fields.to_vec()),
            DataType::List(element) => (vec![buffer(1, 4 * (rows + 1))], vec![element.clone()]),
            DataType::Boolean => (vec![buffer(1, rows.div_ceil(8))], vec![]),
            DataType::Utf8 => {
                let offsets = buffer(1, 4 * (rows + 1));
                (
                    vec![offsets.clone(), buffer(2, offsets.typed_data::<i32>()[rows] as usize)],
                    vec![],
                )
            }
            other => (vec![buffer(1, rows * other.primitive_width().unwrap())], vec![]),
        };
        assert_eq!((pointers.len(), array.n_children as usize), (buffers.len() + 1, fields.len()));
        assert_eq!(pointers[0].is_null(), array.null_count == 0);
        let validity = (!pointers[0].is_null()).then(|| buffer(0, rows.div_ceil(8)));
        let children = fields
            .iter()
            .enumerate()
            .map(|(i, field)| import(&**array.children.add(i), field.data_type()));
        ArrayData::try_new(data_type.clone(), rows, validity, 0, buffers, children.collect())
            .unwrap()
    }
}

#[test]
fn selections_stay_on_the_callers_stream_as_arrow_device_arrays() {
    use DataType::*;
    let stats = isolated(&[], || {
        emulated(&GpuOptions::default()).unwrap();
        let (mut context, mut stream) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the driver has started, and the stream is never destroyed.
        let gpus = unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuStreamCreate(&mut stream, 1).result().unwrap();
            block_on(Gpus::on_stream(0, stream.cast::<c_void>().into(), &GpuOptions::default()))
                .unwrap()
        };
        let mut random = Random(10);
        let types = [Int16, Boolean, Utf8View, list_of(Utf8View, true)];
        let arrays =
            types.map(|data_type| random.array(&data_type, 800, data_type != Int16).unwrap());
        let chunk = |data: &ArrayRef| {
            written(&data.data_type().to_string(), data, layout(Written::PLAIN, 900, 300))
        };
        let chunks = arrays.each_ref().map(chunk);
        let mask = random.mask(800, 2);
        let mut exported =
            block_on(admit(&gpus, &chunks).0.select_on_device(vec![slice_of(&chunks, &mask)]))
                .unwrap();
        let mut exported = exported.remove(0);
        assert_eq!((exported.device_type, exported.device_id, exported.reserved), (2, 0, [0; 3]));

        let fields =
            chunks.iter().map(|chunk| Field::new("x", gpu::device_type(&chunk.column), true));
        // SAFETY: this is how the interface says to wait for an array, to read it, to move a child
        // out of it and to release it.
        let (whole, moved) = unsafe {
            sys::cuEventSynchronize(*exported.sync_event.cast()).result().unwrap();
            let whole = import(&exported.array, &Struct(fields.collect()));
            let child = *exported.array.children.add(2);
            let moved = child.read();
            (*child).release = None;
            exported.array.release.unwrap()(&mut exported.array);
            (whole, moved)
        };
        assert!(exported.array.release.is_none() && gpus.memory_in_use() > 0);
        for (actual, data) in whole.child_data().iter().zip(&arrays) {
            let expected = cast(&taken(data, &mask), actual.data_type()).unwrap();
            assert_eq!(&make_array(actual.clone()), &expected);
        }
        // SAFETY: a moved child stays live until it is released itself.
        assert_eq!(unsafe { import(&moved, &Utf8) }, whole.child_data()[2]);
        drop(moved);
        assert_eq!(gpus.memory_in_use(), 0);
    });
    assert!(stats.is_none_or(|stats| stats.calls("cuStreamCreate") == 1));
}
