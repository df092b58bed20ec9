//! The emulator's own tests: each fault is planted and caught, and the correct version passes.

use std::os::unix::process::ExitStatusExt;
use std::process::{self, Output};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{slice, thread};

use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaContext, CudaStream, DeviceRepr, DriverError, LaunchConfig, PushKernelArg, result,
};
use cudarc::nvrtc::Ptx;

use super::*;

const THREADS: usize = 64;
const COUNT: usize = 4 * THREADS;
const BYTES: usize = 4 * COUNT;
const SIGABRT: i32 = 6;

/// Runs a scenario in a process of its own, since a fault aborts and settings are read once.
struct Isolated;

impl Isolated {
    const BUG: &str = "HSCAN_TEST_PLANTED_BUG";
    const FINISHED: &str = "the scenario finished";

    /// The child runs the calling test again, which there ends in this call.
    fn new(scenario: impl FnOnce(bool)) -> Self {
        if let Ok(bug) = env::var(Self::BUG) {
            scenario(bug == "true");
            println!("{}", Self::FINISHED);
            process::exit(0);
        }
        Self
    }

    fn run(&self, bug: bool, settings: &[(&str, &str)]) -> Output {
        static CHECKED: OnceLock<PathBuf> = OnceLock::new();
        let checked = CHECKED.get_or_init(|| build(&[("HSCAN_EMULATOR_CHECKS", "1")]));
        let inherited = env::vars_os()
            .filter(|(name, _)| !name.to_string_lossy().starts_with("HSCAN_EMULATOR_"));
        Command::new(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", thread::current().name().unwrap()])
            .env_clear()
            .envs(inherited)
            .envs([library_path(checked)])
            .envs(settings.iter().copied())
            .env(Self::BUG, bug.to_string())
            .output()
            .unwrap()
    }

    /// Returns what the scenario printed.
    fn passes(&self, bug: bool, settings: &[(&str, &str)]) -> String {
        let output = self.run(bug, settings);
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(
            output.status.success() && printed.contains(Self::FINISHED),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        printed
    }
}

/// The scenario passes without its bug, and with it aborts with all of `expected`.
fn assert_caught(expected: &[&str], scenario: impl FnOnce(bool)) {
    let isolated = Isolated::new(scenario);
    isolated.passes(false, &[]);
    let output = isolated.run(true, &[]);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(SIGABRT), "{message}");
    for part in expected {
        assert!(message.contains(part), "no {part:?} in: {message}");
    }
}

/// The twin of `Args` in `planted.cu`.
#[repr(C)]
struct Args {
    input: u64,
    output: u64,
    count: u32,
    bug: u32,
}

// SAFETY: it is plain data with a C layout.
unsafe impl DeviceRepr for Args {}

fn values() -> Vec<u32> {
    (0..COUNT as u32).map(|i| i * 7 + 1).collect()
}

/// A stream of the emulator. Memory is never freed, since the process is about to end.
struct Gpu(Arc<CudaStream>);

impl Gpu {
    fn new() -> Self {
        Self(CudaContext::new(0).unwrap().new_stream().unwrap())
    }

    fn allocate(&self, bytes: usize) -> u64 {
        // SAFETY: the context is current, and the host never reads device memory.
        unsafe { result::malloc_sync(bytes) }.unwrap()
    }

    fn pinned(&self) -> *mut u32 {
        // SAFETY: the context is current.
        unsafe { result::malloc_host(BYTES, 0) }.unwrap().cast()
    }

    fn upload(&self, to: u64, from: *const u32) {
        // SAFETY: callers pass `COUNT` values that outlive the copy, or that are staged.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.cast(), BYTES, self.0.cu_stream()) }
            .result()
            .unwrap();
    }

    fn download(&self, to: *mut u32, from: u64) {
        // SAFETY: callers pass room for `COUNT` values that outlives the copy.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, BYTES, self.0.cu_stream()) }
            .result()
            .unwrap();
    }

    fn input(&self) -> u64 {
        let input = self.allocate(BYTES);
        self.upload(input, values().as_ptr());
        input
    }

    fn read(&self, from: u64) -> Vec<u32> {
        let mut values = vec![0; COUNT];
        self.download(values.as_mut_ptr(), from);
        values
    }

