//! Describes calculations to `kernels/interpreter.cuh`, for the two kernels that include it.

use std::collections::HashMap;

use arrow::array::{Array, Int64Array};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::mask::{Masks, Unpacked};
use super::{DeviceColumn, Extent, blocks_for, has_codes, plain_len};
use crate::decode::gpu::instructions::{Compiled, compile};
use crate::decode::gpu::pages::{LoadedPages, Reads};
use crate::decode::gpu::queue::Queue;
use crate::decode::gpu::sieves;
use crate::decode::{Calculation, Chunk, Operand};
use crate::{Error, Result};

const TILE_ROWS: usize = 512;
/// The most bytes that a slice, an operand or a result adds to the tables, besides its arrays.
const FIXED_BYTES: usize = 256;

/// The twin of `Source` in `kernels/interpreter.cuh`.
#[derive(Clone, Copy)]
enum Source {
    Number,
    Presence,
    Lookup,
}

/// The twin of `Operand` in `kernels/interpreter.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceOperand {
    column: DeviceColumn,
    words: u64,
    valid: u64,
    null_entry: u32,
    source: u32,
}

const _: () = assert!(size_of::<DeviceOperand>() == 64);

/// The twin of `Calculation` in `kernels/interpreter.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Job {
    instructions: u64,
    constants: u64,
    operands: u64,
    wanted: u64,
    pub output: u64,
    pub gave_up: u64,
    first_tile: u32,
    first_row: u32,
    pub rows: u32,
    instruction_count: u16,
    operand_count: u16,
}

const _: () = assert!(size_of::<Job>() == 64);

/// The chunk that an operand reads, and how much of it.
fn chunk_of<'a>(operand: &Operand, chunks: &'a [Chunk]) -> Result<(&'a Chunk, Reads)> {
    let (Operand::Number(column) | Operand::Presence(column) | Operand::Lookup(column, _)) =
        operand;
    let suits = |chunk: &&Chunk| match operand {
        _ if chunk.column.list.is_some() => false,
        Operand::Number(_) => chunk.column.number().is_some(),
        Operand::Presence(_) => true,
        Operand::Lookup(_, words) => {
            let entries = chunk.dictionary.as_ref().map_or(0, |page| page.header.values);
            chunk.is_all_codes() && words.len() > entries as usize
        }
    };
    let chunk = (chunks.get(*column).filter(suits))
        .ok_or_else(|| Error::InvalidArgument("an operand does not suit its column".into()))?;
    let reads_values = matches!(operand, Operand::Number(_));
    Ok((chunk, Reads::dictionary_if(reads_values && has_codes(chunk))))
}

/// Tells apart the words of lookups. Slices of one chunk share theirs, which then go up once.
type LookupKey = (usize, usize, Option<(usize, usize)>);

fn lookup_key(words: &Int64Array) -> LookupKey {
    let nulls = words.nulls().map(|nulls| (nulls.buffer().as_ptr().addr(), nulls.offset()));
    (words.values().as_ptr().addr(), words.len(), nulls)
}

/// The calculations of one call, which the kernels are able to take.
pub struct Calculations<'a> {
    work: &'a [Calculation],
    compiled: Vec<Compiled<'a>>,
    /// For each operand of each calculation, in order.
    chunks: Vec<(&'a Chunk, Reads)>,
}

impl<'a> Calculations<'a> {
    /// Each must have so many `results`. Returns `None` if any is too large.
    pub fn try_new(work: &'a [Calculation], results: usize) -> Result<Option<Self>> {
        let chunks = work.iter().flat_map(|own| {
            own.operands.iter().map(|operand| chunk_of(operand, &own.slice.chunks))
        });
        let chunks = chunks.collect::<Result<_>>()?;
        let compiled = work.iter().map(|own| compile(own, results));
        let compiled = compiled.collect::<Result<Option<_>>>()?;
        Ok(compiled.map(|compiled| Self { work, compiled, chunks }))
    }

