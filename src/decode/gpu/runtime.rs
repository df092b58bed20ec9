//! Starts the driver and each device once for the process, on whichever thread asks first.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::check;
use super::device::Gpu;
use super::driver::{DeviceInfo, Driver};
use super::exit::{ensure_own_process, is_stopped};
use super::workers::spawn;
use crate::{Error, Result};

/// How long the short self-check may take.
const CHECK_LIMIT: Duration = Duration::from_secs(60);

/// An outcome that is reached once. [`Error`] cannot be cloned, so it keeps the cause.
type Started<T> = OnceLock<Result<T, String>>;

static RUNTIME: Started<Runtime> = OnceLock::new();

struct Runtime {
    driver: Driver,
    devices: Vec<Started<&'static Gpu>>,
}

/// What to do about something that has not started yet.
#[derive(Clone, Copy)]
enum IfUnstarted {
    /// Start it, or wait for the thread that is starting it.
    Wait,
    GiveNone,
}

/// What `start` gave, the one time that it ran.
fn once<T>(
    cell: &Started<T>,
    if_unstarted: IfUnstarted,
    start: impl FnOnce() -> Result<T>,
) -> Option<Result<&T>> {
    let cause = |error| match error {
        Error::Device(cause) => cause,
        other => other.to_string(),
    };
    let outcome = match if_unstarted {
        IfUnstarted::Wait => cell.get_or_init(|| start().map_err(cause)),
        IfUnstarted::GiveNone => cell.get()?,
    };
    Some(outcome.as_ref().map_err(|cause| Error::Device(cause.clone())))
}

fn runtime(if_unstarted: IfUnstarted) -> Option<Result<&'static Runtime>> {
    if let Err(forked) = ensure_own_process() {
        return Some(Err(forked));
    }
    once(&RUNTIME, if_unstarted, || {
        let driver = Driver::load()?;
        let devices = (0..driver.devices).map(|_| OnceLock::new()).collect();
        Ok(Runtime { driver, devices })
    })
}

/// Each of the devices `named`, or each that there is, or why it cannot be used.
fn each_device(named: &[usize], if_unstarted: IfUnstarted) -> Option<Vec<Result<&'static Gpu>>> {
    let runtime = match runtime(if_unstarted)? {
        Ok(runtime) => runtime,
        Err(error) => return Some(vec![Err(error)]),
    };
    let count = runtime.devices.len();
    let device = |ordinal: usize| {
        let Some(cell) = runtime.devices.get(ordinal) else {
            let cause = format!("there is no device {ordinal}: the driver has {count}");
            return Some(Err(Error::Device(cause)));
        };
        let opened = once(cell, if_unstarted, || Gpu::open(&runtime.driver, ordinal))?;
        Some(opened.and_then(|&device| device.context.ensure_alive().map(|()| device)))
    };
    match named {
        [] => (0..count.max(1)).map(device).collect(),
        named => named.iter().copied().map(device).collect(),
    }
}

/// All of the devices `named`, or with no names all that work: at least one.
fn devices(named: &[usize], if_unstarted: IfUnstarted) -> Option<Result<Vec<&'static Gpu>>> {
    let mut devices = each_device(named, if_unstarted)?;
    if named.is_empty() && devices.iter().any(Result::is_ok) {
        devices.retain(Result::is_ok);
    }
    Some(devices.into_iter().collect())
}

/// The [`devices`], or `None` while any has yet to start.
pub fn started_devices(named: &[usize]) -> Option<Result<Vec<&'static Gpu>>> {
    devices(named, IfUnstarted::GiveNone)
}

/// The [`devices`], once they have started.
pub fn wait_for_devices(named: &[usize]) -> Result<Vec<&'static Gpu>> {
    devices(named, IfUnstarted::Wait).expect("it may wait")
}

/// Those of the devices `named` that have passed the self-check so far. The first call with these
/// arguments starts them and the check in the background, after `delay`.
pub fn trusted(named: &[usize], delay: Duration) -> Vec<&'static Gpu> {
    static ASKED: Mutex<Vec<(Vec<usize>, Duration)>> = Mutex::new(Vec::new());
    if ensure_own_process().is_err() || is_stopped() {
        return Vec::new();
    }
    let mut asked = ASKED.lock();
    if !asked.iter().any(|(names, earlier)| names == named && *earlier <= delay) {
        let names = named.to_vec();
        let start = move || {
            std::thread::sleep(delay);
            start_and_check(&names);
        };
        if spawn(start).is_ok() {
            asked.push((named.to_vec(), delay));
        }
    }
    drop(asked);
    let started = each_device(named, IfUnstarted::GiveNone).into_iter().flatten().flatten();
    started.filter(|device| device.is_trusted.get() == Some(&true)).collect()
}

fn start_and_check(named: &[usize]) {
    for device in each_device(named, IfUnstarted::Wait).into_iter().flatten() {
        match device {
            Ok(device) => drop(device.is_trusted.get_or_init(|| passes_check(device))),
            Err(_) if is_stopped() => {}
            Err(error) => log::info!("scanning without a {error}"),
        }
    }
}

fn passes_check(device: &'static Gpu) -> bool {
    let (report, outcome) = mpsc::channel();
    let _ = spawn(move || drop(report.send(check::short(device))));
    let outcome = (outcome.recv_timeout(CHECK_LIMIT)).unwrap_or(Err("it did not finish".into()));
    // A lost device has been logged already, and an exit is no fault of the device's.
    if let Err(cause) = &outcome
        && device.context.ensure_alive().is_ok()
        && !is_stopped()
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
    let driver = runtime(IfUnstarted::Wait).expect("it may wait")?.driver;
    let devices = (0..driver.devices).map(|ordinal| driver.describe(ordinal));
    Ok(DriverInfo {
        cuda_version: (driver.version / 1000, driver.version % 1000 / 10),
        devices: devices.collect::<Result<_>>()?,
    })
}
