//! How the ranks of a split model find each other, and how long they wait.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Where the ranks of a split model run. Ignored when there is one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankOptions {
    /// The `HOST:PORT` at which workers on other machines join. Without it no port is opened.
    pub listen: Option<String>,
    /// What a worker must know to join at `listen`.
    #[serde(skip)]
    pub secret: Option<Secret>,
    /// With `listen`, the ranks on this machine: by default one for each card named, or else rank 0 alone.
    pub local_ranks: Option<usize>,
    /// How long a rank may stay silent, or hold a step up, before it counts as lost.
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
    /// The card to use; by default the first.
    pub card: Option<usize>,
    /// Threads of the CPU backend; by default one for each core.
    pub threads: Option<usize>,
}

/// The secret that a group's machines share. It is never printed, logged or sent.
#[derive(Clone)]
pub struct Secret(pub(super) String);

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Whoever records a handshake can try guesses against it at leisure.
        const SHORTEST: usize = 16;
        if text.len() < SHORTEST {
            return Err(format!(
                "the secret must have at least {SHORTEST} characters; `openssl rand -hex 16` makes one"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
