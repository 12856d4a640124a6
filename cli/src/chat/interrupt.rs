//! Catching Ctrl-C for the length of a reply.

use std::sync::atomic::{AtomicBool, Ordering};

static HAPPENED: AtomicBool = AtomicBool::new(false);

/// While this lives, SIGINT is noted instead of ending the process.
pub struct Interrupt {
    previous: libc::sighandler_t,
}

extern "C" fn on_signal(_: libc::c_int) {
    HAPPENED.store(true, Ordering::Relaxed);
}

impl Interrupt {
    pub fn catch() -> Self {
        HAPPENED.store(false, Ordering::Relaxed);
        // SAFETY: the handler only stores to an atomic, which is allowed in a signal handler.
        Self { previous: unsafe { libc::signal(libc::SIGINT, on_signal as *const () as libc::sighandler_t) } }
    }

    pub fn happened(&self) -> bool {
        HAPPENED.load(Ordering::Relaxed)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: this puts back the disposition that `catch` replaced.
        unsafe { libc::signal(libc::SIGINT, self.previous) };
    }
}