    fn lookups(&self) -> HashMap<LookupKey, &'a Int64Array> {
        let lookup = |operand: &'a Operand| match operand {
            Operand::Lookup(_, words) => Some((lookup_key(words), words)),
            _ => None,
        };
        self.work.iter().flat_map(|own| &own.operands).filter_map(lookup).collect()
    }

    /// A bound on the bytes of the tables that describe them.
    fn table_bytes(&self) -> usize {
        let of_steps = |own: &Compiled| {
            FIXED_BYTES + size_of_val(&own.instructions[..]) + size_of_val(&own.constants[..])
        };
        let of_operand =
            |(chunk, _): &(&Chunk, _)| FIXED_BYTES + chunk.pages.len() * size_of::<Extent>();
        let of_lookup = |words: &Int64Array| size_of::<i64>() * words.len() + words.len() / 8;
        // A mask goes down in segments, each of which is described in less than a byte a tile.
        let of_mask = |own: &Calculation| own.slice.mask.len() / TILE_ROWS;
        (self.compiled.iter().map(of_steps))
            .chain(self.work.iter().map(of_mask))
            .chain(self.work.first().map(|own| own.results.len() * FIXED_BYTES))
            .chain(self.chunks.iter().map(of_operand))
            .chain(self.lookups().into_values().map(of_lookup))
            .sum()
    }

    /// Queues the loading of their pages and masks, and returns a job for each that lacks only its
    /// outputs. Returns `None` unless the pass has room for that and `output_bytes` more.
    pub fn describe(
        &mut self,
        queue: &mut Queue,
        pages: &mut LoadedPages,
        masks: &Masks,
        output_bytes: usize,
    ) -> Result<Option<Vec<Job>>> {
        pages.load(queue, &self.chunks)?;
        let wanted = masks.unpack(queue, self.work.iter().map(|own| &own.slice), Unpacked::Bits)?;
        for Compiled { constants, sieves, .. } in &mut self.compiled {
            for &(position, sieve) in &*sieves {
                let Some(address) = sieves::place(queue, sieve)? else { return Ok(None) };
                constants[position] = address as i64;
            }
        }
        let table_bytes = self.table_bytes();
        if !queue.staging.has_room(table_bytes, output_bytes) {
            return Ok(None);
        }
        queue.staging.reserve(table_bytes)?;

        let mut lookups = HashMap::new();
        for (key, words) in self.lookups() {
            let nulls = words.nulls().filter(|nulls| nulls.null_count() > 0);
            let valid = nulls.map_or(Ok(0), |nulls| queue.put(&nulls.inner().sliced()))?;
            lookups.insert(key, (queue.put(words.values())?, valid));
        }
        // Most slices have the same instructions and constants as the others.
        let mut known = HashMap::new();
        let (mut chunks, mut jobs, mut tiles) = (self.chunks.iter(), Vec::new(), 0);
        for ((own, compiled), wanted) in self.work.iter().zip(&self.compiled).zip(wanted) {
            let mut operands = Vec::new();
            for (operand, (chunk, _)) in own.operands.iter().zip(&mut chunks) {
                let (source, (words, valid), null_entry) = match operand {
                    Operand::Number(_) => (Source::Number, (0, 0), 0),
                    Operand::Presence(_) => (Source::Presence, (0, 0), 0),
                    Operand::Lookup(_, words) => {
                        (Source::Lookup, lookups[&lookup_key(words)], words.len() as u32 - 1)
                    }
                };
                let (column, source) = (pages.column(queue, chunk)?, source as u32);
                operands.push(DeviceOperand { column, words, valid, null_entry, source });
            }
            jobs.push(Job {
                instructions: put_once(queue, &mut known, &compiled.instructions)?,
                constants: put_once(queue, &mut known, &compiled.constants)?,
                operands: queue.put(&operands)?,
                wanted,
                first_tile: tiles as u32,
                first_row: own.slice.first_row,
                rows: own.slice.mask.len() as u32,
                instruction_count: compiled.instructions.len() as u16,
                operand_count: operands.len() as u16,
                ..Job::zeroed()
            });
            tiles += own.slice.mask.len().div_ceil(TILE_ROWS);
        }
        Ok(Some(jobs))
    }

    /// Launches `kernel` on their `jobs`.
    pub fn run(&self, queue: &mut Queue, kernel: &'static str, jobs: &[Job]) -> Result<()> {
        let tiles = jobs.iter().map(|job| (job.rows as usize).div_ceil(TILE_ROWS)).sum();
        queue.timed_bytes = self.chunks.iter().map(|(chunk, _)| plain_len(chunk)).sum();
        queue.run(kernel, jobs, blocks_for(tiles))
    }
}

/// Puts `items` on the device, unless the same bytes are `known` to be there.
fn put_once<'a, T: Pod>(
    queue: &mut Queue,
    known: &mut HashMap<&'a [u8], u64>,
    items: &'a [T],
) -> Result<u64> {
    let bytes = cast_slice(items);
    let address = known.get(bytes).map_or_else(|| queue.put(bytes), |&address| Ok(address))?;
    known.insert(bytes, address);
    Ok(address)
}
