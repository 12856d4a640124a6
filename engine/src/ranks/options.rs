//! How the ranks of a split model find each other, and how long they wait.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Where the ranks of a split model run. Of these, a single rank on a GPU uses only the two timeouts.
///
/// To split a model over the GPUs of one machine, start the program with `NCCL_SOCKET_IFNAME=lo`. The engine sets that
/// for its workers, but cannot safely change its own process's environment, and without it NCCL listens on the network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankOptions {
    /// The `HOST:PORT` at which workers on other machines join. Without it no port is opened.
    pub listen: Option<String>,
    /// What a worker must know to join at `listen`.
    #[serde(skip)]
    pub secret: Option<Secret>,
    /// With `listen`, the ranks on this machine: by default one for each card named, or else rank 0 alone.
    pub local_ranks: Option<usize>,
    /// How long a rank may stay silent, or hold a step up, before it counts as lost. The engine then fails. If a GPU
    /// has still not returned ten seconds later, nothing can release it, and the **process exits** with status 1.
    pub timeout: Duration,
    /// How long rank 0 waits for the others at each stage of the start: joining, loading, warming up.
    pub start_timeout: Duration,
    /// The `warpline` binary that local workers run.
    pub worker_program: PathBuf,
    /// Run rank 0's shard with no other rank. Only its speed means anything: the tokens are wrong.
    pub shard_alone: bool,
}

impl Default for RankOptions {
    fn default() -> Self {
        Self {
            listen: None,
            secret: None,
            local_ranks: None,
            timeout: Duration::from_secs(20),
            start_timeout: Duration::from_secs(600),
            worker_program: "warpline".into(),
            shard_alone: false,
        }
    }
}

/// What a worker decides for itself. Rank 0 tells it the rest.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    /// The `HOST:PORT` of rank 0. Without it, standard input must be a socket that rank 0 made.
    pub join: Option<String>,
    /// Rank 0's secret. Needed with `join`.
    pub secret: Option<Secret>,
    /// Where this machine keeps the checkpoint, if not under rank 0's name for it.
    pub model: Option<String>,
    /// The card of each rank to supply; by default one rank, on the first card.
    pub cards: Vec<usize>,
    /// Threads of each CPU rank; by default one for each core.
    pub threads: Option<usize>,
}

/// The secret that a group's machines share. It is never printed, logged or sent.
#[derive(Clone)]
pub struct Secret(pub(super) String);

impl Secret {
    /// The secret that `flag` needs.
    pub(super) fn required<'a>(secret: Option<&'a Self>, flag: &str) -> Result<&'a Self> {
        // Whoever records a handshake can try guesses against it at leisure.
        const SHORTEST: usize = 16;
        secret.filter(|secret| secret.0.len() >= SHORTEST).ok_or_else(|| {
            Error::Config(format!(
                "{flag} needs a shared secret of at least {SHORTEST} characters\n  \
                 set WARPLINE_RANK_SECRET to the same on every machine; `openssl rand -hex 16` makes one"
            ))
        })
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
