//! Every call into the CUDA driver, as a `Result`.
//!
//! cudarc's safe layer panics on a missing symbol, tracks events and hides errors in `Drop`, so
//! it only finds the library. Handles live as long as the process: nothing here calls the driver
//! on drop, which would be unsound in a forked child.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::exit::{Visit, run_first_at_exit};
use super::symbols::{Code, Handle, OUT_OF_MEMORY, SUCCESS, Symbols};
use crate::{Error, Result};

/// Calls the driver, and has `$checker` judge the outcome.
macro_rules! call {
    ($checker:expr, $function:ident($($argument:expr),*)) => {
        $checker.check(stringify!($function), ($checker.symbols.$function)($($argument),*))
    };
}

/// The loaded driver.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    symbols: &'static Symbols,
    /// The newest CUDA version that it supports, as 1000 × major + 10 × minor.
    pub version: i32,
    /// How many devices it has.
    pub devices: usize,
}

/// What the driver says of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// Its position among the driver's devices.
    pub ordinal: usize,
    /// Its product name.
    pub name: String,
    /// Its compute capability, major and minor.
    pub capability: (i32, i32),
    /// How many multiprocessors it has.
    pub multiprocessors: i32,
    /// Bytes of memory, free or not.
    pub memory: usize,
    /// Whether host and device share one address space, as the decoder needs.
    pub unified_addressing: bool,
}

impl Driver {
    /// Loads and starts the driver, which can take seconds.
    pub fn load() -> Result<Self> {
        let _visit = Visit::begin()?;
        run_first_at_exit();
        let symbols: &Symbols = Box::leak(Box::new(Symbols::load()?));
        run_first_at_exit();
        let unknown = Self { symbols, version: 0, devices: 0 };
        let (mut version, mut devices) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe {
            call!(unknown, cuInit(0))?;
            run_first_at_exit();
            call!(unknown, cuDriverGetVersion(&mut version))?;
            call!(unknown, cuDeviceGetCount(&mut devices))?;
        }
        Ok(Self { symbols, version, devices: devices as usize })
    }

    fn check(&self, function: &str, code: Code) -> Result<()> {
        if code == SUCCESS {
            return Ok(());
        }
        let mut name = null();
        // SAFETY: the driver leaves in `name` a static C string, or null for a code that it lacks.
        let name = unsafe {
            (self.symbols.cuGetErrorName)(code, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("error {code}").into());
        Err(Error::Device(format!("{function} failed with {name}")))
    }

    fn device(&self, ordinal: usize) -> Result<sys::CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as i32)) }?;
        Ok(device)
    }

    /// Describes a device without starting it.
    pub fn describe(&self, ordinal: usize) -> Result<DeviceInfo> {
        let _visit = Visit::begin()?;
        let device = self.device(ordinal)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value)
        };
        let (mut name, mut memory) = ([0 as c_char; 256], 0);
        // SAFETY: the driver writes at most 255 bytes of the name, so it stays terminated.
        let name = unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
            CStr::from_ptr(name.as_ptr())
        };
        Ok(DeviceInfo {
            ordinal,
            name: name.to_string_lossy().into_owned(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory,
            unified_addressing: attribute(Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)? != 0,
        })
    }

    /// The device's primary context, which other users of CUDA in the process share.
    pub fn context(&self, ordinal: usize) -> Result<Context> {
        let _visit = Visit::begin()?;
        let (device, mut raw) = (self.device(ordinal)?, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        run_first_at_exit();
        Ok(Context {
            driver: *self,
            symbols: self.symbols,
            ordinal,
            raw,
            failure: OnceLock::new(),
            opened: OnceLock::new(),
        })
    }
}

/// A loaded kernel.
#[derive(Clone, Copy, Debug)]
pub struct Function(Handle);

/// A `CUstream`.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub Handle);

/// A `CUevent`.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub Handle);

/// Whether an event notes when it was reached, which makes it slower to wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    Untimed,
    Timed,
}

/// One device's context. Its other methods are for use inside [`Context::enter`].
#[derive(Debug)]
pub struct Context {
    driver: Driver,
    symbols: &'static Symbols,
    /// The device's position among the driver's.
    pub ordinal: usize,
    raw: Handle,
    failure: OnceLock<String>,
    /// Until this is set, whoever is opening the device reports a failure.
    pub opened: OnceLock<()>,
}

impl Context {
    /// Any failure but a lack of memory may have left work half done, so it ends the device's use.
    fn check(&self, function: &str, code: Code) -> Result<()> {
        let outcome = self.driver.check(function, code);
        if let Err(Error::Device(cause)) = &outcome
            && code != OUT_OF_MEMORY
            && self.failure.set(cause.clone()).is_ok()
            && self.opened.get().is_some()
        {
            log::warn!("GPU {} will not be used again: {cause}", self.ordinal);
        }
        outcome
    }

