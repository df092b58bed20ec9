//! One pass's stream, and everything that must outlive the work queued on it.
//!
//! Work is queued between [`Queue::begin`] and [`Queue::finish`], which waits for the device
//! whatever went wrong. The queue owns every buffer that the work uses until then, so outside a
//! call nothing is in flight and anything may be dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use bytes::Bytes;

use super::device::{Device, Slot};
use super::driver::{Event, Stream};
use super::memory::{Arena, Lifetime};
use super::pinned::Pinned;
use super::stage::BLOCK;
use super::{codec, timing};
use crate::decode::{Counters, Fault};
use crate::{Error, Result};

/// Error words: the codecs', and one for each later launch of a call.
const STAGES: usize = 16;
const TABLE_BYTES: usize = 64 << 10;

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

/// Pinned memory with a twin on the device, so that many small tables go up in one copy and each
/// knows its address before it does.
struct Tables {
    host: Pinned,
    device: u64,
    sent: usize,
    used: usize,
}

/// Pinned memory that the device writes to. [`Queue::landed`] gives it after the call.
#[derive(Clone, Copy)]
pub struct Landing {
    index: usize,
    /// Where it is, for a kernel to write to.
    pub address: u64,
}

/// A stream and its memory.
pub struct Queue {
    // Before the slot, so that whoever gets the slot next finds the memory free.
    arena: Arena,
    slot: Slot,
    /// The caller's stream, or the worker's once there is one.
    stream: Option<Stream>,
    pub counters: Arc<Counters>,
    /// Device address of the error words.
    words: u64,
    stage: u32,
    tables: Option<Tables>,
    staged: Vec<Pinned>,
    sources: Vec<Bytes>,
    landings: Vec<Option<Pinned>>,
    marks: Vec<Event>,
    timed: Vec<(&'static str, usize, Event, Event)>,
    /// What the next launches count as their bytes, if they are timed.
    pub timed_bytes: usize,
}

impl Queue {
    /// A queue on `stream`, or on the slot's own.
    pub fn new(slot: Slot, arena: Arena, stream: Option<Stream>, counters: Arc<Counters>) -> Self {
        Self {
            arena,
            slot,
            stream,
            counters,
            words: 0,
            stage: 0,
            tables: None,
            staged: Vec::new(),
            sources: Vec::new(),
            landings: Vec::new(),
            marks: Vec::new(),
            timed: Vec::new(),
            timed_bytes: 0,
        }
    }

    /// The device.
    pub fn device(&self) -> &'static Device {
        self.slot.device
    }

    /// The stream, once a call has begun.
    pub fn stream(&self) -> Stream {
        self.stream.expect("a call has begun")
    }

    /// The pass's memory.
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// Address of the word that the codecs report to.
    pub fn codec_word(&self) -> u64 {
        self.words
    }

    /// Starts a call. If it fails, nothing has been queued.
    pub fn begin(&mut self) -> Result<()> {
        let (context, worker) = (self.slot.device.context, &mut self.slot.worker);
        context.ensure_alive()?;
        if worker.done.is_none() {
            worker.done = Some(context.event(false)?);
        }
        if self.stream.is_none() {
            worker.stream = Some(worker.stream.map_or_else(|| context.stream(), Ok)?);
            self.stream = worker.stream;
        }
        self.landings.clear();
        self.stage = 1;
        self.words = self.filled(STAGES * 8, 0xff)?;
        Ok(())
    }

    /// Waits for the call's work. Returns the label of the first damaged page, and its fault.
    pub fn finish(&mut self) -> Result<Option<(u32, Fault)>> {
        let context = self.device().context;
        let words = self.fetch(self.words, STAGES * 8);
        let waited = context.wait(self.stream(), self.slot.worker.done.expect("a call has begun"));
        self.counters.syncs.fetch_add(1, Relaxed);
        self.tables = None;
        self.staged.clear();
        self.sources.clear();
        self.arena.end_call();
        self.slot.worker.timers.append(&mut self.marks);
        let timed = std::mem::take(&mut self.timed);
        waited?;
        for (kernel, bytes, start, end) in timed {
            timing::add(kernel, bytes, context.seconds(start, end)?);
        }
        let words = self.landed(words?);
        let report = cast_slice::<u8, u64>(words.as_ref()).iter().find(|&&word| word != !0);
        Ok(report.map(|&word| {
            let cause = word as u32;
            let fault = FAULTS.get(cause.wrapping_sub(FIRST_FAULT) as usize).copied();
            ((word >> 32) as u32, fault.unwrap_or(Fault(codec::cause(cause))))
        }))
    }

    /// Takes uninitialised device memory.
    pub fn take(&mut self, len: usize, lifetime: Lifetime) -> Result<u64> {
        self.arena.take(len, lifetime)
    }

    /// Takes device memory for this call, with every byte set to `byte`.
    pub fn filled(&mut self, len: usize, byte: u8) -> Result<u64> {
        let address = self.take(len, Lifetime::Call)?;
        self.device().context.fill(self.stream(), address, byte, len)?;
        Ok(address)
    }

