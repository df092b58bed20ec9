//! Leaves under lists, maps and structs, and the coded forms, on both devices. The oracle is
//! `Sample::elements`.

use super::costs::read_pinned;
use super::pages::{built, prefixed, with_dictionary};
use super::*;

const ROWS: usize = 400;

fn shapes() -> Vec<DataType> {
    use DataType::*;
    let pair = |nullable| {
        Struct(vec![Field::new("a", Int64, nullable), Field::new("b", Utf8View, true)].into())
    };
    let holder = Struct(vec![Field::new("l", list_of(Boolean, true), true)].into());
    vec![
        list_of(Float32, false),
        list_of(list_of(Int32, true), true),
        list_of(list_of(list_of(Utf8, false), false), true),
        list_of(pair(false), true),
        list_of(holder.clone(), false),
        holder,
        map_of(Utf8View, list_of(Decimal128(25, 1), true)),
    ]
}

fn with_form(chunk: &Chunk, form: Form) -> Chunk {
    Chunk { column: Arc::new(Column { form, ..(*chunk.column).clone() }), ..chunk.clone() }
}

/// The chunk as an offset index would place it, with only the pages that hold `wanted` rows.
fn placed(chunk: &Chunk, starts: &RowMask, wanted: &RowMask) -> Chunk {
    let (mut level, mut row, mut pages) = (0, 0, Vec::new());
    for page in &chunk.pages {
        let levels = level..level + page.header.values as usize;
        let rows = row..row + starts.slice(levels.clone()).count();
        (level, row) = (levels.end, rows.end);
        if wanted.any_in(rows.clone()) {
            let rows = rows.start as u32..rows.end as u32;
            let page = Page::try_new(page.header, page.raw.clone(), page.codec, page.offset, rows);
            pages.push(Arc::new(page.unwrap()));
        }
    }
    Chunk { pages, ..chunk.clone() }
}

/// The CPU's and the GPU's reader of the rows in `mask`.
fn readers(chunk: &Chunk, mask: &RowMask) -> [Result<Box<dyn ColumnReader>>; 2] {
    let chunks = slice::from_ref(chunk);
    let decoders: [Box<dyn Decoder>; 2] =
        [Box::new(cpu::CpuDecoder::new(&Arc::default())), Box::new(decoder(chunks).0)];
    decoders
        .map(|mut own| Ok(block_on(own.select(vec![slice_of(chunks, mask)]))?.remove(0).remove(0)))
}

fn assert_same(actual: &Elements, expected: &Elements, name: &str) {
    actual.values.to_data().validate_full().unwrap();
    assert_eq!(actual.levels, expected.levels, "{name}");
    assert_eq!(&actual.values, &expected.values, "{name}");
}

#[test]
fn both_devices_give_the_elements_of_any_nesting() {
    let mut random = Random(15);
    for (round, data_type) in shapes().iter().cycle().take(28).enumerate() {
        let data = random.array(data_type, ROWS, round % 3 > 0).unwrap();
        let dictionary_bytes = [0, 300, 1 << 30][random.below(3)];
        let layout = Layout {
            v2: round % 2 == 1,
            compression: [Compression::UNCOMPRESSED, Compression::SNAPPY][random.below(2)],
            ..layout(Written::PLAIN, dictionary_bytes, 20 + random.below(200))
        };
        let sample = Sample::write("nested", data, layout).unwrap();
        for (leaf, chunk) in sample.chunks().unwrap().iter().enumerate() {
            let all = sample.elements(leaf, &all_rows(chunk)).unwrap().levels;
            for one_in in [1, 2, 60] {
                let mask = random.mask(ROWS, one_in);
                let form = [Form::Declared, Form::Coded, Form::Dictionary][random.below(3)];
                let mut chunk = with_form(chunk, form);
                if random.below(2) == 0 {
                    chunk = placed(&chunk, &all.continues[0].complement(), &mask);
                }
                let expected = sample.elements(leaf, &mask).unwrap();
                for (reader, device) in readers(&chunk, &mask).into_iter().zip(["CPU", "GPU"]) {
                    let batch = 1 + random.below(150);
                    let actual = read_elements(&mut *reader.unwrap(), &mask, batch).unwrap();
                    assert_same(
                        &actual,
                        &expected,
                        &format!("{device}, {round}, {leaf}, {one_in}"),
                    );
                }
            }
        }
    }
}

