//! Noticing that a rank is lost, and ending the group.
//!
//! A thread for each worker hears it die or fall silent, and one more times the calls in which rank 0 waits on its
//! GPU. The first failure is the one reported. It kills the local workers, closes every link and aborts NCCL, which
//! between them wake rank 0 wherever it waits. A single rank is a group with no workers.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use warpline_kernels::cuda::NcclAbort;

use super::launch::Process;
use super::wire::{self, Command, FRAME_BYTES, Link, Report};
use crate::executor::Alarm;
use crate::{Error, Result};

/// What messages call the calls that `--rank-timeout` limits.
pub(super) const STEP: &str = "a step";
const TICK: Duration = Duration::from_millis(100);
/// How long rank 0 may stay inside a call after a failure. Some calls, such as NCCL's own start, cannot be
/// interrupted: then the process exits.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Watchdog(Mutex<State>);

#[derive(Default)]
struct State {
    workers: Vec<Watched>,
    abort: Option<NcclAbort>,
    alarm: Option<Alarm>,
    call: Option<Call>,
    failure: Option<String>,
    /// The workers were told to stop, so their going is no failure.
    dismissed: bool,
}

struct Watched {
    name: String,
    link: Arc<Link>,
    process: Option<Process>,
    /// Commands carried out, as of its last beat.
    done: u64,
}

/// A call that rank 0 is in. Time is counted in ticks, so that a suspended machine is not blamed for it.
struct Call {
    what: &'static str,
    limit: Option<Duration>,
    waited: Duration,
    since_failure: Duration,
}

impl Watchdog {
    pub fn start() -> Arc<Self> {
        let watchdog = Arc::new(Self::default());
        let weak = Arc::downgrade(&watchdog);
        thread::spawn(move || {
            while weak.upgrade().map(|watchdog| watchdog.state().tick()).is_some() {
                thread::sleep(TICK);
            }
        });
        watchdog
    }

    /// Listens to a worker from now on, and passes on its reports. The channel closes when the group fails.
    pub fn adopt(
        self: &Arc<Self>,
        name: &str,
        link: Arc<Link>,
        process: Option<Process>,
        timeout: Duration,
    ) -> Receiver<Report> {
        let mut state = self.state();
        let index = state.workers.len();
        state.workers.push(Watched { name: name.to_owned(), link: link.clone(), process, done: 0 });
        let (watchdog, (reports, receiver)) = (self.clone(), mpsc::channel());
        thread::spawn(move || {
            let mut heard = link.set_timeout(Some(timeout)).map(|()| None);
            while let Ok(None) = heard {
                heard = link.receive(FRAME_BYTES).map(|report| match report {
                    Report::Failed(why) => Some(why),
                    Report::Beat { done } => {
                        watchdog.state().workers.get_mut(index).into_iter().for_each(|worker| worker.done = done);
                        let _ = link.send_if_free(&Command::Beat);
                        None
                    }
                    report => reports.send(report).ok().and(None),
                });
            }
            let why = heard.map_or_else(|error| wire::why_lost(&error, timeout), Option::unwrap_or_default);
            watchdog.state().lose(index, &why);
        });
        receiver
    }

    pub fn set_abort(&self, abort: Option<NcclAbort>) {
        self.state().abort = abort;
    }

    pub fn set_alarm(&self, alarm: Alarm) {
        self.state().alarm = Some(alarm);
    }

