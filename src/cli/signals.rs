//! Ctrl-C and SIGTERM. A thread of its own waits for them, since a query may hold all the others.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;

use datafusion::common::{Result, exec_err};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::Notify;

use crate::cli::staged::Staging;

/// How many times Ctrl-C has been pressed at the prompt.
static CANCELS: AtomicUsize = AtomicUsize::new(0);
static CANCELLED: Notify = Notify::const_new();

/// What Ctrl-C ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ends {
    Statement,
    Process,
}

/// Tells work whether Ctrl-C has been pressed since it began.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(usize);

impl Ticket {
    pub fn take() -> Self {
        Self(CANCELS.load(SeqCst))
    }

    pub fn check(self) -> Result<()> {
        if CANCELS.load(SeqCst) == self.0 { Ok(()) } else { exec_err!("cancelled") }
    }
}

/// Completes at the next Ctrl-C after this call.
pub fn cancelled() -> impl Future<Output = ()> {
    CANCELLED.notified()
}

/// From now on, a signal first discards the files that are being written. Only the first call counts.
pub fn watch(ctrl_c: Ends) -> io::Result<()> {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, SeqCst) {
        return Ok(());
    }
    let (ready, readiness) = mpsc::channel();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        let serve = || -> io::Result<()> {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let mut signals = stream::select(listen(libc::SIGINT)?, listen(libc::SIGTERM)?);
                let _ = ready.send(Ok(()));
                while let Some(number) = signals.next().await {
                    respond(number, ctrl_c).await;
                }
                Ok(())
            })
        };
        let _ = ready.send(serve());
    })?;
    readiness.recv().map_err(io::Error::other)?
}

async fn respond(number: c_int, ctrl_c: Ends) {
    let cleanup = Staging::newest().map(|staging| tokio::spawn(staging.discard()));
    if number == libc::SIGINT && ctrl_c == Ends::Statement {
        CANCELS.fetch_add(1, SeqCst);
        CANCELLED.notify_waiters();
        return;
    }
    // SAFETY: it installs no code. From here, a second signal ends the process without waiting.
    unsafe { libc::signal(number, libc::SIG_DFL) };
    if let Some(cleanup) = cleanup {
        let _ = cleanup.await;
    }
    // SAFETY: it only ends the process, in the way that tells a shell which signal did.
    unsafe { libc::raise(number) };
}

/// Yields `number` each time that signal comes, unless the parent process had it ignored.
#[cfg(unix)]
fn listen(number: c_int) -> io::Result<BoxStream<'static, c_int>> {
    use tokio::signal::unix::{SignalKind, signal};
    // SAFETY: it installs no code. It removes the line editor's handler, which tokio's would call.
    if unsafe { libc::signal(number, libc::SIG_IGN) } == libc::SIG_IGN {
        return Ok(stream::pending().boxed());
    }
    let mut signal = signal(SignalKind::from_raw(number))?;
    Ok(stream::poll_fn(move |cx| signal.poll_recv(cx)).map(move |()| number).boxed())
}

#[cfg(windows)]
fn listen(number: c_int) -> io::Result<BoxStream<'static, c_int>> {
    if number != libc::SIGINT {
        return Ok(stream::pending().boxed());
    }
    let mut signal = tokio::signal::windows::ctrl_c()?;
    Ok(stream::poll_fn(move |cx| signal.poll_recv(cx)).map(move |()| number).boxed())
}