#[test]
fn cached_leaves_and_slices_that_start_late_give_their_elements() {
    const FIRST: usize = 77;
    let mut random = Random(16);
    let data = random.array(&shapes().pop().unwrap(), ROWS, true).unwrap();
    let sample = Sample::write("cached", data, layout(Written::PLAIN, 1 << 30, 90)).unwrap();
    isolated(&[], || {
        let gpus = emulated(&GpuOptions { cache_bytes: 8 << 20, ..Default::default() }).unwrap();
        for (leaf, chunk) in sample.chunks().unwrap().iter().enumerate() {
            let chunk = with_form(chunk, Form::Dictionary);
            let (mut decoder, counters) = admit(&gpus, slice::from_ref(&chunk));
            let key = ChunkKey { file: chunk.origin.file.clone(), row_group: 0, leaf };
            assert!(matches!(decoder.look_up(&key, demand([&chunk])), Cached::Wanted));
            let kept = block_on(decoder.keep(vec![(key, chunk.clone())])).unwrap().remove(0);
            let WholeChunk { dictionary, pages, resident } = kept.unwrap();
            let chunks = vec![Chunk { dictionary, pages, resident, ..chunk }];
            for mask in [random.mask(ROWS - FIRST, 3), RowMask::filled(ROWS - FIRST, true)] {
                let rows = mask_of(ROWS, |row| row >= FIRST && mask.get(row - FIRST));
                let slice = Slice { first_row: FIRST as u32, mask, chunks: chunks.clone() };
                let mut readers = block_on(decoder.select(vec![slice])).unwrap();
                let actual = read_elements(&mut *readers[0][0], &rows, 50).unwrap();
                assert_same(&actual, &sample.elements(leaf, &rows).unwrap(), "cached");
            }
            assert_eq!(counters.syncs.load(Relaxed), 3);
        }
    });
}

/// Lists of lists of required numbers, in V1 pages that all claim `rows`. Each page is given as its
/// repetition and definition levels, and the numbers count up.
fn lists_of_lists(rows: u32, pages: &[(&[u8], &[u8])]) -> Chunk {
    let mut numbers = 0i32..;
    let runs = |levels: &[u8]| Vec::from_iter(levels.iter().flat_map(|&level| [2, level]));
    let page = |&(repetition, definition): &(&[u8], &[u8])| {
        let mut body = prefixed(&[&runs(repetition), &runs(definition)]);
        let count = definition.iter().filter(|&&level| level == 2).count();
        body.extend(numbers.by_ref().take(count).flat_map(i32::to_le_bytes));
        (Encoding::Plain, repetition.len() as u32, body)
    };
    let pages: Vec<_> = pages.iter().map(page).collect();
    let chunk = built("repeated group l { repeated int32 x; }", DataType::Int32, &pages);
    let shared = |page: &Arc<Page>| {
        Page::try_new(page.header, page.raw.clone(), page.codec, page.offset, 0..rows).unwrap()
    };
    let list = Some(Nesting { depth: 2, element_level: 2 });
    Chunk {
        column: Arc::new(Column { list, ..(*chunk.column).clone() }),
        pages: chunk.pages.iter().map(shared).map(Arc::new).collect(),
        ..chunk
    }
}

#[test]
fn rows_span_pages_and_tiles() {
    // `[[0, 1], [], [2, ..., 602]]`, `[]` and `[[603], [604]]`.
    let pages: [(&[u8], &[u8]); 5] = [
        (&[0, 2], &[2, 2]),
        (&[1, 1], &[1, 2]),
        (&[2; 600], &[2; 600]),
        (&[0, 0], &[0, 2]),
        (&[1], &[2]),
    ];
    let chunk = lists_of_lists(3, &pages);
    let rows = [(604, 0..603), (1, 0..0), (2, 603..605)];
    for (bits, batch) in (1..8).flat_map(|bits| [(bits, 1), (bits, 3)]) {
        let mask = mask_of(3, |row| bits >> row & 1 == 1);
        let [cpu, gpu] = readers(&chunk, &mask)
            .map(|reader| read_elements(&mut *reader.unwrap(), &mask, batch).unwrap());
        assert_same(&gpu, &cpu, &format!("{bits:b}"));
        assert_eq!(gpu.levels.count(), mask.iter().map(|row| rows[row].0).sum::<usize>());
        let numbers = Int32Array::from_iter_values(mask.iter().flat_map(|row| rows[row].1.clone()));
        assert_eq!(gpu.values.as_primitive(), &numbers);
    }
}

