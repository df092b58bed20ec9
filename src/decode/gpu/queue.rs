//! The launches and downloads of one call, and the memory that they use.
//!
//! A call first only writes down what is to be done, between [`Queue::begin`] and
//! [`Queue::submit`]. That lets all its tables go up in one copy, and means that a call which fails
//! early has started nothing. `submit` waits for the device whatever goes wrong, so outside it no
//! kernel is running and anything may be dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::device::Gpu;
use super::driver::{Event, Stream};
use super::memory::Lifetime;
use super::pinned::Pinned;
use super::sieves::HeldSieves;
use super::stage::BLOCK;
use super::staging::Staging;
use super::workers::Lane;
use super::{codec, timing};
use crate::decode::{Counters, Fault};
use crate::{Error, Result};

/// Error words: the codecs', and one for each later launch of a call.
const STAGES: usize = 16;

/// In the order of `Cause` in `kernels/stage.cuh`.
const FAULTS: [Fault; 10] = [
    Fault::TRUNCATED,
    Fault::BAD_CODE,
    Fault::BAD_LEVEL,
    Fault::BAD_UTF8,
    Fault::BAD_DECIMAL,
    Fault::INT96_OVERFLOW,
    Fault("bit width is out of range"),
    Fault("DELTA encoding is damaged"),
    Fault("byte array has an impossible length"),
    Fault("pages do not hold the rows that the footer claims"),
];
const FIRST_FAULT: u32 = 0x100;

/// The twin of `Launch` in `kernels/stage.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Launch {
    jobs: u64,
    words: u64,
    count: u32,
    stage: u32,
}

const _: () = assert!(size_of::<Launch>() == 24);

/// Pinned memory that the device writes to. [`Queue::landed`] gives it after the call.
#[derive(Clone, Copy)]
pub struct Landing {
    index: usize,
    /// Where it is, for a kernel to write to.
    pub address: u64,
}

