//! Threads with a stack that is deep enough for the compiler.

use std::sync::{Condvar, Mutex};
use std::thread;

use crate::{Error, Result};

/// llguidance recurses over schemas and regular expressions. Its stack must not depend on who calls.
const STACK_MIB: usize = 256;
const NO_PANIC: &str = "nothing panics while it counts";

static RUNNING: Mutex<usize> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();

/// Runs `work`, and catches its panic. A limit on memory counts the whole stack, so where there is no room for one
/// more, this waits for another to end.
pub(super) fn run<T: Send>(work: impl FnOnce() -> T + Send) -> Result<thread::Result<T>> {
    let mut work = Some(work);
    loop {
        let mut running = RUNNING.lock().expect(NO_PANIC);
        let outcome = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_MIB << 20);
            match builder.spawn_scoped(scope, || work.take().expect("only one thread starts")()) {
                Ok(thread) => {
                    *running += 1;
                    drop(running);
                    let outcome = thread.join();
                    *RUNNING.lock().expect(NO_PANIC) -= 1;
                    ENDED.notify_all();
                    Some(Ok(outcome))
                }
                Err(_) if *running > 0 => {
                    drop(ENDED.wait(running));
                    None
                }
                Err(error) => Some(Err(Error::Config(format!(
                    "a grammar needs a thread with {STACK_MIB} MiB of stack, and none can be started ({error}): raise \
                     the process's limits on memory and threads"
                )))),
            }
        });
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}
