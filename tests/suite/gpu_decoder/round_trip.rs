//! Generated files, whole, masked and filtered.

use super::costs::KERNELS;
use super::*;

#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub(super) enum Cell {
    Key(i128),
    Bytes(Vec<u8>),
}

/// The values as programs see them, if programs can.
pub(super) fn cells(column: &Column, data: &ArrayRef) -> Option<Vec<Option<Cell>>> {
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
        Program::Column(leaf) => {
            match (&columns[leaf.column][row], leaf.test.as_deref().unwrap()) {
                (None, _) => leaf.null_passes,
                (_, &Test::Always(answer)) => answer,
                (&Some(Cell::Key(key)), Test::Keys(keys)) => keys.overlaps(key, key),
                (Some(Cell::Bytes(value)), Test::Bytes(ranges)) => {
                    ByteRange::first_reaching(ranges, value)
                        .is_some_and(|range| &range.start <= value)
                }
                (Some(Cell::Bytes(value)), Test::Like(pattern)) => is_like(value, pattern),
                mismatch => panic!("{mismatch:?}"),
            }
        }
    }
}

pub(super) fn leaf(column: usize, test: Test, null_passes: bool) -> Program {
    Program::Column(ColumnTest { column, null_passes, test: Some(Arc::new(test)), codes: None })
}

pub(super) fn keys(low: i128, high: i128) -> Program {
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
        (&Cell::Key(near), 1..4) => {
            Test::Keys(KeySet::new((-4..5).map(|i| (near + 3 * i, near + 3 * i)).collect()))
        }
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

pub(super) fn random_program(
    random: &mut Random,
    columns: &[Vec<Option<Cell>>],
    depth: usize,
) -> Program {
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
                let actual = read_rows(&mut *reader, chunk, mask).unwrap();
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
