//! A rank other than 0: `warpline worker`.
//!
//! One thread runs the rank and one reads the link, so that the caller's thread is always free to beat, and to
//! return when rank 0 is lost, even if the rank is stuck in a collective.

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use warpline_kernels::cuda::NcclAbort;
use warpline_kernels::{self as kernels, Exchange};
use warpline_models::{Model, NoProgress, Shard};

use super::device::{self, Member, Opened};
use super::group::gather_in_frames;
use super::layout::Seat;
use super::plan::Plan;
use super::rank::Rank;
use super::wire::{self, Assignment, Command, FRAME_BYTES, Link, Report, VERSION, Values};
use super::{handshake, launch};
use crate::executor::Executor;
use crate::models::Models;
use crate::{Error, RankOptions, Result, Secret, WorkerOptions};

const BEAT: Duration = Duration::from_millis(200);
/// How long the process may take to exit once the work is over.
const EXIT_SECONDS: u32 = 10;

/// Runs this machine's ranks until rank 0 dismisses them.
///
/// The process must exit once this returns, and is killed by `SIGALRM` if it has not within ten seconds: a thread may be
/// left inside a collective that will never end.
pub fn run_worker(options: WorkerOptions) -> Result<()> {
    let is_local = options.join.is_none();
    let (link, siblings) = match &options.join {
        Some(address) => {
            let secret = Secret::required(options.secret.as_ref(), "--join")?;
            let link = connect(address, secret)?;
            let siblings = options.cards.iter().skip(1).map(|&card| launch::spawn_sibling(&options, card));
            let cannot = |error| Error::Failed(format!("cannot start a worker for each card: {error}"));
            (link, siblings.collect::<io::Result<_>>().map_err(cannot)?)
        }
        None => (inherit()?, Vec::new()),
    };
    let worker = Arc::new(Worker { link, options, done: AtomicU64::new(0), abort: OnceLock::new() });
    let (commands, values, (end, ended)) = (mpsc::channel(), mpsc::channel(), mpsc::channel());
    thread::spawn({
        let (worker, end) = (worker.clone(), end.clone());
        move || end.send(worker.read(&commands.0, &values.0))
    });
    thread::spawn({
        let worker = worker.clone();
        move || {
            let run = AssertUnwindSafe(|| worker.run(&commands.1, values.1));
            end.send(panic::catch_unwind(run).unwrap_or_else(|_| Err(Error::Failed("it panicked".to_owned()))))
        }
    });
    let outcome = loop {
        match ended.recv_timeout(BEAT) {
            Ok(outcome) => break outcome,
            Err(RecvTimeoutError::Disconnected) => unreachable!("each thread sends its outcome"),
            // If rank 0 cannot be reached, the reader finds out why.
            Err(_) => drop(worker.link.send_if_free(&Report::Beat { done: worker.done.load(Ordering::Relaxed) })),
        }
    };
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(EXIT_SECONDS) };
    match &outcome {
        Ok(()) => siblings.into_iter().for_each(|mut sibling| drop(sibling.0.wait())),
        Err(error) => {
            worker.report(&Report::Failed(error.to_string()));
            worker.abort.get().into_iter().for_each(NcclAbort::abort);
        }
    }
    // A local worker shares the terminal of rank 0, which reports for it.
    if is_local { Ok(()) } else { outcome }
}

fn inherit() -> Result<Link> {
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let Some(socket) = socket.ok().filter(|socket| socket.peer_addr().is_ok()) else {
        return Err(Error::Config(
            "a worker needs --join HOST:PORT, the address given to rank 0's --listen".to_owned(),
        ));
    };
    let link = Link::local(socket);
    handshake::present(&link, "", VERSION).map_err(|error| Error::Failed(format!("cannot join rank 0: {error}")))?;
    Ok(link)
}

/// Keeps trying for a while, since machines start in any order.
fn connect(address: &str, secret: &Secret) -> Result<Link> {
    let RankOptions { timeout, start_timeout, .. } = RankOptions::default();
    let cannot = |why: String| Error::Failed(format!("cannot join rank 0 at {address:?}: {why}"));
    let (started, mut has_said) = (Instant::now(), false);
    let socket = loop {
        let attempt = address.to_socket_addrs().and_then(|places| {
            let none = Err(ErrorKind::AddrNotAvailable.into());
            places.fold(none, |socket, place| socket.or_else(|_| TcpStream::connect_timeout(&place, timeout)))
        });
        match attempt {
            Ok(socket) => break socket,
            Err(error) if error.kind() == ErrorKind::InvalidInput || started.elapsed() > start_timeout => {
                return Err(cannot(format!("{error}; give --join the HOST:PORT of its --listen")));
            }
            Err(error) if !has_said => tracing::info!("waiting up to {start_timeout:?} for {address:?}: {error}"),
            Err(_) => {}
        }
        has_said = true;
        thread::sleep(BEAT);
    };
    let link = Link::remote(socket).and_then(|link| {
        link.set_timeout(Some(timeout))?;
        handshake::present(&link, &secret.0, VERSION).map(|()| link)
    });
    link.map_err(|error| cannot(wire::why_lost(&error, timeout)))
}

struct Worker {
    link: Link,
    options: WorkerOptions,
    /// Commands carried out.
    done: AtomicU64,
    abort: OnceLock<NcclAbort>,
}

