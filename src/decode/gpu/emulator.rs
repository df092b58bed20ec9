//! Tells an emulated driver where our pools cut their buffers, so that it can check each buffer's
//! own bounds. A real driver has no such symbols, and then these functions do nothing.

use std::sync::LazyLock;

use cudarc::driver::sys;

type Hook = Option<unsafe extern "C" fn(u64, usize)>;

fn find(name: &str) -> Hook {
    // SAFETY: there are no buffers without a driver, and the symbols have this signature.
    unsafe { sys::culib().get(name.as_bytes()).ok().map(|hook| *hook) }
}

fn call(hook: Hook, address: u64, len: usize) {
    if let Some(hook) = hook {
        // SAFETY: the hooks only do bookkeeping on a range that is not in use.
        unsafe { hook(address, len) }
    }
}

/// A pool has handed out a buffer.
pub fn note_taken(address: u64, len: usize) {
    static HOOK: LazyLock<Hook> = LazyLock::new(|| find("emuBufferTake"));
    call(*HOOK, address, len);
}

/// A pool has taken a buffer back.
pub fn note_returned(address: u64, len: usize) {
    static HOOK: LazyLock<Hook> = LazyLock::new(|| find("emuBufferReturn"));
    call(*HOOK, address, len);
}
