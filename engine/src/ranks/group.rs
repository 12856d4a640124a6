//! Rank 0's view of its workers.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use warpline_kernels::{self as kernels, Exchange};

use super::handshake;
use super::launch::{self, Door, Process};
use super::layout::Layout;
use super::watchdog::Watchdog;
use super::wire::{self, Command, Frame, Link, Report, VALUES_PER_FRAME, Values};
use crate::{Error, RankOptions, Result};

/// Ranks 1 and up, in order. Dropping it ends them.
pub(super) struct Group {
    workers: Vec<Worker>,
    pub watchdog: Arc<Watchdog>,
    pub timeout: Duration,
}

struct Worker {
    name: String,
    link: Arc<Link>,
    reports: Mutex<Receiver<Report>>,
}

impl Group {
    /// Starts the local workers, and waits for the others to join.
    pub fn gather(options: &RankOptions, layout: &Layout) -> Result<Self> {
        let door = options.listen.as_ref().map(|address| Door::open(address, options.secret.as_ref())).transpose()?;
        let mut group = Self { workers: Vec::new(), watchdog: Watchdog::start(), timeout: options.timeout };
        let program = &options.worker_program;
        for rank in 1..layout.cards.len() {
            let (process, link) = launch::spawn_worker(program, layout, rank).map_err(|error| {
                Error::Failed(format!("cannot start rank {rank} as `{} worker`: {error}", program.display()))
            })?;
            let name = format!("rank {rank} (process {})", process.0.id());
            // No one else can reach this socket, so the secret is empty: the handshake checks the version.
            link.set_timeout(Some(group.timeout)).and_then(|()| handshake::admit(&link, "")).map_err(|error| {
                Error::Failed(format!("{name} failed to start: {}", wire::why_lost(&error, group.timeout)))
            })?;
            group.add(name, Arc::new(link), Some(process));
        }
        if let Some(door) = door {
            group.admit(door, layout.ranks, options.start_timeout)?;
        }
        Ok(group)
    }

    fn admit(&mut self, mut door: Door, ranks: usize, limit: Duration) -> Result<()> {
        let started = Instant::now();
        while let rank = self.workers.len() + 1
            && rank < ranks
        {
            self.watchdog.check()?;
            if let Some((address, link)) = door.poll() {
                tracing::info!("rank {rank} joined from {address}; {} still to come", ranks - rank - 1);
                self.add(format!("rank {rank} (at {address})"), link, None);
            } else if started.elapsed() > limit {
                return Err(Error::Failed(format!(
                    "rank {rank} of {ranks} did not join within {limit:?}\n  \
                     run `warpline worker --join HOST:PORT` for each missing rank, or raise --rank-start-timeout"
                )));
            }
        }
        Ok(())
    }

    fn add(&mut self, name: String, link: Arc<Link>, process: Option<Process>) {
        let reports = Mutex::new(self.watchdog.adopt(&name, link.clone(), process, self.timeout));
        self.workers.push(Worker { name, link, reports });
    }

    /// Sends to one worker, or to all. One that cannot be reached is the watchdog's to find and name.
    pub fn send(&self, rank: Option<usize>, command: &Command) -> Result<()> {
        let frame = Frame::new(command).map_err(|error| self.watchdog.fail(format!("rank 0 cannot send: {error}")))?;
        for worker in rank.map_or(&self.workers[..], |rank| &self.workers[rank - 1..rank]) {
            let _ = worker.link.send_frame(&frame);
        }
        self.watchdog.check()
    }

    /// Waits up to `limit` for every worker's next report, which must be of the kind that `read` takes.
    pub fn receive<T>(&self, what: &str, limit: Duration, read: impl Fn(Report) -> Option<T>) -> Result<Vec<T>> {
        let receive = |worker: &Worker| {
            let why = match worker.reports.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(limit) {
                Ok(report) => match read(report) {
                    Some(value) => return Ok(value),
                    None => format!("it answered out of turn during {what}"),
                },
                Err(RecvTimeoutError::Timeout) => format!("it held up {what} for {limit:?}"),
                Err(RecvTimeoutError::Disconnected) => "it ended".to_owned(),
            };
            Err(self.watchdog.fail(format!("{} failed: {why}", worker.name)))
        };
        self.workers.iter().map(receive).collect()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.watchdog.finish();
    }
}

/// Rank 0's end of the CPU's collective: it gathers every share, and sends all of them to everyone.
pub(super) struct Hub(pub Arc<Group>);

impl Exchange for Hub {
    fn all_gather(&mut self, mine: &[f32]) -> kernels::Result<Vec<f32>> {
        let group = &self.0;
        gather_in_frames(mine, group.workers.len() + 1, |mine| {
            let shares = group.receive("a step", group.timeout, |report| match report {
                Report::Values(Values(share)) if share.len() == mine.len() => Some(share),
                _ => None,
            })?;
            let all = [mine, &shares.concat()].concat();
            group.send(None, &Command::Values(Values(all.clone())))?;
            Ok(all)
        })
    }
}

/// An all-gather of any size, made of ones that fit a frame.
pub(super) fn gather_in_frames(
    mine: &[f32],
    ranks: usize,
    mut gather: impl FnMut(&[f32]) -> Result<Vec<f32>>,
) -> kernels::Result<Vec<f32>> {
    let mut all = vec![0.0; mine.len() * ranks];
    for (index, piece) in mine.chunks(VALUES_PER_FRAME).enumerate() {
        let pieces = gather(piece).map_err(|error| kernels::Error::Fault(error.to_string()))?;
        for (share, piece) in all.chunks_mut(mine.len()).zip(pieces.chunks(piece.len())) {
            share[index * VALUES_PER_FRAME..][..piece.len()].copy_from_slice(piece);
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_longer_than_a_frame_arrive_whole_and_in_rank_order() {
        let mine: Vec<f32> = (0..VALUES_PER_FRAME + 3).map(|index| index as f32).collect();
        let with_negated = |values: &[f32]| values.iter().copied().chain(values.iter().map(|value| -value)).collect();
        let expected: Vec<f32> = with_negated(&mine);
        assert!(gather_in_frames(&mine, 2, |piece| Ok(with_negated(piece))).unwrap() == expected);
    }
}
