//! Memory, the cache, failures, and results that stay on the device.

use super::costs::noise;
use super::costs::read_pinned;
use super::round_trip::keys;
use super::*;

fn try_admit(gpus: &Gpus, demand: Demand) -> Option<GpuDecoder> {
    gpus.try_admit(demand, &Arc::default()).unwrap()
}

#[test]
fn results_held_forever_cost_no_allocation_past_the_cap() {
    let stats = isolated(&[], || {
        gpu::set_pinned_result_limit(1 << 20);
        let data = Random(9).array(&DataType::Decimal256(12, 0), 10_000, false).unwrap();
        let sample = Sample::write("held", data, layout(Written::PLAIN, 0, 10_000)).unwrap();
        let gpus = emulated(&GpuOptions::default()).unwrap();
        let pass = |_| {
            let (mut decoder, _) = admit(&gpus, &[sample.chunk().unwrap()]);
            let chunks = [read_pinned(&mut decoder, &sample)];
            let mut readers =
                block_on(decoder.select(vec![slice_of(&chunks, &all_rows(&chunks[0]))])).unwrap();
            readers[0][0].read(&Vec::from_iter(0..10_000)).unwrap()
        };
        // Together they are several times the pool's first slab.
        let held: Vec<_> = (0..50).map(pass).collect();
        assert!(held.iter().all(|array| array == &sample.data));
        assert_eq!(gpus.memory_in_use(), 0);
    });
    let Some(stats) = stats else { return };
    assert_eq!((stats.device_allocations, stats.pinned_allocations), (1, 1));
    // One for uploads and one for kernels.
    assert_eq!(stats.calls("cuStreamCreate"), 2);
    assert!(stats.calls("cuEventCreate") <= 3);
}

#[test]
fn concurrent_and_cancelled_passes_stay_within_the_limit() {
    const LIMIT: usize = 3 << 20;
    let stats = isolated(&[], || {
        gpu::set_gpu_memory_limit(LIMIT);
        let gpus = emulated(&GpuOptions::default()).unwrap();
        let data = noise(2000, 1000);
        let chunks = [written("shared", &data, Layout::default())];
        let query = |seed| {
            let mut random = Random(seed);
            for _ in 0..12 {
                let demand = Demand { stored_bytes: random.below(LIMIT / 2), ..demand(&chunks) };
                let mut decoder = block_on(gpus.admit(demand, &Arc::default())).unwrap();
                let mask = random.mask(2000, 5);
                if random.below(2) == 0 {
                    drop(decoder.select(vec![slice_of(&chunks, &mask)]).now_or_never());
                }
                if random.below(3) > 0 {
                    assert_eq!(
                        &select(&mut decoder, &chunks[0], &mask).unwrap(),
                        &taken(&data, &mask)
                    );
                }
            }
        };
        thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || query(seed)))));

        let asking = |bytes: usize| Demand {
            stored_bytes: bytes - Demand::default().device_bytes(),
            ..Demand::default()
        };
        let counters = Arc::default();
        let everything = block_on(gpus.admit(asking(LIMIT), &counters)).unwrap();
        assert!(try_admit(&gpus, Demand::default()).is_none());
        drop(everything);
        assert!(matches!(
            block_on(gpus.admit(asking(LIMIT + 1), &counters)),
            Err(Error::Device(_))
        ));
        let large = written("large", &noise(LIMIT / 8, 1000), layout(Written::PLAIN, 0, 100_000));
        let outcome = select(&mut admit(&gpus, &[]).0, &large, &all_rows(&large));
        assert!(matches!(outcome, Err(Error::Device(_))));
        assert_eq!(gpus.memory_in_use(), 0);
    });
    assert!(stats.is_none_or(|stats| stats.peak_device_bytes <= LIMIT as u64));
}

