//! The GPU decoder, through its public interface. The oracle is the data that was written.

mod calculations;
mod costs;
mod nested;
mod pages;
mod reference;
mod round_trip;
mod runtime;
mod sieves;

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, slice, thread};

use arrow::array::*;
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, Int32Type, TimeUnit, UInt32Type};
use bytes::Bytes;
use cudarc::driver::sys;
use datafusion_hybrid_scan::internals::decode::gpu::sample::{
    Layout, Random, Sample, concat_plain, demand, list_of, map_of, positions, read_all,
    read_elements,
};
use datafusion_hybrid_scan::internals::decode::gpu::{self, GpuDecoder, GpuOptions, Gpus};
use datafusion_hybrid_scan::internals::decode::*;
use datafusion_hybrid_scan::{Error, Result};
use futures::FutureExt;
use futures::executor::block_on;
use parquet::basic::{Compression, Encoding as Written};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;

use crate::emulator::{Stats, emulator_env, ensure_gpu};

fn gpus_with(options: &GpuOptions) -> Gpus {
    ensure_gpu();
    block_on(Gpus::require(options)).unwrap()
}

fn admit(gpus: &Gpus, chunks: &[Chunk]) -> (GpuDecoder, Arc<Counters>) {
    let counters = Arc::default();
    (block_on(gpus.admit(demand(chunks), &counters)).unwrap(), counters)
}

fn decoder(chunks: &[Chunk]) -> (GpuDecoder, Arc<Counters>) {
    admit(&gpus_with(&GpuOptions::default()), chunks)
}

fn slice_of(chunks: &[Chunk], mask: &RowMask) -> Slice {
    Slice { first_row: 0, mask: mask.clone(), chunks: chunks.to_vec() }
}

fn all_rows(chunk: &Chunk) -> RowMask {
    RowMask::filled(chunk.pages.last().unwrap().rows.end as usize, true)
}

fn select(decoder: &mut GpuDecoder, chunk: &Chunk, mask: &RowMask) -> Result<ArrayRef> {
    let mut readers = block_on(decoder.select(vec![slice_of(slice::from_ref(chunk), mask)]))?;
    read_rows(&mut *readers[0][0], chunk, mask)
}

/// The rows of a flat column, or of a plain list.
fn read_rows(reader: &mut dyn ColumnReader, chunk: &Chunk, mask: &RowMask) -> Result<ArrayRef> {
    let column = &chunk.column;
    let Some(element) = column.list else {
        return read_all(reader, mask, 333);
    };
    let (Elements { levels, values }, list) =
        (read_elements(reader, mask, 333)?, Nesting::default());
    let offsets = levels.offsets(list, element).map_err(|fault| chunk.origin.error(fault))?;
    let offsets = OffsetBuffer::new(offsets.iter().map(|&offset| offset as i32).collect());
    let field =
        Field::new_list_field(column.data_type.clone(), column.max_level > element.element_level);
    let nulls = levels.nulls(list, element.element_level - 1);
    Ok(Arc::new(ListArray::new(field.into(), offsets, values, nulls)))
}

fn decode(chunk: &Chunk) -> Result<ArrayRef> {
    select(&mut decoder(slice::from_ref(chunk)).0, chunk, &all_rows(chunk))
}

fn run_filter(decoder: &mut GpuDecoder, slice: Slice, program: Program) -> Result<RowMask> {
    Ok(block_on(decoder.filter(vec![(slice, program)]))?.remove(0))
}

fn taken(data: &dyn Array, mask: &RowMask) -> ArrayRef {
    filter(data, &BooleanArray::new(mask.clone().into_bitmap(), None)).unwrap()
}

fn mask_of(rows: usize, has: impl Fn(usize) -> bool) -> RowMask {
    RowMask::from_bitmap(&(0..rows).map(has).collect())
}

fn written(name: &str, data: &ArrayRef, layout: Layout) -> Chunk {
    Sample::write(name, data.clone(), layout).unwrap().chunk().unwrap()
}

fn layout(encoding: Written, dictionary_bytes: usize, page_rows: usize) -> Layout {
    Layout { encoding, dictionary_bytes, page_rows, ..Layout::default() }
}

/// Runs `body` in a process of its own on the emulator, for what is set once a process.
/// Returns what the emulator counted there, except in that process itself.
fn isolated(settings: &[(&str, &str)], body: impl FnOnce()) -> Option<Stats> {
    const CHILD: &str = "HSCAN_GPU_TEST_CHILD";
    if env::var_os(CHILD).is_some() {
        body();
        return None;
    }
    let stats = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .envs(emulator_env())
        .envs([(CHILD, "1"), ("HSCAN_EMULATOR_CHECKS", "1")])
        .envs(settings.iter().copied())
        .env("HSCAN_EMULATOR_STATS", stats.path())
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    assert!(output.status.success() && said.contains("1 passed"), "{settings:?}: {said}");
    Some(Stats::read(stats.path()))
}

/// The same as [`gpus_with`], for an isolated test: the library path already leads to the emulator.
fn emulated(options: &GpuOptions) -> Result<Gpus> {
    block_on(Gpus::require(options))
}

fn wait_for_trust() -> Gpus {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(gpus) = Gpus::trusted(&GpuOptions::default()) {
            return gpus;
        }
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(10));
    }
}