    /// Fails if the device has been lost.
    pub fn ensure_alive(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => Err(Error::Device(format!("device {} was lost: {cause}", self.ordinal))),
            None => Ok(()),
        }
    }

    /// Runs `work` with this context current, and then gives the thread its own back.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _visit = Visit::begin()?;
        let mut previous = 0;
        // SAFETY: the pointer is to a live handle, and this context is never released.
        unsafe {
            call!(self, cuCtxGetCurrent(&mut previous))?;
            call!(self, cuCtxSetCurrent(self.raw))?;
        }
        let outcome = work();
        // SAFETY: `previous` was current a moment ago, or is null.
        unsafe { (self.symbols.cuCtxSetCurrent)(previous) };
        outcome
    }

    /// Compiles `ptx` and returns its `kernels`.
    pub fn load(&self, ptx: &str, kernels: &[&str]) -> Result<Vec<Function>> {
        let text = |text: &str| CString::new(text).map_err(|e| Error::Device(e.to_string()));
        let (ptx, mut module) = (text(ptx)?, 0);
        // SAFETY: `ptx` is a C string, and the pointer is to a live handle.
        unsafe { call!(self, cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        let find = |name: &&str| {
            let (name, mut function) = (text(name)?, 0);
            // SAFETY: likewise, and the module is never unloaded.
            unsafe { call!(self, cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
            Ok(Function(function))
        };
        kernels.iter().map(find).collect()
    }

    /// Bytes of device memory that nobody uses.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Allocates device memory.
    pub fn allocate(&self, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, cuMemAlloc_v2(&mut address, len)) }?;
        Ok(address)
    }

    /// Allocates pinned memory, which every device can use at the same address.
    pub fn allocate_pinned(&self, len: usize) -> Result<u64> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut address = null_mut();
        // SAFETY: the pointer is to a live pointer.
        unsafe { call!(self, cuMemHostAlloc(&mut address, len, flags)) }?;
        Ok(address as u64)
    }

    /// Frees device memory.
    pub fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the driver checks the address, and the host holds no reference into a device.
        unsafe { call!(self, cuMemFree_v2(address)) }
    }

    /// Frees pinned memory.
    ///
    /// # Safety
    ///
    /// Nothing may refer to it any more.
    pub unsafe fn free_pinned(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self, cuMemFreeHost(address as _)) }
    }

    /// A stream that does not wait for the default one.
    pub fn stream(&self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut stream = 0;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(self, cuStreamCreate(&mut stream, flags)) }?;
        Ok(Stream(stream))
    }

    /// An event whose waiter sleeps instead of spinning.
    pub fn event(&self, kind: EventKind) -> Result<Event> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let timing = if kind == EventKind::Timed { 0 } else { CU_EVENT_DISABLE_TIMING as u32 };
        let mut event = 0;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(self, cuEventCreate(&mut event, CU_EVENT_BLOCKING_SYNC as u32 | timing)) }?;
        Ok(Event(event))
    }

    /// Destroys an event.
    ///
    /// # Safety
    ///
    /// No copy of it may be used again.
    pub unsafe fn destroy(&self, event: Event) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { call!(self, cuEventDestroy_v2(event.0)) }
    }

    /// Marks the present end of `stream`.
    pub fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(self, cuEventRecord(event.0, stream.0)) }
    }

    /// Seconds between two timed events that have been reached.
    pub fn seconds(&self, start: Event, end: Event) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live, and the pointer is to a live number.
        unsafe { call!(self, cuEventElapsedTime(&mut milliseconds, start.0, end.0)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    /// Makes what is queued on `later` from now on wait for what is on `earlier` now.
    pub fn order(&self, earlier: Stream, later: Stream, event: Event) -> Result<()> {
        self.record(event, earlier)?;
        // SAFETY: both handles are live.
        unsafe { call!(self, cuStreamWaitEvent(later.0, event.0, 0)) }
    }

    /// Sleeps until all of `stream` has run. Even if it fails, nothing queued there runs afterwards.
    pub fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: the handle is live.
        let sleep = |()| unsafe { call!(self, cuEventSynchronize(event.0)) };
        self.record(event, stream).and_then(sleep).inspect_err(|_| drop(self.drain(stream)))
    }

    /// Spins until all of `stream` has run. It fails only if the context is dead.
    pub fn drain(&self, stream: Stream) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self, cuStreamSynchronize(stream.0)) }
    }

    /// Sleeps until an event that has been recorded is reached.
    pub fn wait_for(&self, event: Event) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self, cuEventSynchronize(event.0)) }
    }

    /// Waits for all that anyone in the process has queued on the device.
    pub fn wait_for_all(&self) -> Result<()> {
        // SAFETY: it has no arguments.
        unsafe { call!(self, cuCtxSynchronize()) }
    }

    /// Copies from the device, and waits for that.
    pub fn download_now(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the target is live for the whole copy, and the driver checks the source.
        unsafe { call!(self, cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from, to.len())) }
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    ///
    /// `from` must stay as it is until the stream has been waited for.
    pub unsafe fn upload(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()> {
        let (source, len) = (from.as_ptr().cast(), from.len());
        // SAFETY: the caller vouches for the source, and the driver checks the target.
        unsafe { call!(self, cuMemcpyHtoDAsync_v2(to, source, len, stream.0)) }
    }

    /// Queues a copy from the device.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `to` must stay allocated and unused until the stream has been waited for.
    pub unsafe fn download(&self, stream: Stream, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the target, and the driver checks the source.
        unsafe { call!(self, cuMemcpyDtoHAsync_v2(to as _, from, len, stream.0)) }
    }

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// `args` must be the kernel's one parameter, and what it points to must stay allocated until
    /// the stream has been waited for.
    pub unsafe fn launch(
        &self,
        stream: Stream,
        function: Function,
        (blocks, threads): (u32, u32),
        args: &[u8],
    ) -> Result<()> {
        let mut parameters = [args.as_ptr() as *mut c_void];
        let (f, list, stream) = (function.0, parameters.as_mut_ptr(), stream.0);
        // SAFETY: the caller vouches for the parameter, which the driver copies before it returns.
        unsafe {
            call!(self, cuLaunchKernel(f, blocks, 1, 1, threads, 1, 1, 0, stream, list, null_mut()))
        }
    }
}