#[test]
fn the_cache_spares_the_bus_and_forgets_the_least_recently_used() {
    isolated(&[], || {
        let options = GpuOptions {
            cache_bytes: 100_000,
            memory_limit: Some(2 << 20),
            ..GpuOptions::default()
        };
        let gpus = emulated(&options).unwrap();
        let data = noise(5000, 1 << 60);
        let files = ["a", "b", "c"].map(|name| {
            written(name, &data, Layout { v2: true, ..layout(Written::PLAIN, 0, 1000) })
        });
        // Returns whether the chunk was in the cache.
        let scan = |file: &Chunk| {
            let (mut decoder, counters) = admit(&gpus, slice::from_ref(file));
            let key = ChunkKey { file: Arc::clone(&file.origin.file), row_group: 0, leaf: 0 };
            let (kept, was_cached) = match decoder.look_up(&key, demand(slice::from_ref(file))) {
                Cached::Yes(kept) => (kept, true),
                Cached::Wanted => {
                    let mut kept = block_on(decoder.keep(vec![(key, file.clone())])).unwrap();
                    (kept.remove(0).unwrap(), false)
                }
                Cached::No => panic!("the cache has room for it"),
            };
            let WholeChunk { dictionary, pages, resident } = kept;
            let chunk = Chunk { dictionary, pages, resident, ..file.clone() };
            assert_eq!(&select(&mut decoder, &chunk, &all_rows(file)).unwrap(), &data);
            assert_eq!(counters.bytes_to_device.load(Relaxed) < 8000, was_cached);
            drop((decoder, chunk));
            assert!(gpus.memory_in_use() <= options.cache_bytes);
            was_cached
        };
        let hits = [0, 1, 0, 2, 0, 1].map(|file| scan(&files[file]));
        assert_eq!(hits, [false, false, true, false, true, false]);
        let mut changed = files[0].clone();
        changed.origin.file = Arc::new(FileId { name: "a".into(), version: Some("new".into()) });
        assert!(!scan(&changed));
        let all = Demand {
            stored_bytes: (2 << 20) - Demand::default().device_bytes(),
            ..Demand::default()
        };
        assert!(try_admit(&gpus, all).is_some(), "the cache must give way");
    });
}

#[test]
fn devices_share_passes() {
    isolated(&[("HSCAN_EMULATOR_DEVICES", "2")], || {
        let gpus = emulated(&GpuOptions { streams: 1, ..GpuOptions::default() }).unwrap();
        let data = noise(500, 9);
        let chunks = [written("either", &data, Layout::default())];
        let mut decoders = [(); 4].map(|()| admit(&gpus, &chunks).0);
        assert_eq!(decoders.each_ref().map(GpuDecoder::ordinal), [0, 1, 0, 1]);
        assert!(try_admit(&gpus, Demand::default()).is_none());
        for decoder in &mut decoders {
            assert_eq!(&select(decoder, &chunks[0], &all_rows(&chunks[0])).unwrap(), &data);
        }
        assert!(emulated(&GpuOptions::only(2)).unwrap_err().to_string().contains("no device 2"));
    });
}

#[test]
fn any_driver_call_may_fail() {
    const CALLS: [&str; 12] = [
        "cuInit",
        "cuModuleLoadData",
        "cuMemGetInfo",
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuStreamCreate",
        "cuEventCreate",
        "cuStreamWaitEvent",
        "cuMemcpyHtoDAsync",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync",
        "cuEventSynchronize",
    ];
    let scan = || {
        let data = noise(300, 9);
        let chunks = [written("fails", &data, Layout::default())];
        let gpus = emulated(&GpuOptions::default())?;
        let mut decoder = block_on(gpus.admit(demand(&chunks), &Arc::default()))?;
        let mask = run_filter(&mut decoder, slice_of(&chunks, &all_rows(&chunks[0])), keys(0, 4))?;
        assert_eq!(&select(&mut decoder, &chunks[0], &mask)?, &taken(&data, &mask));
        Ok(())
    };
    let first = CALLS.map(|call| format!("{call}:1:719"));
    let later = (2..7).map(|nth| format!("cuLaunchKernel:{nth}:700:sticky"));
    let others = ["cuMemHostAlloc:1:2", "cuEventRecord:2:719"].map(String::from);
    for failure in first.into_iter().chain(later).chain(others) {
        let ran = isolated(&[("HSCAN_EMULATOR_FAIL", &failure)], || {
            assert!(matches!(scan(), Err(Error::Device(_))));
            // Only a lack of memory leaves the device in use.
            assert_eq!(scan().is_ok(), env::var("HSCAN_EMULATOR_FAIL").unwrap().ends_with(":2"));
        });
        if ran.is_none() {
            return;
        }
    }
}