#[test]
fn damaged_levels_are_errors_on_both_devices() {
    const BAD_ROWS: Fault = Fault("pages do not hold the rows that the footer claims");
    let cases = [
        (lists_of_lists(1, &[(&[0, 3], &[2, 2])]), Fault::BAD_LEVEL),
        (lists_of_lists(1, &[(&[0, 4], &[2, 2])]), Fault::BAD_LEVEL),
        (lists_of_lists(1, &[(&[0, 1], &[2, 3])]), Fault::BAD_LEVEL),
        (lists_of_lists(1, &[(&[0, 1], &[2])]), Fault::TRUNCATED),
        (lists_of_lists(1, &[(&[1, 0], &[2, 2])]), BAD_ROWS),
        (lists_of_lists(1, &[(&[0, 0], &[2, 2])]), BAD_ROWS),
        (lists_of_lists(3, &[(&[0], &[2]), (&[0], &[2])]), BAD_ROWS),
    ];
    for (index, (chunk, fault)) in cases.into_iter().enumerate() {
        let mask = all_rows(&chunk);
        for reader in readers(&chunk, &mask) {
            let error = reader.and_then(|mut own| read_elements(&mut *own, &mask, 9)).unwrap_err();
            assert_eq!(error.to_string(), chunk.origin.error(fault).to_string(), "case {index}");
        }
    }
}

#[test]
fn a_chunk_may_have_more_pages_than_a_block_has_threads() {
    let data = Random(20).array(&list_of(DataType::Int32, true), ROWS, true).unwrap();
    let chunk = written("pages", &data, layout(Written::PLAIN, 0, 1));
    assert!(chunk.pages.len() > 256);
    assert_eq!(&decode(&chunk).unwrap(), &data);
}

#[test]
fn only_a_plain_list_with_sound_levels_stays_on_the_device() {
    let refusal = |chunk: Chunk| {
        let chunks = [chunk];
        let slices = vec![slice_of(&chunks, &all_rows(&chunks[0]))];
        block_on(decoder(&chunks).0.select_on_device(slices)).unwrap_err().to_string()
    };
    // An element, and then a level that continues the list but has none.
    let chunk = lists_of_lists(1, &[(&[0, 1], &[2, 1])]);
    assert!(refusal(chunk.clone()).contains("a list of lists"));
    let list = Some(Nesting { depth: 1, element_level: 2 });
    let column = Arc::new(Column { list, ..(*chunk.column).clone() });
    assert!(refusal(Chunk { column, ..chunk }).contains(Fault::BAD_LEVEL.0));
}

#[test]
fn levels_come_down_as_bits_in_as_many_launches_at_any_depth() {
    let cost = |data_type: DataType| {
        let data = Random(17).array(&data_type, 2000, true).unwrap();
        let sample = Sample::write("bits", data, Layout::default()).unwrap();
        let (chunks, mask) = (sample.chunks().unwrap(), Random(18).mask(2000, 4));
        let (mut decoder, counters) = decoder(&chunks);
        block_on(decoder.select(vec![slice_of(&chunks, &mask)])).unwrap();
        let Elements { levels, values } = sample.elements(0, &mask).unwrap();
        let bits = levels.count() * (levels.continues.len() + levels.defined.len());
        let most = bits / 8 + 4 * values.len() + 512;
        assert!(counters.bytes_from_device.load(Relaxed) <= most as u64);
        [&counters.syncs, &counters.launches].map(|counter| counter.load(Relaxed))
    };
    let list = list_of(DataType::Int32, false);
    assert_eq!(cost(list.clone()), [1, 9]);
    assert_eq!(cost(list_of(list_of(list, true), true)), [1, 9]);
}