    fn launch(&self, name: &str, input: u64, output: u64, bug: bool) -> Result<(), DriverError> {
        let ptx = Ptx::from_src(format!(".version 8.4\n.entry {name}()"));
        let kernel = self.0.context().load_module(ptx)?.load_function(name)?;
        let args = Args { input, output, count: COUNT as u32, bug: bug.into() };
        let config = LaunchConfig {
            grid_dim: ((COUNT / THREADS) as u32, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the kernel takes `Args`, and the emulator stops it before a bad access.
        unsafe { self.0.launch_builder(&kernel).arg(&args).launch(config) }.map(drop)
    }

    fn run(&self, name: &str, bug: bool) -> Vec<u32> {
        let output = self.allocate(BYTES);
        self.launch(name, self.input(), output, bug).unwrap();
        self.read(output)
    }
}

fn pool_call(name: &str, start: u64) {
    // SAFETY: both pool functions have this signature, and check their arguments.
    unsafe {
        let call = sys::culib().get::<unsafe extern "C" fn(u64, usize)>(name.as_bytes());
        call.unwrap()(start, BYTES);
    }
}

fn take(start: u64) -> u64 {
    pool_call("emuBufferTake", start);
    start
}

fn give_back(start: u64) {
    pool_call("emuBufferReturn", start);
}

macro_rules! kernel_faults {
    ($($kernel:ident => $expected:expr,)*) => {$(
        #[test]
        fn $kernel() {
            let name = stringify!($kernel);
            let expected = [&[name, "planted.cu:"][..], &$expected].concat();
            assert_caught(&expected, |bug| assert_eq!(Gpu::new().run(name, bug), values()));
        }
    )*};
}

kernel_faults! {
    planted_overrun => ["out of bounds", "offset 1024 of the 1024-byte buffer"],
    planted_shared_overrun => ["out of bounds", "offset 256 of the 256-byte shared"],
    planted_warp_race => ["race: ", "tile"],
    planted_partial_warp_race => ["race: ", "tile"],
    planted_block_race => ["race: ", "tile"],
    planted_grid_race => ["race: ", "not ordered after the write by block"],
    planted_fence => ["race: ", "not ordered after the write by block"],
    planted_uninitialised => ["uninitialised memory"],
    planted_shared_uninitialised => ["uninitialised memory", "tile"],
    planted_misaligned => ["misaligned access"],
    planted_divergent_barrier => ["divergent barrier"],
    planted_divergent_shuffle => ["deadlock", "lanes 0000ffff"],
    planted_shift => ["shift by"],
    planted_wait => ["waits on another block"],
}

#[test]
fn overrun_into_a_pooled_neighbour() {
    assert_caught(&["out of bounds", "given no pointer"], |bug| {
        let gpu = Gpu::new();
        let output = take(gpu.allocate(2 * BYTES));
        take(output + BYTES as u64);
        gpu.launch("planted_overrun", gpu.input(), output, bug).unwrap();
        assert_eq!(gpu.read(output), values());
    });
}

#[test]
fn buffer_reached_through_a_table() {
    assert_caught(&["out of bounds"], |bug| {
        let gpu = Gpu::new();
        let (input, output) = (take(gpu.allocate(BYTES)), gpu.allocate(BYTES));
        gpu.upload(input, values().as_ptr());
        gpu.0.synchronize().unwrap();
        let table = gpu.allocate(BYTES);
        gpu.upload(table, [input; COUNT / 2].as_ptr().cast());
        gpu.launch("planted_indirect", table, output, false).unwrap();
        if bug {
            give_back(input);
        }
        assert_eq!(gpu.read(output), values());
    });
}

#[test]
fn reused_buffer_is_uninitialised_again() {
    assert_caught(&["uninitialised memory"], |bug| {
        let gpu = Gpu::new();
        let (input, output) = (take(gpu.allocate(BYTES)), gpu.allocate(BYTES));
        gpu.upload(input, values().as_ptr());
        gpu.0.synchronize().unwrap();
        if bug {
            give_back(input);
            take(input);
        }
        gpu.launch("planted_serial", input, output, false).unwrap();
        assert_eq!(gpu.read(output), values());
    });
}

#[test]
fn buffer_returned_before_sync() {
    assert_caught(&["missing sync", "planted_serial"], |bug| {
        let gpu = Gpu::new();
        let output = take(gpu.allocate(BYTES));
        gpu.launch("planted_serial", gpu.input(), output, false).unwrap();
        if !bug {
            gpu.0.synchronize().unwrap();
        }
        give_back(output);
    });
}

#[test]
fn download_read_before_sync() {
    assert_caught(&["missing sync", "copy into it"], |bug| {
        let gpu = Gpu::new();
        let host = gpu.pinned();
        gpu.download(host, gpu.input());
        if !bug {
            gpu.0.synchronize().unwrap();
        }
        // SAFETY: `host` has `COUNT` values. Reading them early is the bug, and aborts.
        assert_eq!(unsafe { slice::from_raw_parts(host, COUNT) }, values());
    });
}

#[test]
fn upload_source_changed_before_sync() {
    assert_caught(&["missing sync", "copy from them"], |bug| {
        let gpu = Gpu::new();
        let (host, device) = (gpu.pinned(), gpu.allocate(BYTES));
        // SAFETY: `host` has room for `COUNT` values.
        unsafe { host.copy_from(values().as_ptr(), COUNT) };
        gpu.upload(device, host);
        if !bug {
            gpu.0.synchronize().unwrap();
        }
        // SAFETY: as above, and the emulator copies only while this thread waits for it.
        unsafe { host.write(0) };
        assert_eq!(gpu.read(device), values());
    });
}

#[test]
fn stream_does_not_wait_for_another() {
    assert_caught(&["uninitialised memory"], |bug| {
        let (first, second) = (Gpu::new(), Gpu::new());
        let (input, output) = (first.input(), first.allocate(BYTES));
        if !bug {
            second.0.join(&first.0).unwrap();
        }
        second.launch("planted_serial", input, output, false).unwrap();
        assert_eq!(second.read(output), values());
    });
}

#[test]
fn polling_an_event_makes_progress() {
    let scenario = |_| {
        let gpu = Gpu::new();
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let start = gpu.0.record_event(timed).unwrap();
        gpu.input();
        let end = gpu.0.record_event(timed).unwrap();
        assert!(!end.is_complete());
        assert!(end.is_complete());
        assert!(start.elapsed_ms(&end).unwrap() > 0.0);
    };
    Isolated::new(scenario).passes(false, &[]);
}

#[test]
fn intrinsics_match_cuda() {
    Isolated::new(|_| assert_eq!(Gpu::new().run("planted_intrinsics", false), values()))
        .passes(false, &[]);
}

#[test]
fn seed_decides_the_order_of_threads() {
    let isolated = Isolated::new(|_| println!("{:?}", Gpu::new().run("planted_order", false)));
    let order = |seed| isolated.passes(false, &[("HSCAN_EMULATOR_SEED", seed)]);
    assert_eq!(order("1"), order("1"));
    assert_ne!(order("1"), order("2"));
}

#[test]
fn statistics_show_a_kernel_that_runs_on_one_lane() {
    let isolated = Isolated::new(|bug| {
        let gpu = Gpu::new();
        gpu.pinned();
        assert_eq!(gpu.run("planted_serial", bug), values());
    });
    for (serial, utilisation, longest) in [(false, 1.0, 2), (true, 1.0 / 32.0, 64)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        isolated.passes(serial, &[("HSCAN_EMULATOR_STATS", path)]);

        let stats = Stats::read(file.path());
        let bytes = BYTES as u64;
        assert!(stats.checks);
        assert_eq!((stats.bytes_to_device, stats.bytes_to_host), (bytes, bytes));
        assert_eq!((stats.device_allocations, stats.pinned_allocations), (2, 1));
        assert_eq!(stats.peak_device_bytes, 2 * bytes);
        assert_eq!(stats.peak_pinned_bytes, bytes);
        assert_eq!(stats.calls("cuMemAlloc"), 2);
        let kernel = &stats.kernels["planted_serial"];
        assert_eq!((kernel.launches, kernel.warps, kernel.work), (1, 8, 512));
        assert_eq!(kernel.longest_thread, longest);
        assert!((kernel.lane_utilisation - utilisation).abs() < 0.001);
    }
}

/// Queues a callback, which sends the stream's status.
fn callback(stream: &CudaStream) -> mpsc::Receiver<CUresult> {
    unsafe extern "C" fn send(_: sys::CUstream, status: CUresult, sender: *mut c_void) {
        // SAFETY: it is the box made below, and a callback runs once.
        let sender = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<CUresult>>()) };
        sender.send(status).unwrap();
    }
    let (sender, receiver) = mpsc::channel::<CUresult>();
    let data = Box::into_raw(Box::new(sender)).cast();
    // SAFETY: the stream is live, and `send` takes ownership of `data`.
    unsafe { sys::cuStreamAddCallback(stream.cu_stream(), Some(send), data, 0) }.result().unwrap();
    receiver
}

#[test]
fn callbacks_wake_many_threads() {
    let work = || {
        let gpu = Gpu::new();
        let (host, output) = (gpu.pinned(), gpu.allocate(BYTES));
        for _ in 0..20 {
            gpu.launch("planted_block_race", gpu.input(), output, false).unwrap();
            gpu.download(host, output);
            let status = callback(&gpu.0).recv_timeout(Duration::from_secs(60));
            assert_eq!(status, Ok(CUresult::CUDA_SUCCESS));
            // SAFETY: `host` has `COUNT` values, and the copy has finished.
            assert_eq!(unsafe { slice::from_raw_parts(host, COUNT) }, values());
        }
    };
    let scenario = |_| {
        for worker in [(); 8].map(|()| thread::spawn(work)) {
            worker.join().unwrap();
        }
    };
    Isolated::new(scenario).passes(false, &[]);
}

#[test]
fn chosen_call_fails_once_or_for_good() {
    let isolated = Isolated::new(|sticky| {
        let gpu = Gpu::new();
        let (input, output) = (gpu.input(), gpu.allocate(BYTES));
        let launch = || gpu.launch("planted_serial", input, output, false);
        let failed = Err(DriverError(CUresult::CUDA_ERROR_LAUNCH_FAILED));
        assert_eq!(launch(), Ok(()));
        assert_eq!(launch(), failed);
        assert_eq!(launch(), if sticky { failed } else { Ok(()) });
        assert_eq!(gpu.0.synchronize(), if sticky { failed } else { Ok(()) });
    });
    let fail = "HSCAN_EMULATOR_FAIL";
    isolated.passes(false, &[(fail, "cuLaunchKernel:2:719")]);
    isolated.passes(true, &[(fail, "cuLaunchKernel:2:719:sticky")]);
}

#[test]
fn devices_have_their_own_limited_memory() {
    let scenario = |_| {
        assert_eq!(CudaContext::device_count(), Ok(2));
        for ordinal in 0..2 {
            let context = CudaContext::new(ordinal).unwrap();
            assert!(context.name().unwrap().contains("emulator"));
            let stream = context.default_stream();
            stream.alloc_zeros::<u8>(600).unwrap().leak();
            assert_eq!(result::mem_get_info(), Ok((400, 1000)));
            let refused = stream.alloc_zeros::<u8>(600).unwrap_err();
            assert_eq!(refused.0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        }
    };
    let settings = [("HSCAN_EMULATOR_DEVICES", "2"), ("HSCAN_EMULATOR_MEMORY", "1000")];
    Isolated::new(scenario).passes(false, &settings);
}

#[test]
fn kernel_must_be_in_the_ptx() {
    let scenario = |_| {
        let ptx = Ptx::from_src(".version 8.4\n.entry planted_shift()");
        let module = CudaContext::new(0).unwrap().load_module(ptx).unwrap();
        let missing = module.load_function("planted_serial").unwrap_err();
        assert_eq!(missing.0, CUresult::CUDA_ERROR_NOT_FOUND);
    };
    Isolated::new(scenario).passes(false, &[]);
}

#[test]
fn this_process_gets_a_device_and_can_pass_it_on() {
    ensure_gpu();
    let context = CudaContext::new(0).unwrap();
    assert_eq!(context.name().unwrap().contains("emulator"), is_emulated());
    assert_eq!(gpu_env().is_empty(), !is_emulated());
    let stream = context.new_stream().unwrap();
    let on_device = stream.clone_htod(&values()).unwrap();
    assert_eq!(stream.clone_dtoh(&on_device).unwrap(), values());
}
