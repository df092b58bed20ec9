//! Hand-built pages: odd but valid ones, and damaged ones.

use super::round_trip::cells;
use super::round_trip::keys;
use super::round_trip::leaf;
use super::round_trip::random_program;
use super::*;

/// A chunk of the one leaf of `schema`, from V1 pages given as encoding, levels and body.
pub(super) fn built(
    schema: &str,
    data_type: DataType,
    pages: &[(Encoding, u32, Vec<u8>)],
) -> Chunk {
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
        reused: false,
        resident: None,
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

pub(super) fn with_dictionary(chunk: Chunk, entries: u32, body: &[u8]) -> Chunk {
    Chunk {
        dictionary: Some(built_page(PageKind::Dictionary, Encoding::Plain, body, 0, 0..entries)),
        ..chunk
    }
}

/// `PLAIN` byte arrays, and also how V1 pages hold their levels.
pub(super) fn prefixed(parts: &[&[u8]]) -> Vec<u8> {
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
fn a_damaged_page_is_an_error_even_where_a_calculation_gives_up() {
    // Four times the code 3, which the dictionary lacks.
    let chunks = [codes(4, &[2, 8, 3])];
    for operand in [Operand::Number(0), Operand::Lookup(0, vec![0; 4].into())] {
        let work = vec![Calculation {
            slice: slice_of(&chunks, &all_rows(&chunks[0])),
            operands: vec![operand],
            steps: vec![Step::Operand(0), Step::Constant(Some(1)), Step::Within(1, 0, 0)],
            results: vec![0],
        }];
        let (mut decoder, _) = decoder(&chunks);
        let filtered = block_on(decoder.filter_calculated(work.clone())).map(drop);
        for outcome in [filtered, block_on(decoder.fold(work, 1, Vec::new())).map(drop)] {
            assert!(outcome.unwrap_err().to_string().contains(Fault::BAD_CODE.0));
        }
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
    let kind =
        PageKind::V2 { rows: 2, nulls: 0, repetition_len: 1, definition_len: 2, compressed: false };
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
    let program =
        Program::Column(ColumnTest { column: 0, null_passes: false, test: None, codes: set });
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
    let list = Nesting { depth: 1, element_level: 2 };
    let shared = |page: &Arc<Page>| {
        Page::try_new(page.header, page.raw.clone(), page.codec, page.offset, 0..rows)
    };
    Chunk {
        column: Arc::new(Column { list: Some(list), ..(*chunk.column).clone() }),
        pages: chunk.pages.iter().map(|page| Arc::new(shared(page).unwrap())).collect(),
        ..chunk
    }
}

#[test]
fn list_rows_span_pages() {
    let lists = [Some(vec![1, 2, 3, 4]), None, Some(vec![]), Some(vec![5])];
    let expected = ListArray::from_iter_primitive::<Int32Type, _, _>(
        lists.map(|list| Some(list?.into_iter().map(Some))),
    );
    let expected = cast(&expected, &list_of(DataType::Int32, false)).unwrap();
    assert_eq!(&decode(&spanning_lists(4)).unwrap(), &expected);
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
    let missing = chunk.pages.remove(1).rows.clone();
    let mask = mask_of(900, |row| !missing.contains(&(row as u32)));
    assert_eq!(
        &select(&mut decoder(slice::from_ref(&chunk)).0, &chunk, &mask).unwrap(),
        &taken(&data, &mask)
    );
}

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
