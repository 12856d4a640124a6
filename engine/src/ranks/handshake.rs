//! How a worker and rank 0 prove to each other that they know the secret, without sending it.
//!
//! ```text
//! worker                        rank 0
//!   Hello { version, nonce }  ->
//!                             <-  Challenge(nonce)
//!   Proof(of both nonces)     ->
//!                             <-  Proof(of both nonces), or Refused(why)
//! ```

use std::io;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512_256};
use subtle::ConstantTimeEq;

use super::wire::{Link, VERSION};

/// All that a stranger can make the other end hold.
const GREETING_BYTES: usize = 512;

type Nonce = [u8; 32];

/// The same in every version, so that versions can be told apart.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Greeting {
    Hello { version: String, nonce: Nonce },
    Challenge(Nonce),
    Proof([u8; 32]),
    Refused(String),
}

/// Rank 0's side. The link's timeout bounds each wait.
pub(super) fn admit(link: &Link, secret: &str) -> io::Result<()> {
    let Greeting::Hello { version, nonce } = link.receive(GREETING_BYTES)? else { return Err(out_of_turn()) };
    let nonces = [nonce, rand::random()];
    link.send(&Greeting::Challenge(nonces[1]))?;
    let Greeting::Proof(given) = link.receive(GREETING_BYTES)? else { return Err(out_of_turn()) };
    let refusal = if !bool::from(given.ct_eq(&proof(secret, Side::Worker, nonces))) {
        "the secrets differ: set WARPLINE_RANK_SECRET to the same on every machine".to_owned()
    } else if version != VERSION {
        format!(
            "the worker is warpline {} and rank 0 is {VERSION}: install one version on both",
            version.escape_debug()
        )
    } else {
        return link.send(&Greeting::Proof(proof(secret, Side::Leader, nonces)));
    };
    link.send(&Greeting::Refused(refusal.clone()))?;
    Err(io::Error::other(refusal))
}

/// The worker's side.
pub(super) fn present(link: &Link, secret: &str, version: &str) -> io::Result<()> {
    let nonce = rand::random();
    link.send(&Greeting::Hello { version: version.to_owned(), nonce })?;
    let Greeting::Challenge(challenge) = link.receive(GREETING_BYTES)? else { return Err(out_of_turn()) };
    let nonces = [nonce, challenge];
    link.send(&Greeting::Proof(proof(secret, Side::Worker, nonces)))?;
    match link.receive(GREETING_BYTES)? {
        Greeting::Proof(given) if given.ct_eq(&proof(secret, Side::Leader, nonces)).into() => Ok(()),
        Greeting::Refused(why) => Err(io::Error::other(why.escape_debug().to_string())),
        _ => Err(io::Error::other("the other end does not know the secret")),
    }
}

/// Part of a proof, so that neither side's can be passed off as the other's.
enum Side {
    Leader,
    Worker,
}

/// SHA-512/256 is not open to length extension, so a plain hash of key and message is a sound MAC.
fn proof(secret: &str, side: Side, nonces: [Nonce; 2]) -> [u8; 32] {
    let key = Sha512_256::digest(secret);
    Sha512_256::new().chain_update(key).chain_update([side as u8]).chain_update(nonces.as_flattened()).finalize().into()
}

fn out_of_turn() -> io::Error {
    io::Error::other("the other end does not follow warpline's handshake")
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::thread;

    use super::*;

    /// Runs the two sides against each other, and returns what each made of it.
    fn meet(leader: impl FnOnce(&Link) -> io::Result<()> + Send, secret: &str, version: &str) -> [String; 2] {
        let (one, other) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            let leader = scope.spawn(|| leader(&Link::local(one)));
            let worker = present(&Link::local(other), secret, version);
            [leader.join().unwrap(), worker].map(|end| end.map_or_else(|error| error.to_string(), |()| "joined".into()))
        })
    }

    #[test]
    fn both_sides_learn_the_outcome() {
        for (secret, version, says) in
            [("secret", VERSION, "joined"), ("other", VERSION, "secrets differ"), ("secret", "9.9", "warpline 9.9")]
        {
            for outcome in meet(|link| admit(link, "secret"), secret, version) {
                assert!(outcome.contains(says), "{outcome}");
            }
        }
    }

    #[test]
    fn a_worker_does_not_take_its_own_proof_back() {
        let echo = |link: &Link| {
            link.receive::<Greeting>(GREETING_BYTES)?;
            link.send(&Greeting::Challenge([0; 32]))?;
            link.send(&link.receive::<Greeting>(GREETING_BYTES)?)
        };
        let [_, worker] = meet(echo, "secret", VERSION);
        assert!(worker.contains("does not know the secret"), "{worker}");
    }
}