#[test]
fn codes_of_any_type_come_with_shared_entries() {
    use DataType::*;
    let mut random = Random(19);
    let types = [Int8, Float64, Decimal128(25, 2), FixedSizeBinary(5), Utf8, BinaryView];
    for (data_type, rows) in types.iter().flat_map(|own| [(own, 200), (own, 1500)]) {
        let data = random.array(data_type, rows, true).unwrap();
        let chunk = written("coded", &data, layout(Written::PLAIN, 1 << 30, 300));
        let mixed = written("mixed", &data, layout(Written::PLAIN, 10, 50));
        let (all, few) = (all_rows(&chunk), mask_of(rows, |row| row < 2));
        for (chunk, form, mask, is_coded) in [
            (&chunk, Form::Coded, &all, true),
            (&chunk, Form::Coded, &few, false),
            (&chunk, Form::Dictionary, &few, true),
            (&mixed, Form::Dictionary, &all, false),
        ] {
            let [_, reader] = readers(&with_form(chunk, form), mask);
            let (mut reader, rows) = (reader.unwrap(), positions(mask));
            let (early, late) = rows.split_at(rows.len() / 2);
            let halves = [early, late].map(|rows| reader.read(rows).unwrap());
            let coded = halves.each_ref().map(|half| half.as_dictionary_opt::<UInt32Type>());
            assert_eq!(coded.map(|own| own.is_some()), [is_coded; 2], "{data_type}, {form:?}");
            if let [Some(early), Some(late)] = coded {
                late.to_data().validate_full().unwrap();
                let entries = late.values();
                assert!(Arc::ptr_eq(early.values(), entries) && late.keys().nulls().is_none());
                assert!(entries.null_count() == 1 && entries.is_null(entries.len() - 1));
            }
            assert_eq!(&concat_plain(&halves).unwrap(), &taken(&data, mask));
        }
    }
}

#[test]
fn codes_take_two_bytes_and_then_four() {
    for (rows, width) in [(256, 1), (257, 2), (65_537, 4)] {
        let data: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows));
        let chunk = written("wide", &data, layout(Written::PLAIN, 1 << 30, 20_000));
        let chunk = with_form(&chunk, Form::Coded);
        let (mut decoder, counters) = decoder(slice::from_ref(&chunk));
        assert_eq!(&select(&mut decoder, &chunk, &all_rows(&chunk)).unwrap(), &data);
        assert!(counters.bytes_from_device.load(Relaxed) < width * rows as u64 + 512);
    }
}

#[test]
fn strings_are_coded_on_request_and_their_entries_hold_no_page_memory() {
    let words = (0..500).map(|row| format!("a string that is too long to inline {}", row % 9));
    let data: ArrayRef = Arc::new(StringViewArray::from_iter_values(words));
    let sample =
        Sample::write("words", data.clone(), layout(Written::PLAIN, 1 << 20, 500)).unwrap();
    let (mut decoder, _) = decoder(&[sample.chunk().unwrap()]);
    let chunks = [read_pinned(&mut decoder, &sample)];
    let mask = all_rows(&chunks[0]);
    let mut reader = block_on(decoder.select(vec![slice_of(&chunks, &mask)])).unwrap().remove(0);
    let forms = positions(&mask);
    let forms = forms.chunks(200).zip([Form::Coded, Form::Declared, Form::Coded]);
    let batches = Vec::from_iter(forms.map(|(rows, form)| reader[0].read_as(rows, form).unwrap()));
    assert_eq!(&concat_plain(&batches).unwrap(), &data);
    assert_eq!(batches[1].data_type(), &DataType::Utf8View);
    let page = chunks[0].dictionary.as_ref().unwrap().raw.as_ptr_range();
    let entries = batches[2].as_dictionary::<UInt32Type>().values().as_string_view();
    assert!(entries.data_buffers().iter().all(|buffer| !page.contains(&buffer.as_ptr())));
}

#[test]
fn a_damaged_entry_that_no_row_has_gives_plain_values() {
    let first_twice = [(Encoding::Dictionary, 2, vec![1, 4, 0])];
    for data_type in [DataType::Utf8, DataType::Decimal32(9, 0)] {
        let chunk = built("required binary x;", data_type.clone(), &first_twice);
        let chunk = with_dictionary(chunk, 2, &prefixed(&[b"a", b"\x01\xff\xff\xff\xff"]));
        for reader in readers(&with_form(&chunk, Form::Dictionary), &all_rows(&chunk)) {
            assert_eq!(reader.unwrap().read(&[0, 1]).unwrap().data_type(), &data_type);
        }
    }
}