#[test]
fn a_lost_device_is_no_longer_trusted_and_is_logged_once() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    struct Counting;
    impl log::Log for Counting {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, _: &log::Record) {
            WARNINGS.fetch_add(1, Relaxed);
        }
        fn flush(&self) {}
    }
    // Only timing makes this call, so the device is lost when the test chooses.
    isolated(&[("HSCAN_EMULATOR_FAIL", "cuEventElapsedTime:1:719:sticky")], || {
        log::set_logger(&Counting).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        let gpus = wait_for_trust();
        let chunks = [written("lost", &noise(300, 9), Layout::default())];
        gpu::set_kernel_timing(true);
        for (mut decoder, _) in [admit(&gpus, &chunks), admit(&gpus, &chunks)] {
            let outcome = select(&mut decoder, &chunks[0], &all_rows(&chunks[0]));
            assert!(matches!(outcome, Err(Error::Device(_))));
        }
        assert!(Gpus::trusted(&GpuOptions::default()).is_none());
        assert!(block_on(gpus.admit(Demand::default(), &Arc::default())).is_err());
        assert_eq!((WARNINGS.load(Relaxed), gpus.memory_in_use()), (1, 0));
    });
}

#[test]
fn a_forked_child_sees_no_gpu() {
    unsafe extern "C" {
        fn fork() -> c_int;
        fn waitpid(process: c_int, status: *mut c_int, options: c_int) -> c_int;
        fn _exit(status: c_int) -> !;
    }
    isolated(&[], || {
        let options = GpuOptions::default();
        let (gpus, mut status) = (emulated(&options).unwrap(), -1);
        // SAFETY: the child calls only the code under test, and leaves without running destructors.
        unsafe {
            let child = fork();
            if child == 0 {
                let has_decoder = gpus.try_admit(Demand::default(), &Arc::default()).is_ok();
                _exit(
                    (has_decoder
                        || Gpus::trusted(&options).is_some()
                        || emulated(&options).is_ok())
                    .into(),
                );
            }
            waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn ptx_loads_from_a_directory_if_one_is_named() {
    let empty = tempfile::tempdir().unwrap();
    isolated(&[("HSCAN_PTX_DIR", empty.path().to_str().unwrap())], || {
        assert!(emulated(&GpuOptions::default()).unwrap_err().to_string().contains("runs.ptx"));
    });
}

#[test]
fn kernels_and_copies_are_timed() {
    isolated(&[], || {
        let chunks = [written("timed", &noise(1000, 9), Layout::default())];
        let (mut decoder, counters) = admit(&emulated(&GpuOptions::default()).unwrap(), &chunks);
        gpu::set_kernel_timing(true);
        select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap();
        let timings = gpu::take_kernel_timings();
        assert_eq!(
            timings.iter().map(|timing| timing.launches).sum::<u64>(),
            counters.launches.load(Relaxed)
        );
        assert!(timings.iter().any(|timing| timing.name == "gather_rows"
            && timing.bytes == 8000
            && timing.seconds > 0.0));
        gpu::set_kernel_timing(false);
        select(&mut decoder, &chunks[0], &all_rows(&chunks[0])).unwrap();
        assert_eq!(gpu::take_kernel_timings(), []);
        let rates = gpu::copy_rates(0, 1 << 20).unwrap();
        assert!(rates.to_device.is_normal() && rates.from_device.is_normal());
    });
}

/// Copies an exported array to the host, as a consumer of the interface would read it.
///
/// # Safety
///
/// The array must be live and of `data_type`, and its device's context current.
unsafe fn import(array: &gpu::ArrowArray, data_type: &DataType) -> ArrayData {
    let rows = array.length as usize;
    // SAFETY: the caller vouches for the array, whose buffers have the lengths of its type.
    unsafe {
        let pointers = slice::from_raw_parts(array.buffers, array.n_buffers as usize);
        let buffer = |index: usize, len: usize| {
            let mut bytes = vec![0u8; len];
            sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), pointers[index] as u64, len)
                .result()
                .unwrap();
            Buffer::from_slice_ref(bytes)
        };
        let (buffers, fields) = match data_type {
            DataType::Struct(fields) => (vec![], fields.to_vec()),
            DataType::List(element) => (vec![buffer(1, 4 * (rows + 1))], vec![element.clone()]),
            DataType::Boolean => (vec![buffer(1, rows.div_ceil(8))], vec![]),
            DataType::Utf8 => {
                let offsets = buffer(1, 4 * (rows + 1));
                (
                    vec![offsets.clone(), buffer(2, offsets.typed_data::<i32>()[rows] as usize)],
                    vec![],
                )
            }
            other => (vec![buffer(1, rows * other.primitive_width().unwrap())], vec![]),
        };
        assert_eq!((pointers.len(), array.n_children as usize), (buffers.len() + 1, fields.len()));
        assert_eq!(pointers[0].is_null(), array.null_count == 0);
        let validity = (!pointers[0].is_null()).then(|| buffer(0, rows.div_ceil(8)));
        let children = fields
            .iter()
            .enumerate()
            .map(|(i, field)| import(&**array.children.add(i), field.data_type()));
        ArrayData::try_new(data_type.clone(), rows, validity, 0, buffers, children.collect())
            .unwrap()
    }
}

#[test]
fn selections_stay_on_the_callers_stream_as_arrow_device_arrays() {
    use DataType::*;
    let stats = isolated(&[], || {
        emulated(&GpuOptions::default()).unwrap();
        let (mut context, mut stream) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the driver has started, and the stream is never destroyed.
        let gpus = unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, 0).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuStreamCreate(&mut stream, 1).result().unwrap();
            block_on(Gpus::on_stream(0, stream.cast::<c_void>().into(), &GpuOptions::default()))
                .unwrap()
        };
        let mut random = Random(10);
        let types = [Int16, Boolean, Utf8View, list_of(Utf8View, true)];
        let arrays =
            types.map(|data_type| random.array(&data_type, 800, data_type != Int16).unwrap());
        let chunk = |data: &ArrayRef| {
            written(&data.data_type().to_string(), data, layout(Written::PLAIN, 900, 300))
        };
        let chunks = arrays.each_ref().map(chunk);
        let mask = random.mask(800, 2);
        let mut exported =
            block_on(admit(&gpus, &chunks).0.select_on_device(vec![slice_of(&chunks, &mask)]))
                .unwrap();
        let mut exported = exported.remove(0);
        assert_eq!((exported.device_type, exported.device_id, exported.reserved), (2, 0, [0; 3]));

        let fields = chunks.iter().map(|Chunk { column, .. }| {
            let leaf = gpu::device_type(column);
            Field::new("x", if column.list.is_some() { list_of(leaf, true) } else { leaf }, true)
        });
        // SAFETY: this is how the interface says to wait for an array, to read it, to move a child
        // out of it and to release it.
        let (whole, moved) = unsafe {
            sys::cuEventSynchronize(*exported.sync_event.cast()).result().unwrap();
            let whole = import(&exported.array, &Struct(fields.collect()));
            let moved = (**exported.array.children.add(2)).take();
            exported.array.release.unwrap()(&mut exported.array);
            (whole, moved)
        };
        assert!(exported.array.release.is_none() && gpus.memory_in_use() > 0);
        for (actual, data) in whole.child_data().iter().zip(&arrays) {
            let expected = cast(&taken(data, &mask), actual.data_type()).unwrap();
            assert_eq!(&make_array(actual.clone()), &expected);
        }
        // SAFETY: a moved child stays live until it is released itself.
        assert_eq!(unsafe { import(&moved, &Utf8) }, whole.child_data()[2]);
        drop(moved);
        assert_eq!(gpus.memory_in_use(), 0);
    });
    // The caller's, and the one that the device has for other passes' uploads.
    assert!(stats.is_none_or(|stats| stats.calls("cuStreamCreate") == 2));
}