enum Command {
    Launch { kernel: &'static str, blocks: u32, threads: u32, args: Vec<u8>, timed_bytes: usize },
    Download { to: Landing, from: u64, len: usize },
}

/// A launch between two timed events: its kernel, the bytes that it counts, and the events.
type Timed = (&'static str, usize, Event, Event);

/// One pass's work for its device.
pub struct Queue {
    pub staging: Staging,
    pub sieves: HeldSieves,
    pub gpu: &'static Gpu,
    pub counters: Arc<Counters>,
    /// The stream of a caller who wants all work on it.
    callers_stream: Option<Stream>,
    /// Device address of the error words.
    words: u64,
    stage: u32,
    commands: Vec<Command>,
    landings: Vec<Option<Pinned>>,
    /// What the next launches count as their bytes, if they are timed.
    pub timed_bytes: usize,
}

impl Queue {
    /// A queue that launches on `callers_stream`, or else on the stream of whichever thread submits.
    pub fn new(
        gpu: &'static Gpu,
        staging: Staging,
        callers_stream: Option<Stream>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            staging,
            sieves: HeldSieves::default(),
            gpu,
            counters,
            callers_stream,
            words: 0,
            stage: 0,
            commands: Vec::new(),
            landings: Vec::new(),
            timed_bytes: 0,
        }
    }

    /// The stream that kernels go on when `lane`'s thread submits them.
    pub fn stream(&self, lane: &mut Lane) -> Result<Stream> {
        self.callers_stream.map_or_else(|| lane.stream(self.gpu.context), Ok)
    }

    /// Address of the word that the codecs report to.
    pub fn codec_word(&self) -> u64 {
        self.words
    }

    /// Starts a call, and frees what the last one took for itself.
    pub fn begin(&mut self) -> Result<()> {
        self.gpu.context.ensure_alive()?;
        self.staging.arena.end_call();
        self.commands.clear();
        self.landings.clear();
        self.stage = 1;
        self.words = self.put(&[u64::MAX; STAGES])?;
        Ok(())
    }

    /// Runs the call and waits for it. Returns the label of the first damaged page, and its fault.
    pub fn submit(&mut self, lane: &mut Lane) -> Result<Option<(u32, Fault)>> {
        let context = self.gpu.context;
        let words = self.fetch(self.words, STAGES * 8)?;
        let (stream, event) = (self.stream(lane)?, lane.event(context)?);
        self.staging.send()?;
        let issued = self.issue(lane, stream, event);
        let timer = self.counters.time_gpu_wait.start();
        let waited = context.wait(stream, event);
        drop(timer);
        self.counters.syncs.fetch_add(1, Relaxed);
        let timed = issued?;
        waited?;
        // SAFETY: `issue` put the stream behind the copies, and the stream has been waited for.
        unsafe { self.staging.note_arrival() };
        for (kernel, bytes, start, end) in timed {
            timing::add(kernel, bytes, context.seconds(start, end)?);
        }
        let words = self.landed(words);
        let report = cast_slice::<u8, u64>(words.as_ref()).iter().find(|&&word| word != !0);
        Ok(report.map(|&word| {
            let cause = word as u32;
            let fault = FAULTS.get(cause.wrapping_sub(FIRST_FAULT) as usize).copied();
            ((word >> 32) as u32, fault.unwrap_or(Fault(codec::cause(cause))))
        }))
    }

    /// Queues the commands behind the uploads. Whatever the outcome, `stream` must be waited for.
    fn issue(&self, lane: &mut Lane, stream: Stream, event: Event) -> Result<Vec<Timed>> {
        let (context, mut timed) = (self.gpu.context, Vec::new());
        let _timer = self.counters.time_gpu_submit.start();
        context.order(self.staging.stream(), stream, event)?;
        for command in &self.commands {
            match *command {
                Command::Download { to, from, len } => {
                    // SAFETY: the landing is long enough, and the queue holds it past the wait.
                    unsafe { context.download(stream, to.address, from, len) }?;
                    self.count_download(len);
                    self.counters.copies.fetch_add(1, Relaxed);
                }
                Command::Launch { kernel, blocks, threads, ref args, timed_bytes } => {
                    let mut mark = |number| {
                        let timer = lane.timer(context, 2 * timed.len() + number)?;
                        context.record(timer, stream).map(|()| timer)
                    };
                    let start = timing::is_on().then(|| mark(0)).transpose()?;
                    let function = self.gpu.kernel(kernel)?;
                    // SAFETY: each launcher passes its kernel's twin struct, which points only
                    // into memory that this queue or its pass holds past the wait.
                    unsafe { context.launch(stream, function, (blocks, threads), args) }?;
                    self.counters.launches.fetch_add(1, Relaxed);
                    if let Some(start) = start {
                        let end = mark(1)?;
                        timed.push((kernel, timed_bytes, start, end));
                    }
                }
            }
        }
        Ok(timed)
    }

    /// Takes uninitialised device memory.
    pub fn take(&mut self, len: usize, lifetime: Lifetime) -> Result<u64> {
        self.staging.take(len, lifetime)
    }

    /// Puts `items` on the device for the rest of the pass, in time for this call's launches.
    pub fn put<T: Pod>(&mut self, items: &[T]) -> Result<u64> {
        self.staging.put(cast_slice(items))
    }

    /// Takes pinned memory for the device to write to.
    pub fn landing(&mut self, len: usize) -> Result<Landing> {
        let buffer = Pinned::take(self.gpu.context, len)?;
        let landing = Landing { index: self.landings.len(), address: buffer.address() };
        self.landings.push(Some(buffer));
        Ok(landing)
    }

    /// Downloads `len` bytes to a new landing, by a copy engine.
    pub fn fetch(&mut self, from: u64, len: usize) -> Result<Landing> {
        let to = self.landing(len)?;
        self.commands.push(Command::Download { to, from, len });
        Ok(to)
    }

    /// A landing of the call that has just finished.
    pub fn landed(&mut self, landing: Landing) -> Pinned {
        self.landings[landing.index].take().expect("a landing is collected once")
    }

    /// Counts bytes that crossed the bus to the host.
    pub fn count_download(&self, len: usize) {
        (self.counters.bytes_from_device).fetch_add(len as u64, Relaxed);
    }

    /// Launches a decoding kernel on the `count` jobs at `jobs`, unless there are none.
    pub fn run_at(
        &mut self,
        kernel: &'static str,
        jobs: u64,
        count: usize,
        blocks: usize,
    ) -> Result<()> {
        if count == 0 || blocks == 0 {
            return Ok(());
        }
        assert!((self.stage as usize) < STAGES);
        let args = Launch { jobs, words: self.words, count: count as u32, stage: self.stage };
        self.stage += 1;
        codec::Launcher::launch(self, kernel, blocks as u32, BLOCK as u32, bytes_of(&args))
    }

    /// The same for jobs that are on the host.
    pub fn run<T: Pod>(&mut self, kernel: &'static str, jobs: &[T], blocks: usize) -> Result<()> {
        let address = self.put(jobs)?;
        self.run_at(kernel, address, jobs.len(), blocks)
    }
}

impl codec::Launcher for Queue {
    type Error = Error;

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.put(bytes)
    }

    fn scratch(&mut self, len: usize) -> Result<u64> {
        self.take(len, Lifetime::Call)
    }

    fn launch(
        &mut self,
        kernel: &'static str,
        blocks: u32,
        threads: u32,
        args: &[u8],
    ) -> Result<()> {
        let (args, timed_bytes) = (args.to_vec(), self.timed_bytes);
        self.commands.push(Command::Launch { kernel, blocks, threads, args, timed_bytes });
        Ok(())
    }
}
