//! `hscan bench ceilings`: how fast this machine moves bytes when it does nothing with them.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::iter::successors;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use datafusion::common::Result;
use datafusion::common::utils::get_available_parallelism;
use serde_json::{Value, json};

use super::machine::{Machine, Progress};
use crate::cli::{at, failure};
use crate::diagnostics;

/// The length of one read or copy.
const PIECE_BYTES: usize = 4 << 20;

/// Each thread fills this much in rotation, so that its writes go to memory and not to a cache.
const RING_BYTES: usize = 64 << 20;

/// What a thread moves in one run, unless the file is too short.
const THREAD_BYTES: usize = 256 << 20;

/// Copies to a device, from one that shows the cost of a call to one that shows the bus.
const PINNED_BYTES: [usize; 3] = [256 << 10, PIECE_BYTES, 64 << 20];

#[derive(clap::Args)]
pub struct Args {
    /// The file to read, best of several GiB
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// Timed runs, of which the best counts, after one that is not timed
    #[arg(long, value_name = "N", default_value = "5")]
    runs: NonZeroUsize,
    /// The ordinal of the device
    #[arg(long, value_name = "N", default_value_t = 0)]
    gpu: usize,
    /// Also writes the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let file = File::open(&args.file).map_err(at(&args.file))?;
    let file_bytes = file.metadata()?.len() as usize;
    if file_bytes == 0 {
        return Err(failure(format!("{} is empty", args.file.display())));
    }
    let (machine, mut out) = (Machine::with_gpus(), io::stdout());
    machine.print()?;
    let mut results = Vec::new();
    let save = |results: &[Value], progress| match &args.json {
        Some(path) => {
            machine.write_json(path, json!({ "runs": args.runs, "results": results }), progress)
        }
        None => Ok(()),
    };

    writeln!(out, "\nthreads  pread GB/s  memcpy GB/s")?;
    let cores = get_available_parallelism();
    // Not zeros, which the system would serve from one shared page.
    let source = vec![1; file_bytes.min(cores * THREAD_BYTES)];
    for threads in successors(Some(1), |&last| (last < cores).then(|| cores.min(2 * last))) {
        let bytes = file_bytes.min(threads * THREAD_BYTES);
        let read = |offset, piece: &mut [u8]| file.read_exact_at(piece, offset as u64);
        let copy = |offset, piece: &mut [u8]| {
            piece.copy_from_slice(&source[offset..][..piece.len()]);
            Ok(())
        };
        let pread = best_rate(threads, bytes, args.runs, read).map_err(at(&args.file))?;
        let memcpy = best_rate(threads, bytes, args.runs, copy)?;
        writeln!(out, "{threads:>7} {pread:>11.1} {memcpy:>12.1}")?;
        for (name, rate) in [("pread", pread), ("memcpy", memcpy)] {
            results.push(json!({ "ceiling": name, "threads": threads, "gb_per_second": rate }));
        }
        save(&results, Progress::Partial)?;
    }

    if machine.has_gpu() {
        writeln!(out, "\npinned KiB  to device GB/s  from device GB/s")?;
        for bytes in PINNED_BYTES {
            let rates = diagnostics::copy_rates(args.gpu, bytes)?;
            let (upload, download) = (rates.to_device / 1e9, rates.from_device / 1e9);
            writeln!(out, "{:>10} {upload:>15.1} {download:>17.1}", bytes >> 10)?;
            for (name, rate) in [("to_device", upload), ("from_device", download)] {
                results.push(json!({ "ceiling": name, "bytes": bytes, "gb_per_second": rate }));
            }
        }
    } else {
        writeln!(out, "\nWith no GPU, pinned copies were not measured.")?;
    }
    save(&results, Progress::Complete)
}

/// The GB/s at which `threads` threads fetch `bytes` between them. `fetch` fills a piece with
/// what is at an offset.
fn best_rate(
    threads: usize,
    bytes: usize,
    runs: NonZeroUsize,
    fetch: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
) -> io::Result<f64> {
    let mut rings = vec![vec![1; RING_BYTES.min(bytes.next_multiple_of(PIECE_BYTES))]; threads];
    let mut run = || {
        let (next, start) = (AtomicUsize::new(0), Instant::now());
        let fill = |ring: &mut [u8]| loop {
            for piece in ring.chunks_mut(PIECE_BYTES) {
                let offset = next.fetch_add(PIECE_BYTES, Relaxed);
                if offset >= bytes {
                    return io::Result::Ok(());
                }
                fetch(offset, black_box(&mut piece[..PIECE_BYTES.min(bytes - offset)]))?;
            }
        };
        thread::scope(|scope| {
            let workers: Vec<_> = rings.iter_mut().map(|ring| scope.spawn(|| fill(ring))).collect();
            workers.into_iter().try_for_each(|worker| worker.join().expect("it does not panic"))
        })?;
        io::Result::Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
    };
    // This one brings the file into the page cache.
    run()?;
    (0..runs.get()).try_fold(0.0, |best, _| Ok(run()?.max(best)))
}