    /// Queues the upload of `bytes`, which the caller has put in `self` to stay until the wait.
    fn upload_held(&self, to: u64, bytes: &[u8]) -> Result<()> {
        (self.counters.bytes_to_device).fetch_add(bytes.len() as u64, Relaxed);
        // SAFETY: the queue holds the bytes unchanged until `finish` has waited.
        unsafe { self.device().context.upload(self.stream(), to, bytes) }
    }

    /// Uploads bytes that are pinned already.
    pub fn upload_direct(&mut self, to: u64, parts: &[Bytes]) -> Result<()> {
        self.sources.extend_from_slice(parts);
        let follows = |pair: &[Bytes]| pair[0].as_ptr_range().end == pair[1].as_ptr();
        assert!(parts.windows(2).all(follows));
        let len = parts.iter().map(Bytes::len).sum();
        // SAFETY: the parts lie one after another in a pinned slab, and `sources` holds them.
        self.upload_held(to, unsafe { std::slice::from_raw_parts(parts[0].as_ptr(), len) })
    }

    /// Uploads all of `bytes`.
    pub fn upload_staged(&mut self, to: u64, bytes: Pinned) -> Result<()> {
        self.staged.push(bytes);
        self.upload_held(to, self.staged[self.staged.len() - 1].as_ref())
    }

    /// Puts `items` on the device for this call, in time for the next launch.
    pub fn put<T: Pod>(&mut self, items: &[T]) -> Result<u64> {
        let bytes: &[u8] = cast_slice(items);
        let size = bytes.len().next_multiple_of(16);
        let has_room = |tables: &Tables| tables.host.as_ref().len() - tables.used >= size;
        if !self.tables.as_ref().is_some_and(has_room) {
            self.send_tables()?;
            let len = size.max(TABLE_BYTES);
            let fresh = Tables {
                host: Pinned::take(self.device().context, len)?,
                device: self.take(len, Lifetime::Call)?,
                sent: 0,
                used: 0,
            };
            self.staged.extend(self.tables.replace(fresh).map(|full| full.host));
        }
        let tables = self.tables.as_mut().expect("there is room");
        let at = tables.used;
        tables.host.as_mut()[at..][..bytes.len()].copy_from_slice(bytes);
        tables.used += size;
        Ok(tables.device + at as u64)
    }

    fn send_tables(&mut self) -> Result<()> {
        let Some(tables) = self.tables.as_mut().filter(|tables| tables.sent < tables.used) else {
            return Ok(());
        };
        let unsent = std::mem::replace(&mut tables.sent, tables.used)..tables.used;
        let tables = self.tables.as_ref().expect("it was just used");
        self.upload_held(tables.device + unsent.start as u64, &tables.host.as_ref()[unsent])
    }

    /// Takes pinned memory for the device to write to.
    pub fn landing(&mut self, len: usize) -> Result<Landing> {
        let buffer = Pinned::take(self.device().context, len)?;
        let landing = Landing { index: self.landings.len(), address: buffer.address() };
        self.landings.push(Some(buffer));
        Ok(landing)
    }

    /// Downloads `len` bytes to the start of a landing.
    pub fn download(&mut self, to: Landing, from: u64, len: usize) -> Result<()> {
        let buffer = self.landings[to.index].as_ref();
        assert!(buffer.is_some_and(|buffer| buffer.as_ref().len() >= len));
        self.count_download(len);
        // SAFETY: the landing is long enough, and the queue holds it until `finish` has waited.
        unsafe { (self.device().context).download(self.stream(), to.address, from, len) }
    }

    /// Downloads `len` bytes to a new landing.
    pub fn fetch(&mut self, from: u64, len: usize) -> Result<Landing> {
        let landing = self.landing(len)?;
        self.download(landing, from, len).map(|()| landing)
    }

    /// A landing of the call that has just finished.
    pub fn landed(&mut self, landing: Landing) -> Pinned {
        self.landings[landing.index].take().expect("a landing is collected once")
    }

    /// Counts bytes that crossed the bus to the host.
    pub fn count_download(&self, len: usize) {
        (self.counters.bytes_from_device).fetch_add(len as u64, Relaxed);
    }

    /// Records a timed event. It can be read until the next call.
    pub fn mark(&mut self) -> Result<Event> {
        let context = self.device().context;
        let event = self.slot.worker.timers.pop().map_or_else(|| context.event(true), Ok)?;
        self.marks.push(event);
        context.record(event, self.stream()).map(|()| event)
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
        self.send_tables()?;
        let (device, stream) = (self.device(), self.stream());
        let function = device.kernel(kernel)?;
        let start = timing::is_on().then(|| self.mark()).transpose()?;
        // SAFETY: each launcher passes its kernel's twin struct, which points only into memory
        // that this queue or its pass holds until `finish` has waited.
        unsafe { device.context.launch(stream, function, (blocks, threads), args) }?;
        self.counters.launches.fetch_add(1, Relaxed);
        if let Some(start) = start {
            let end = self.mark()?;
            self.timed.push((kernel, self.timed_bytes, start, end));
        }
        Ok(())
    }
}
