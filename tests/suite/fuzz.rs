//! The fuzz targets, on seeded mutations of generated files.
//!
//! `HSCAN_TEST_SEED` sets the first seed, and `HSCAN_TEST_MUTATIONS` the number of mutated files.

#[path = "../../fuzz/src/scan.rs"]
mod scan;
#[path = "../../fuzz/src/targets.rs"]
mod targets;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, panic, process, thread};

use bytes::Bytes;
use datafusion_hybrid_scan::internals::decode::cpu::CpuDecoder;
use datafusion_hybrid_scan::internals::decode::gpu::sample::{
    Layout, Random, Sample, demand, list_of,
};
use datafusion_hybrid_scan::internals::decode::gpu::{GpuOptions, Gpus};
use datafusion_hybrid_scan::internals::decode::{self, Chunk, Codec, Decoder, PageHeader};
use datafusion_hybrid_scan::{Device, FileMetadata};
use fastrand::Rng;
use futures::executor::block_on;

use crate::common;
use crate::differential::{data, files, setting};
use crate::emulator::ensure_gpu;

fn file(seed: u64) -> Vec<u8> {
    file_of(seed, 200)
}

fn file_of(seed: u64, most_rows: usize) -> Vec<u8> {
    let rng = &mut Rng::with_seed(seed);
    let rows = rng.usize(1..most_rows);
    let batch = data::table(rng, rows);
    files::write(rng, &batch, &[]).0
}

/// Sound inputs for the targets `header`, `codec` and `chunk`, from the first row group of a file.
fn parser_inputs(file: &[u8]) -> [Vec<Vec<u8>>; 3] {
    let [mut headers, mut payloads, mut chunks] = [const { Vec::new() }; 3];
    let metadata = FileMetadata::from_footer("seed", Bytes::copy_from_slice(file)).unwrap();
    let group = metadata.parquet().row_group(0);
    for chunk in group.columns() {
        let (start, len) = chunk.byte_range();
        let (pages, leaf) = (&file[start as usize..][..len as usize], chunk.column_descr());
        let codec =
            targets::CODECS.iter().position(|&own| Ok(own) == Codec::of(chunk.compression_codec()));
        let (codec, header) = (codec.unwrap() as u8, PageHeader::parse(pages).unwrap());
        headers.push(pages[..header.len as usize].to_vec());
        let [low, middle, high, _] = (header.plain_len - header.levels_len() as u32).to_le_bytes();
        let payload = &pages[header.len as usize + header.levels_len()..header.page_len()];
        payloads.push([&[codec, low, middle, high, 100], payload].concat());
        let [low, high] = (group.num_rows() as u16).to_le_bytes();
        for (kind, (physical, width, _)) in targets::TYPES.iter().enumerate() {
            let is_wide_enough = *width <= leaf.type_length().max(0);
            if *physical == leaf.physical_type() && is_wide_enough && leaf.max_rep_level() == 0 {
                let (level, form) = (leaf.max_def_level() as u8, chunks.len() as u8);
                chunks.push([&[kind as u8, level, 0, 0, form, codec, low, high], pages].concat());
            }
        }
    }
    [headers, payloads, chunks]
}

/// A sound input for the target `chunk`: a leaf under up to three lists, in any form.
fn nested_input(seed: u64) -> Vec<u8> {
    let mut random = Random(seed);
    // The types that arrow-rs writes as the target reads them.
    let kind = [0, 1, 2, 3, 4, 5, 7, 8, 10, 11][random.below(10)];
    let mut data_type = targets::TYPES[kind].2.clone();
    let layouts = Layout::encodings(&data_type);
    // Half are of the last two, which have a dictionary unless the type is boolean.
    let from_end = [random.below(2), random.below(layouts.len())][random.below(2)];
    let layout = layouts[layouts.len() - 1 - from_end];
    for _ in 0..random.below(4) {
        data_type = list_of(data_type, random.below(2) == 0);
    }
    let (rows, nullable) = (1 + random.below(130), random.below(2) == 0);
    let data = random.array(&data_type, rows, nullable).unwrap();
    let layout = Layout { v2: random.below(2) == 0, page_rows: 40, ..layout };
    let chunk = Sample::write("seed", data, layout).unwrap().chunk().unwrap();
    let (level, list) = (chunk.column.max_level, chunk.column.list.unwrap_or_default());
    let form = random.below(3) as u8;
    let head = [kind as u8, level, list.depth, list.element_level, form, 0, rows as u8, 0];
    let pages = chunk.dictionary.iter().chain(&chunk.pages);
    head.into_iter().chain(pages.flat_map(|page| page.raw.to_vec())).collect()
}

/// Changes a few bytes, and leaves the others in their places.
fn mutate(rng: &mut Rng, input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for _ in 0..data::pick(rng, &[1, 1, 1, 2, 5]) {
        let at = rng.usize(..bytes.len());
        let run = at..bytes.len().min(at + rng.usize(2..7));
        match rng.u8(..6) {
            0 | 1 => bytes[at] ^= 1 << rng.u8(..8),
            2 => bytes[at] = rng.u8(..),
            3 => bytes[at] = bytes[at].wrapping_add(data::pick(rng, &[1, 2, 254, 255])),
            4 => bytes[run].fill(data::pick(rng, &[0, 0x7f, 0x80, 0xff])),
            _ => bytes.copy_within(run.clone(), rng.usize(..=input.len() - run.len())),
        }
    }
    bytes
}

