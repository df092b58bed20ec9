//! Gives the tests a GPU, real or emulated.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Once, OnceLock};
use std::{env, fs};

use cudarc::driver::sys;
use serde_json::Value;

#[path = "../emulator/tests.rs"]
mod tests;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

const RTLD_NOW: c_int = 2;

/// Makes sure that cudarc finds a device: a real one if there is one, or else the emulator.
///
/// Call it before anything else in the test uses the driver.
pub fn ensure_gpu() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        if has_real_gpu() {
            return;
        }
        let path = emulator_dir().join("libcuda.so");
        let name = CString::new(path.clone().into_os_string().into_vec()).unwrap();
        // The loader gives this library, by its soname, to whoever next asks for `libcuda.so`.
        // SAFETY: `name` is a C string, and the emulator's initialisers touch only its own state.
        let library = unsafe { dlopen(name.as_ptr(), RTLD_NOW) };
        assert!(!library.is_null(), "cannot load {}", path.display());
    });
}

/// Whether the device that [`ensure_gpu`] provides is the emulator.
pub fn is_emulated() -> bool {
    ensure_gpu();
    // SAFETY: a driver is loadable by now, and the symbol is only looked up.
    unsafe { sys::culib().get::<*const c_void>(b"emuBufferTake").is_ok() }
}

/// Waits until another thread is inside the emulator's start, which `HSCAN_EMULATOR_START_MS` slows.
pub fn wait_until_starting() {
    // SAFETY: the emulator exports a function of this name and signature.
    let is_starting =
        unsafe { sys::culib().get::<extern "C" fn() -> bool>(b"emuIsStarting").unwrap() };
    while !is_starting() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// The variables that give a child process the same device as this one.
pub fn gpu_env() -> Vec<(OsString, OsString)> {
    if is_emulated() { emulator_env() } else { Vec::new() }
}

/// The variables that give a child process the emulator, even where there is a real GPU.
pub fn emulator_env() -> Vec<(OsString, OsString)> {
    vec![library_path(emulator_dir())]
}

fn library_path(first: &Path) -> (OsString, OsString) {
    let mut path = first.as_os_str().to_owned();
    if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        path.push(":");
        path.push(inherited);
    }
    ("LD_LIBRARY_PATH".into(), path)
}

/// Asks the driver directly, because cudarc would keep it even if it has no device.
fn has_real_gpu() -> bool {
    // SAFETY: the names are C strings, null results are not used, and `cuInit` has this signature.
    unsafe {
        let driver = dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW);
        if driver.is_null() {
            return false;
        }
        let init: Option<unsafe extern "C" fn(u32) -> c_int> =
            std::mem::transmute(dlsym(driver, c"cuInit".as_ptr()));
        init.is_some_and(|init| init(0) == 0)
    }
}

fn emulator_dir() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| build(&[]))
}

fn build(settings: &[(&str, &str)]) -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator/build");
    let output = Command::new(script)
        .envs(settings.iter().copied())
        .output()
        .expect("cannot start the emulator's build");
    assert!(
        output.status.success(),
        "the emulator does not build (it needs g++, make and flock):\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    OsString::from_vec(output.stdout.trim_ascii_end().to_vec()).into()
}

/// What the emulator writes at exit to the file that `HSCAN_EMULATOR_STATS` names.
#[derive(Debug)]
pub struct Stats {
    /// Whether memory accesses were checked. If not, they are missing from the kernels' work.
    pub checks: bool,
    pub device_allocations: u64,
    pub pinned_allocations: u64,
    pub peak_device_bytes: u64,
    pub peak_pinned_bytes: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    /// The most threads that were in `cuInit` or loading a module at once.
    pub peak_starting_threads: u64,
    /// The kernels that ran, by name.
    pub kernels: BTreeMap<String, KernelStats>,
    calls: BTreeMap<String, u64>,
}

/// One kernel's totals. Work is counted in memory accesses and warp operations.
#[derive(Debug)]
pub struct KernelStats {
    pub launches: u64,
    pub warps: u64,
    pub work: u64,
    pub longest_thread: u64,
    /// From 1/32, when one lane does all the work, to 1.
    pub lane_utilisation: f64,
}

impl Stats {
    pub fn read(path: &Path) -> Self {
        fn count(value: &Value) -> u64 {
            value.as_u64().expect("a count is missing")
        }
        fn by_name<T>(object: &Value, read: impl Fn(&Value) -> T) -> BTreeMap<String, T> {
            let entries = object.as_object().expect("a table is missing").iter();
            entries.map(|(name, v)| (name.clone(), read(v))).collect()
        }

        let text = fs::read(path).expect("the emulator wrote no statistics");
        let json: Value = serde_json::from_slice(&text).unwrap();
        Self {
            checks: json["checks"].as_bool().unwrap(),
            device_allocations: count(&json["device_allocations"]),
            pinned_allocations: count(&json["pinned_allocations"]),
            peak_device_bytes: count(&json["peak_device_bytes"]),
            peak_pinned_bytes: count(&json["peak_pinned_bytes"]),
            bytes_to_device: count(&json["bytes_to_device"]),
            bytes_to_host: count(&json["bytes_to_host"]),
            peak_starting_threads: count(&json["peak_starting_threads"]),
            calls: by_name(&json["calls"], count),
            kernels: by_name(&json["kernels"], |kernel| KernelStats {
                launches: count(&kernel["launches"]),
                warps: count(&kernel["warps"]),
                work: count(&kernel["work"]),
                longest_thread: count(&kernel["longest_thread"]),
                lane_utilisation: kernel["lane_utilisation"].as_f64().unwrap(),
            }),
        }
    }

    /// How often a driver function was called. The name has no `_v2`.
    pub fn calls(&self, name: &str) -> u64 {
        self.calls.get(name).copied().unwrap_or(0)
    }
}
