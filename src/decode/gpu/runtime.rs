//! Starts the driver and each device once for the process, on whichever thread asks first.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::check;
use super::device::{Device, spawn};
use super::driver::{DeviceInfo, Driver};
use crate::{Error, Result};

/// How long the short self-check may take.
const CHECK_LIMIT: Duration = Duration::from_secs(60);

/// An outcome that is reached once. [`Error`] cannot be cloned, so it keeps the cause.
type Started<T> = OnceLock<Result<T, String>>;

static RUNTIME: Started<Runtime> = OnceLock::new();

struct Runtime {
    driver: Driver,
    devices: Vec<Started<&'static Device>>,
}

/// What `start` gave, or gives now if `may_wait`. `None` means that it would have to wait.
fn once<T>(
    cell: &Started<T>,
    may_wait: bool,
    start: impl FnOnce() -> Result<T>,
) -> Option<Result<&T>> {
    let cause = |error| match error {
        Error::Device(cause) => cause,
        other => other.to_string(),
    };
    let outcome = if may_wait { cell.get_or_init(|| start().map_err(cause)) } else { cell.get()? };
    Some(outcome.as_ref().map_err(|cause| Error::Device(cause.clone())))
}

/// Fails in a forked child, which has neither its parent's CUDA state nor its threads.
pub fn ensure_own_process() -> Result<()> {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    let process = std::process::id();
    match OWNER.compare_exchange(0, process, Relaxed, Relaxed) {
        Err(owner) if owner != process => {
            Err(Error::Device("CUDA cannot be used in a forked child".into()))
        }
        _ => Ok(()),
    }
}

fn runtime(may_wait: bool) -> Option<Result<&'static Runtime>> {
    if let Err(forked) = ensure_own_process() {
        return Some(Err(forked));
    }
    once(&RUNTIME, may_wait, || {
        let driver = Driver::load()?;
        let devices = (0..driver.devices).map(|_| OnceLock::new()).collect();
        Ok(Runtime { driver, devices })
    })
}

/// Each of the devices `named`, or each that there is, or why it cannot be used. Unless
/// `may_wait`, it is `None` while any has yet to start.
fn each_device(named: &[usize], may_wait: bool) -> Option<Vec<Result<&'static Device>>> {
    let runtime = match runtime(may_wait)? {
        Ok(runtime) => runtime,
        Err(error) => return Some(vec![Err(error)]),
    };
    let count = runtime.devices.len();
    let device = |ordinal: usize| {
        let Some(cell) = runtime.devices.get(ordinal) else {
            let cause = format!("there is no device {ordinal}: the driver has {count}");
            return Some(Err(Error::Device(cause)));
        };
        let opened = once(cell, may_wait, || Device::open(&runtime.driver, ordinal))?;
        Some(opened.and_then(|&device| device.context.ensure_alive().map(|()| device)))
    };
    match named {
        [] => (0..count.max(1)).map(device).collect(),
        named => named.iter().copied().map(device).collect(),
    }
}

/// All of the devices `named`, or with no names all that work: at least one. Unless `may_wait`, it
/// is `None` while any has yet to start.
pub fn devices(named: &[usize], may_wait: bool) -> Option<Result<Vec<&'static Device>>> {
    let mut devices = each_device(named, may_wait)?;
    if named.is_empty() && devices.iter().any(Result::is_ok) {
        devices.retain(Result::is_ok);
    }
    Some(devices.into_iter().collect())
}

/// The same, waiting for them to start.
pub fn wait_for_devices(named: &[usize]) -> Result<Vec<&'static Device>> {
    devices(named, true).expect("it may wait")
}

/// Those of the devices `named` that have passed the self-check so far. The first call with these
/// names starts them and the check in the background.
pub fn trusted(named: &[usize]) -> Vec<&'static Device> {
    static ASKED: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());
    if ensure_own_process().is_err() {
        return Vec::new();
    }
    let mut asked = ASKED.lock();
    if !asked.iter().any(|earlier| earlier == named) {
        let names = named.to_vec();
        if spawn(move || start_and_check(&names)).is_ok() {
            asked.push(named.to_vec());
        }
    }
    drop(asked);
    let started = each_device(named, false).into_iter().flatten().flatten();
    started.filter(|device| device.is_trusted.get() == Some(&true)).collect()
}

fn start_and_check(named: &[usize]) {
    for device in each_device(named, true).into_iter().flatten() {
        match device {
            Ok(device) => drop(device.is_trusted.get_or_init(|| passes_check(device))),
            Err(error) => log::info!("scanning without a {error}"),
        }
    }
}

fn passes_check(device: &'static Device) -> bool {
    let (report, outcome) = mpsc::channel();
    let _ = spawn(move || drop(report.send(check::short(device))));
    let outcome = (outcome.recv_timeout(CHECK_LIMIT)).unwrap_or(Err("it did not finish".into()));
    // A lost device has been logged already.
    if let Err(cause) = &outcome
        && device.context.ensure_alive().is_ok()
    {
        log::warn!("{device:?} will not be used, since it failed its self-check: {cause}");
    }
    outcome.is_ok()
}

/// The driver and its devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverInfo {
    /// The newest CUDA version that the driver supports, major and minor.
    pub cuda_version: (i32, i32),
    /// Its devices, by ordinal.
    pub devices: Vec<DeviceInfo>,
}

/// Describes the driver and its devices, or says what is missing. It blocks while the driver starts.
pub fn describe() -> Result<DriverInfo> {
    let driver = runtime(true).expect("it may wait")?.driver;
    let devices = (0..driver.devices).map(|ordinal| driver.describe(ordinal));
    Ok(DriverInfo {
        cuda_version: (driver.version / 1000, driver.version % 1000 / 10),
        devices: devices.collect::<Result<_>>()?,
    })
}
