//! Results that stay on the GPU, and work on the caller's stream.

use std::ptr::null_mut;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use cudarc::driver::{result, sys};
use datafusion_hybrid_scan::*;

use super::{bring, sample, steps};
use crate::common::{cells, child, child_argument, events, file_bytes, layout, noise};
use crate::emulator::{ensure_gpu, gpu_env};

/// Makes device 0 current, as a caller with kernels of its own has.
fn enter_device() {
    ensure_gpu();
    result::init().unwrap();
    // SAFETY: the driver has started, and the context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap() };
}

/// The first `len` values in a buffer of a column.
fn download<T: Clone + Default>(
    batch: &DeviceBatch,
    column: usize,
    buffer: usize,
    len: usize,
) -> Vec<T> {
    let mut values = vec![T::default(); len];
    // SAFETY: the batch is alive and has that buffer, which may be read after its event.
    unsafe {
        sys::cuEventSynchronize(*batch.array.sync_event.cast()).result().unwrap();
        let address = *(&**batch.array.array.children.add(column)).buffers.add(buffer);
        result::memcpy_dtoh_sync(&mut values, address as u64).unwrap();
    }
    values
}

#[test]
fn device_batches_hold_the_selected_columns_of_the_surviving_rows() {
    enter_device();
    let file = sample();
    let options = ReadOptions::new().with_columns(["s", "v", "id", "v"]).with_sql_filter("k < 9");
    let (reader, groups) = (steps(&file, true, options), [3, 1]);
    let mut mask = reader.all_true_row_mask(&groups).unwrap();
    let buffers = bring(&file, reader.page_ranges(Columns::All, &groups, &mask));
    let batches = reader.materialize_on_device(Columns::All, &groups, &buffers, &mut mask).unwrap();
    drop((reader, buffers));

    let (mut ids, mut values, mut text) = (Vec::new(), Vec::new(), Vec::new());
    for batch in &batches {
        let names = Vec::from_iter(batch.schema.fields().iter().map(|field| field.name()));
        assert_eq!(names, ["s", "v", "id", "v"]);
        assert_eq!((batch.array.device_type, batch.array.array.n_children), (ARROW_DEVICE_CUDA, 4));
        let len = batch.array.array.length as usize;
        let end = download::<i32>(batch, 0, 1, len + 1)[len];
        text.extend(download::<u8>(batch, 0, 2, end as usize));
        ids.extend(download::<i64>(batch, 2, 1, len));
        values.extend(download::<i64>(batch, 3, 1, len));
    }
    let expected = Vec::from_iter((750..1000).chain(250..500).filter(|id| id * 37 % 100 < 9));
    assert_eq!((&ids, mask.count_set_bits()), (&expected, expected.len()));
    assert_eq!(values, Vec::from_iter(ids.iter().copied().map(noise)));
    assert_eq!(
        text,
        Vec::from_iter(ids.iter().flat_map(|id| format!("name-{}", id % 10).into_bytes()))
    );
}

#[test]
fn a_struct_cannot_stay_on_the_device() {
    ensure_gpu();
    let nested: ArrayRef = Arc::new(StructArray::from(events(0..10)));
    let file = file_bytes(&RecordBatch::try_from_iter([("x", nested)]).unwrap(), layout(10, 10));
    let (reader, buffers) = (steps(&file, true, ReadOptions::new()), Buffers::from_file(file));
    let mut mask = reader.all_true_row_mask(&[0]).unwrap();
    let outcome = reader.materialize_on_device(Columns::All, &[0], &buffers, &mut mask);
    assert!(matches!(outcome, Err(Error::InvalidArgument(_))), "{outcome:?}");
}

#[test]
fn a_callers_stream_moves_the_work_to_its_device() {
    if child_argument().is_none() {
        child("stream", gpu_env());
        return;
    }
    enter_device();
    let file = sample();
    let options = ReadOptions::new().with_sql_filter("k < 9").with_device(Device::Cpu);
    let (on_cpu, buffers) = (steps(&file, true, options), Buffers::from_file(file));
    let stream = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream is of device 0's primary context, and is never destroyed. The default
    // stream belongs to every context.
    let (on_stream, missing) = unsafe {
        let on_stream = on_cpu.clone().with_cuda_stream(0, stream.cast());
        (on_stream.unwrap(), on_cpu.clone().with_cuda_stream(99, null_mut()))
    };
    assert!(matches!(missing, Err(Error::Device(_))), "{missing:?}");
    let rows = |reader: &HybridScanReader| reader.materialize_all_columns(&[0, 2], &buffers);
    assert_eq!(cells(&[rows(&on_stream).unwrap()]), cells(&[rows(&on_cpu).unwrap()]));

    // Only a read on the device can notice that it has no memory.
    set_gpu_memory_limit(1);
    assert!(rows(&on_cpu).is_ok() && matches!(rows(&on_stream), Err(Error::Device(_))));
}