    /// Fails if the group has.
    pub fn check(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), |failure| Err(Error::Failed(failure)))
    }

    /// Ends the group, and returns its first failure.
    pub fn fail(&self, message: String) -> Error {
        Error::Failed(self.state().fail(message))
    }

    /// Runs a call of rank 0's, and ends the group if it outlasts `limit`.
    pub fn time<T>(&self, what: &'static str, limit: Option<Duration>, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        self.state().call = Some(Call::new(what, limit));
        let result = call();
        self.state().call = None;
        // After an abort, a call may return as if all were well.
        self.check().and(result)
    }

    /// The same for a call that the other ranks depend on, so that its failure ends the group too.
    pub fn guard<T>(&self, what: &'static str, limit: Option<Duration>, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.time(what, limit, call).map_err(|error| {
            // A worker's death may reach rank 0 through NCCL a moment before its link tells whose it was.
            if self.check().is_ok() {
                thread::sleep(2 * TICK);
            }
            self.fail(format!("rank 0: {error}"))
        })
    }

    /// Expects the workers to go, and rank 0 to release its device within `limit`.
    pub fn dismiss(&self, limit: Duration) {
        let mut state = self.state();
        state.dismissed = true;
        state.call = Some(Call::new("shutting down", Some(limit)));
    }

    /// Ends whatever is left of the workers, and waits for the local ones.
    pub fn finish(&self) {
        let state = std::mem::replace(&mut *self.state(), State { dismissed: true, ..State::default() });
        state.workers.iter().for_each(|worker| worker.link.close());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call {
    fn new(what: &'static str, limit: Option<Duration>) -> Self {
        Self { what, limit, waited: Duration::ZERO, since_failure: Duration::ZERO }
    }
}

impl State {
    fn tick(&mut self) {
        let Some(call) = &mut self.call else { return };
        if let Some(failure) = &self.failure {
            call.since_failure += TICK;
            if call.since_failure > GRACE {
                let _ = writeln!(io::stderr(), "error: {failure}");
                // SAFETY: it only ends the process. The exit handlers that it skips would wait for the stuck call.
                unsafe { libc::_exit(1) };
            }
            return;
        }
        call.waited += TICK;
        // The extra ticks let a rank that has stopped be named by its silence.
        let Some(limit) = call.limit.filter(|&limit| call.waited > limit.saturating_add(5 * TICK)) else { return };
        let what = call.what;
        if self.workers.is_empty() {
            let flag = if what == STEP { "--rank-timeout" } else { "--rank-start-timeout" };
            self.fail(format!("{what} took over {limit:?}, so the GPU has hung; if it is only slow, raise {flag}"));
            return;
        }
        let least = self.workers.iter().map(|worker| worker.done).min();
        let behind = self.workers.iter().filter(|worker| Some(worker.done) == least);
        let names = behind.map(|worker| worker.name.as_str()).collect::<Vec<_>>().join(", ");
        self.fail(format!("{what} took over {limit:?}, so a rank has hung; furthest behind: {names}"));
    }

    fn lose(&mut self, index: usize, why: &str) {
        if self.dismissed || self.failure.is_some() {
            return;
        }
        let worker = &mut self.workers[index];
        // A process's socket closes a moment before its status can be read.
        let status = worker.process.as_mut().and_then(|process| {
            thread::sleep(TICK / 2);
            process.0.try_wait().ok().flatten().filter(|status| !status.success())
        });
        let status = status.map_or(String::new(), |status| format!("; {status}"));
        let message = format!("{} failed: {why}{status}", worker.name);
        self.fail(message);
    }

    fn fail(&mut self, message: String) -> String {
        for worker in &mut self.workers {
            worker.link.close();
            if let Some(process) = &mut worker.process {
                let _ = process.0.kill();
            }
        }
        if let Some(abort) = self.abort.take() {
            abort.abort();
        }
        let failure = self.failure.get_or_insert(message);
        if let Some(alarm) = self.alarm.take() {
            alarm(failure.clone());
        }
        failure.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    /// This is how a hang shows on GPUs, where every worker still beats.
    #[test]
    fn an_overdue_call_is_woken_and_names_the_rank_furthest_behind() {
        let watchdog = Watchdog::start();
        let mut workers = Vec::new();
        for (name, done) in [("rank 1", 8), ("rank 2", 6), ("rank 3", 8)] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let reports = watchdog.adopt(name, Arc::new(Link::local(ours)), None, Duration::from_secs(600));
            let theirs = Link::local(theirs);
            theirs.send(&Report::Beat { done }).unwrap();
            assert!(matches!(theirs.receive(FRAME_BYTES), Ok(Command::Beat)));
            workers.push((theirs, reports));
        }
        let error = watchdog.guard("a step", Some(TICK), || Ok(workers[0].1.recv().is_ok())).unwrap_err();
        assert_eq!(error.to_string(), "a step took over 100ms, so a rank has hung; furthest behind: rank 2");
        assert!(workers.iter().all(|(link, _)| link.receive::<Command>(FRAME_BYTES).is_err()));
    }
}