impl Worker {
    /// Sorts what rank 0 sends, until the link ends.
    fn read(&self, commands: &Sender<Command>, values: &Sender<Vec<f32>>) -> Result<()> {
        let (mut timeout, mut is_dismissed) = (RankOptions::default().timeout, false);
        loop {
            let command = match self.link.receive(FRAME_BYTES) {
                Ok(command) => command,
                Err(_) if is_dismissed => return Ok(()),
                Err(error) => {
                    self.link.close();
                    return Err(Error::Failed(format!("rank 0 was lost: {}", wire::why_lost(&error, timeout))));
                }
            };
            is_dismissed |= matches!(command, Command::Stop);
            // A local worker waits for ever, so that rank 0 can be suspended: the kernel reports its death.
            if let Command::Load(assignment) = &command
                && self.options.join.is_some()
            {
                timeout = assignment.config.ranks.timeout;
                let _ = self.link.set_timeout(Some(timeout));
            }
            match command {
                Command::Beat => {}
                Command::Values(Values(all)) => drop(values.send(all)),
                command => drop(commands.send(command)),
            }
        }
    }

    fn run(self: &Arc<Self>, commands: &Receiver<Command>, values: Receiver<Vec<f32>>) -> Result<()> {
        let Ok(Command::Load(assignment)) = commands.recv() else { return Err(out_of_turn()) };
        let (config, options) = (&assignment.config, &self.options);
        let name = options.model.as_ref().unwrap_or(&config.model);
        if options.join.is_some() {
            tracing::info!("joined as rank {} of {}; loading {name:?}", assignment.rank, config.tp);
        }
        let models = Models::new(Model::open(name, &NoProgress)?, &assignment.extras, &NoProgress)?;
        if models.identity() != assignment.checkpoint_identity {
            return Err(Error::Config(format!(
                "the worker's checkpoint {name:?} is not the one that rank 0 has as {:?}\n  \
                 copy the same files to every machine, and name their place with the worker's --model",
                config.model
            )));
        }
        let card = assignment.nccl_id.as_ref().map(|_| options.cards.first().copied().unwrap_or(0));
        let seat = assignment.seat.unwrap_or(Seat::alone(card, options.threads));
        let spoke = Spoke { worker: self.clone(), values, ranks: config.tp };
        match device::open(config, &assignment.extras, seat)? {
            Opened::Cpu(cpu) => self.follow(cpu, &assignment, seat, &models, commands, spoke),
            Opened::Cuda(cuda) => self.follow(*cuda, &assignment, seat, &models, commands, spoke),
        }
    }

    /// Makes the calls that the leader makes.
    fn follow<B: Member>(
        &self,
        backend: B,
        assignment: &Assignment,
        seat: Seat,
        models: &Models,
        commands: &Receiver<Command>,
        spoke: Spoke,
    ) -> Result<()> {
        let (config, mut spoke) = (&assignment.config, Some(spoke));
        let shard = Shard { rank: assignment.rank, ranks: config.tp };
        let plan = Plan::new(config, shard, seat, backend.memory()?, models)?;
        // After a failure the rank is not dropped: that could wait on the others before they were told.
        let mut rank = ManuallyDrop::new(Rank::load(backend, plan, models, &NoProgress)?);
        self.report(&Report::Loaded);
        for command in commands {
            match command {
                Command::Join => {
                    let spoke = Box::new(spoke.take().ok_or_else(out_of_turn)?);
                    if let Some(abort) = rank.backend.join_group(shard, assignment.nccl_id.as_ref(), spoke)? {
                        self.abort.get_or_init(|| abort);
                    }
                    self.report(&Report::Joined(rank.room(config)?));
                }
                Command::Allocate(allotment) => {
                    rank.allocate(&allotment)?;
                    self.report(&Report::Ready);
                }
                Command::Forward(work) => rank.forward(&work)?,
                Command::Sample(masks) => rank.sample(&masks)?,
                Command::Collect => drop(rank.collect()?),
                Command::Draft(passes) => rank.draft(passes)?,
                Command::CollectDrafts => drop(rank.collect_drafts()?),
                Command::Profile(work) => drop(rank.profile(&work)?),
                Command::Stop => {
                    drop(ManuallyDrop::into_inner(rank));
                    return Ok(());
                }
                Command::Load(_) | Command::Values(_) | Command::Beat => break,
            }
            self.done.fetch_add(1, Ordering::Relaxed);
        }
        Err(out_of_turn())
    }

    /// If rank 0 cannot be reached, the reader finds out why.
    fn report(&self, report: &Report) {
        let _ = self.link.send(report);
    }
}

fn out_of_turn() -> Error {
    Error::Failed("rank 0 did not send what was due".to_owned())
}

/// A worker's end of the CPU's collective.
struct Spoke {
    worker: Arc<Worker>,
    values: Receiver<Vec<f32>>,
    ranks: usize,
}

impl Exchange for Spoke {
    fn all_gather(&mut self, mine: &[f32]) -> kernels::Result<Vec<f32>> {
        gather_in_frames(mine, self.ranks, |mine| {
            self.worker.report(&Report::Values(Values(mine.to_vec())));
            self.values.recv().ok().filter(|all| all.len() == mine.len() * self.ranks).ok_or_else(out_of_turn)
        })
    }
}
