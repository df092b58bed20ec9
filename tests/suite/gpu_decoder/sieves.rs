//! Filters that start with a sieve, and the memory that large ones take.

use super::costs::noise;
use super::round_trip::{Cell, cells, leaf};
use super::*;

fn sifted(sieve: &Arc<Sieve>, ranges: Test, passing: Passing, null_passes: bool) -> Program {
    let (sieve, ranges) = (Arc::clone(sieve), Box::new(ranges));
    leaf(0, Test::Sifted(Sifted { sieve, ranges, passing }), null_passes)
}

fn member(cell: &Cell) -> i64 {
    match cell {
        Cell::Key(key) => *key as i64,
        Cell::Bytes(bytes) => fingerprint(bytes) as i64,
    }
}

/// The test that passes exactly the sorted `members`.
fn exactly(members: &[&Cell]) -> Test {
    let (mut keys, mut strings) = (Vec::new(), Vec::new());
    for member in members {
        match member {
            Cell::Key(key) => keys.push((*key, *key)),
            Cell::Bytes(own) => {
                strings.push(ByteRange { start: own.clone(), end: Some([own, &[0][..]].concat()) });
            }
        }
    }
    if keys.is_empty() { Test::Bytes(strings) } else { Test::Keys(KeySet::new(keys)) }
}

#[test]
fn sieves_pass_the_same_rows_as_on_the_host() {
    use DataType::*;
    const ROWS: usize = 700;
    let mut random = Random(5);
    for data_type in [Int32, UInt64, Float64, Decimal128(25, 3), Utf8View] {
        for layout in Layout::encodings(&data_type) {
            let data = random.array(&data_type, ROWS, true).unwrap();
            let chunks = [written("sifted", &data, layout)];
            let (cells, mask) = (cells(&chunks[0].column, &data).unwrap(), random.mask(ROWS, 2));
            let (mut decoder, _) = decoder(&chunks);
            // A bloom filter of three words lets many other values pass.
            let mut sieves = vec![Sieve::Bloom(vec![0; 3]), Sieve::for_fingerprints(ROWS)];
            sieves.extend((data_type != Utf8View).then(|| Sieve::for_keys(-2, 200_000, ROWS)));
            for mut sieve in sieves {
                let is_bitmap = matches!(sieve, Sieve::Bitmap { .. });
                let suits = |cell: &&Cell| !is_bitmap || matches!(cell, Cell::Key(-2..=200_000));
                let members = cells.iter().flatten().filter(suits).step_by(9);
                let mut members: Vec<_> =
                    members.chain(is_bitmap.then_some(&Cell::Key(-1))).collect();
                members.sort_by(|a, b| a.partial_cmp(b).unwrap());
                members.dedup();
                sieve.extend(members.iter().map(|cell| member(cell)));
                let sieve = Arc::new(sieve);
                for passing in [Passing::InSieve, Passing::InRanges, Passing::OutsideRanges] {
                    let passes = |cell: &Cell| match passing {
                        Passing::InSieve => suits(&cell) && sieve.contains(member(cell)),
                        Passing::InRanges => members.contains(&cell),
                        Passing::OutsideRanges => !members.contains(&cell),
                    };
                    let null_passes = random.below(2) == 0;
                    let program = sifted(&sieve, exactly(&members), passing, null_passes);
                    let actual = run_filter(&mut decoder, slice_of(&chunks, &mask), program);
                    let expected = mask_of(ROWS, |row| {
                        mask.get(row) && cells[row].as_ref().map_or(null_passes, passes)
                    });
                    assert_eq!(actual.unwrap(), expected, "{data_type} {layout:?} {passing:?}");
                }
            }
        }
    }
}

#[test]
fn a_large_sieve_goes_up_once_and_leaves_when_dropped_or_in_the_way() {
    const MIB: usize = 1 << 20;
    let stats = isolated(&[], || {
        gpu::set_gpu_memory_limit(4 * MIB);
        let gpus = emulated(&GpuOptions::default()).unwrap();
        let data = noise(500, 9);
        let chunks = [written("probe", &data, Layout::default())];
        let values = data.as_primitive::<arrow::datatypes::Int64Type>().values();
        let sieve_of = |bytes: usize| {
            let mut sieve = Sieve::Bitmap { lowest: 0, bits: RowMask::filled(8 * bytes, false) };
            sieve.extend([3]);
            Arc::new(sieve)
        };
        // Returns how many whole MiB went up.
        let pass = |sieve: &Arc<Sieve>, passing| -> Result<usize> {
            let (mut decoder, counters) = admit(&gpus, &chunks);
            let program = sifted(sieve, exactly(&[&Cell::Key(3)]), passing, false);
            let passed =
                run_filter(&mut decoder, slice_of(&chunks, &all_rows(&chunks[0])), program)?;
            let passes_all = passing == Passing::InSieve && sieve.bytes() > 4 * MIB;
            assert_eq!(passed, mask_of(500, |row| passes_all || values[row] == 3));
            Ok(counters.bytes_to_device.load(Relaxed) as usize / MIB)
        };
        let sent = |sieve: &Arc<Sieve>| pass(sieve, Passing::InSieve).unwrap();
        let (first, second) = (sieve_of(2 * MIB), sieve_of(2 * MIB));
        let together: usize = thread::scope(|scope| {
            let passes = [(); 4].map(|()| scope.spawn(|| sent(&first)));
            passes.into_iter().map(|own| own.join().unwrap()).sum()
        });
        assert_eq!((together, gpus.memory_in_use()), (2, 2 * MIB));
        assert_eq!([&first, &second, &second, &first].map(sent), [0, 2, 0, 2]);
        drop(first);
        assert_eq!(gpus.memory_in_use(), 0);

        sent(&second);
        let large = Demand { stored_bytes: 3 * MIB, ..Demand::default() };
        assert!(gpus.try_admit(large, &Arc::default()).unwrap().is_some(), "it must give way");
        let too_large = sieve_of(5 * MIB);
        assert_eq!(pass(&too_large, Passing::InSieve).unwrap(), 0);
        assert_eq!(pass(&too_large, Passing::InRanges).unwrap(), 0);
    });
    assert!(stats.is_none_or(|stats| stats.peak_device_bytes <= 4 * MIB as u64));
}
