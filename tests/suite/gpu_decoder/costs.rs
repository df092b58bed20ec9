//! Bounds on syncs, launches, transfers and idle lanes.

use super::round_trip::keys;
use super::round_trip::leaf;
use super::*;

pub(super) fn noise(rows: usize, below: usize) -> ArrayRef {
    let mut random = Random(below as u64);
    Arc::new(Int64Array::from_iter_values((0..rows).map(|_| random.below(below) as i64)))
}

/// The same chunk, read into the decoder's own memory as a scan would.
pub(super) fn read_pinned(decoder: &mut GpuDecoder, sample: &Sample) -> Chunk {
    let mut fill = |buffer: &mut [u8]| {
        buffer.copy_from_slice(&sample.file);
        Ok(())
    };
    let file = decoder.read(sample.file.len(), &mut fill).unwrap();
    Sample { file, ..sample.clone() }.chunk().unwrap()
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
    assert!(syncs == 2 && launches <= 15, "{syncs} syncs, {launches} launches");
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
pub(super) const KERNELS: [(&str, f64, u64); 18] = [
    ("runs_index", 0.5, 5000),
    ("levels_rank", 0.7, 300),
    ("plain_offsets", 0.3, 3000),
    ("delta_decode", 0.8, 4500),
    ("mask_unpack", 0.6, 300),
    ("mask_pack", 0.8, 80),
    ("filter_rows", 0.8, 1800),
    ("calculate_rows", 0.8, 800),
    ("fold_clear", 0.8, 50),
    ("fold_rows", 0.7, 1500),
    ("gather_rows", 0.8, 400),
    ("gather_sums", 0.7, 50),
    ("bytes_copy", 0.8, 1700),
    ("list_pages", 0.4, 350),
    ("list_spans", 0.75, 900),
    ("list_sums", 0.7, 50),
    ("list_levels", 0.75, 900),
    ("copy_buffers", 0.9, 100),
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
        let steps = [
            Step::Operand(0),
            Step::Operand(1),
            Step::Compare(0, Comparison::Less, 1),
            Step::IsNull(2),
        ];
        let calculation = |results| Calculation {
            slice: slice_of(&chunks, &passed),
            operands: vec![Operand::Number(0), Operand::Number(1)],
            steps: steps.to_vec(),
            results,
        };
        block_on(decoder.filter_calculated(vec![calculation(vec![2])])).unwrap().unwrap();
        let measures = vec![Measure::Sum, Measure::Min];
        block_on(decoder.fold(vec![calculation(vec![3, 0, 1])], 5000, measures)).unwrap().unwrap();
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
