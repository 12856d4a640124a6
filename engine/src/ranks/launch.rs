//! Getting workers: starting those on this machine, and admitting those from others.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};
use std::{env, io};

use super::handshake;
use super::layout::Layout;
use super::wire::Link;
use crate::{Error, Result, Secret, WorkerOptions};

/// A child that is killed and reaped when dropped.
pub(super) struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Left to itself, NCCL listens on the network even when all ranks are on one machine.
const NCCL_INTERFACE: &str = "NCCL_SOCKET_IFNAME";

/// Only a program can safely change its own environment, before it starts threads. The `warpline` binary does.
pub(super) fn warn_unless_nccl_is_confined(layout: &Layout) {
    if layout.is_all_local() && env::var_os(NCCL_INTERFACE).is_none() {
        tracing::warn!("NCCL will listen on the network in this process: start it with {NCCL_INTERFACE}=lo");
    }
}

/// Starts `program worker` as a rank of this machine, with a socket for its standard input.
pub(super) fn spawn_worker(program: &Path, layout: &Layout, rank: usize) -> io::Result<(Process, Link)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program);
    if layout.is_all_local() && env::var_os(NCCL_INTERFACE).is_none() {
        command.env(NCCL_INTERFACE, "lo");
    }
    // NCCL refuses two ranks on one card, unless they seem to be on different hosts. Rank 0 keeps the true one.
    if layout.seat(rank, true).sharers > 1 {
        command.env("NCCL_HOSTID", format!("warpline-rank-{rank}"));
    }
    // In a process group of its own, it is spared the Ctrl-C or SIGTERM after which rank 0 still needs it.
    command.arg("worker").stdin(OwnedFd::from(theirs)).stdout(Stdio::from(io::stderr())).process_group(0);
    Ok((spawn(command)?, Link::local(ours)))
}

/// Starts a worker like this one on another `card`.
pub(super) fn spawn_sibling(options: &WorkerOptions, card: usize) -> io::Result<Process> {
    let mut command = Command::new(env::current_exe()?);
    command.arg("worker").arg(format!("--devices={card}"));
    command.args(options.join.iter().map(|address| format!("--join={address}")));
    command.args(options.model.iter().map(|model| format!("--model={model}")));
    command.args(options.threads.iter().map(|threads| format!("--threads={threads}")));
    command.envs(options.secret.iter().map(|secret| ("WARPLINE_RANK_SECRET", &secret.0)));
    spawn(command)
}

/// The kernel kills the child when the calling **thread** ends, however it ends.
fn spawn(mut command: Command) -> io::Result<Process> {
    let parent = process::id();
    let die_with_parent = move || {
        // SAFETY: this request takes a signal number and touches no memory.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // The parent may have died before that call.
        if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: between fork and exec the closure makes only system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(die_with_parent) };
    command.spawn().map(Process)
}

/// How long a caller has to prove itself.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The most callers that may be proving themselves. One more pushes the oldest out.
const MOST_CALLERS: usize = 64;

type Caller = (SocketAddr, Arc<Link>);
type Verdict = (SocketAddr, io::Result<()>);

/// The port at which workers join. Each caller is heard on a thread of its own, so none holds up another.
pub(super) struct Door {
    listener: TcpListener,
    secret: Secret,
    callers: VecDeque<(Instant, Caller)>,
    verdicts: (mpsc::Sender<Verdict>, mpsc::Receiver<Verdict>),
}

impl Door {
    pub fn open(address: &str, secret: Option<&Secret>) -> Result<Self> {
        let secret = Secret::required(secret, "--listen")?.clone();
        let listener = TcpListener::bind(address).and_then(|listener| {
            listener.set_nonblocking(true)?;
            tracing::info!("workers can join at {}", listener.local_addr()?);
            Ok(listener)
        });
        let listener = listener.map_err(|error| {
            Error::Config(format!("cannot listen for workers at {address:?}: {error}; give --listen a free HOST:PORT"))
        })?;
        Ok(Self { listener, secret, callers: VecDeque::new(), verdicts: mpsc::channel() })
    }

    /// Waits a moment for a caller to prove itself.
    pub fn poll(&mut self) -> Option<Caller> {
        for _ in 0..MOST_CALLERS {
            let Ok((socket, address)) = self.listener.accept() else { break };
            let Ok(link) = Link::remote(socket).map(Arc::new) else { continue };
            self.callers.push_back((Instant::now(), (address, link.clone())));
            let (secret, verdicts) = (self.secret.clone(), self.verdicts.0.clone());
            thread::spawn(move || verdicts.send((address, handshake::admit(&link, &secret.0))));
        }
        while self.callers.len() > MOST_CALLERS || self.callers.front().is_some_and(|(at, _)| at.elapsed() > HANDSHAKE)
        {
            self.turn_oldest_away();
        }
        let mut wait = Duration::from_millis(20);
        loop {
            let (address, verdict) = self.verdicts.1.recv_timeout(std::mem::take(&mut wait)).ok()?;
            let place = self.callers.iter().position(|(_, caller)| caller.0 == address);
            let caller = place.and_then(|place| self.callers.remove(place));
            match (verdict, caller) {
                (Ok(()), Some((_, caller))) => return Some(caller),
                (Ok(()), None) => {}
                (Err(error), _) => tracing::warn!("a caller at {address} was not admitted as a worker: {error}"),
            }
        }
    }

    fn turn_oldest_away(&mut self) {
        if let Some((_, (_, link))) = self.callers.pop_front() {
            link.close();
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        while !self.callers.is_empty() {
            self.turn_oldest_away();
        }
    }
}