#[test]
fn parsers_survive_mutations() {
    let all: [fn(&[u8]) -> bool; 3] = [targets::header, targets::codec, targets::chunk];
    let (first, mut outcomes) = (setting("SEED", 0) as u64, [[0; 2]; 3]);
    for seed in (first..).take(setting("MUTATIONS", 240) / 4) {
        let rng = &mut Rng::with_seed(seed);
        for (target, inputs) in parser_inputs(&file(seed)).iter().enumerate() {
            for input in inputs.iter().flat_map(|input| [input; 20]) {
                let input = mutate(rng, input);
                let is_sound = panic::catch_unwind(|| all[target](&input))
                    .unwrap_or_else(|_| panic!("target {target}, HSCAN_TEST_SEED={seed}"));
                outcomes[target][usize::from(is_sound)] += 1;
            }
        }
    }
    eprintln!("refused and accepted, by target: {outcomes:?}");
    assert!(outcomes.as_flattened().iter().all(|&count| count > 0));
}

#[test]
fn lists_and_codes_survive_mutations_on_both_devices() {
    ensure_gpu();
    let gpus = block_on(Gpus::require(&GpuOptions::default())).unwrap();
    let cpu = |_: &Chunk| Box::new(CpuDecoder::new(&Arc::default())) as Box<dyn Decoder>;
    let gpu = |chunk: &Chunk| {
        Box::new(block_on(gpus.admit(demand([chunk]), &Arc::default())).unwrap())
            as Box<dyn Decoder>
    };
    let mut outcomes = [0; 2];
    for seed in (setting("SEED", 0) as u64..).take(setting("MUTATIONS", 240) / 4) {
        // Shown if the test fails.
        println!("HSCAN_TEST_SEED={seed}");
        let (sound, rng) = (nested_input(seed), &mut Rng::with_seed(seed));
        let expected = targets::chunk_on(&sound, cpu);
        assert!(expected.is_some() && targets::chunk_on(&sound, gpu) == expected);
        for input in (0..8).map(|_| mutate(rng, &sound)) {
            let both = targets::chunk_on(&input, cpu).zip(targets::chunk_on(&input, gpu));
            outcomes[usize::from(both.is_some())] += 1;
            // What the values of a damaged page are is not defined, but its levels are.
            if let Some((cpu, gpu)) = both {
                assert_eq!(cpu.map(|own| own.1), gpu.map(|own| own.1));
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 0));
}

#[tokio::test]
async fn cpu_scans_survive_mutations() {
    scans_survive_mutations(Device::Cpu, setting("MUTATIONS", 240)).await;
}

#[tokio::test]
async fn gpu_scans_survive_mutations() {
    scans_survive_mutations(Device::Gpu, setting("MUTATIONS", 240) / 2).await;
}

/// It runs in a process of its own, where it can see even the panics that the library catches.
async fn scans_survive_mutations(device: Device, count: usize) {
    static PANICS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
    if common::child_argument().is_none() {
        let output = common::child("mutations", [("RUST_BACKTRACE", "0")]);
        return eprint!("{}", String::from_utf8_lossy(&output.stderr));
    }
    let (progress, seeds) = mpsc::channel();
    thread::spawn(move || {
        let mut seed = 0;
        loop {
            match seeds.recv_timeout(Duration::from_secs(120)) {
                Ok(next) => seed = next,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                Err(mpsc::RecvTimeoutError::Timeout) => break,
            }
        }
        eprintln!("HSCAN_TEST_SEED={seed} hangs");
        process::exit(1);
    });
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let place = panic.location().unwrap().to_string();
        // Dependencies have a version in their path, and only theirs may be caught.
        if !place.contains("/parquet-") && !place.contains("/arrow-") && !place.contains("/bytes-")
        {
            usual_hook(panic);
            process::exit(1);
        }
        *PANICS.lock().unwrap().entry(place).or_default() += 1;
    }));

    let (mut refused, mut sound) = (0, (u64::MAX, Vec::new()));
    for seed in (setting("SEED", 0) as u64..).take(count) {
        if sound.0 != seed / 10 {
            sound = (seed / 10, file(seed / 10));
        }
        progress.send(seed).unwrap();
        // The parent shows standard output if this process dies.
        println!("HSCAN_TEST_SEED={seed}");
        let mutated = mutate(&mut Rng::with_seed(seed), &sound.1);
        refused += usize::from(scan::scan(&common::session(device), &mutated).await.is_err());
    }
    eprintln!("{refused} of {count} refused; caught in arrow-rs: {:#?}", PANICS.lock().unwrap());
    assert!(0 < refused && refused < count);
}

#[test]
#[ignore = "writes the seeds for the fuzzers"]
fn write_seeds() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/corpus");
    for seed in 0..200 {
        // Only longer pages reach the vector loops, but their files would slow `scan`.
        let is_short = seed < 100;
        let file = file_of(seed, if is_short { 200 } else { 3000 });
        let mut inputs = parser_inputs(&file);
        inputs[2].push(nested_input(seed));
        let inputs = inputs.into_iter().chain(is_short.then(|| vec![file]));
        for (target, inputs) in ["header", "codec", "chunk", "scan"].into_iter().zip(inputs) {
            fs::create_dir_all(corpus.join(target)).unwrap();
            for (index, input) in inputs.iter().enumerate() {
                fs::write(corpus.join(format!("{target}/seed-{seed}-{index}")), input).unwrap();
            }
        }
    }
}
