//! What ranks say to each other. A frame is a little-endian `u32` length, then that many bytes of postcard.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use socket2::Socket;
use warpline_kernels::cuda::NcclId;
use warpline_kernels::{Mask, Work};

use super::layout::Seat;
use super::room::{Allotment, Room};
use crate::{Config, Extras};

/// Both ends must agree on this. Raise the last number when a message changes, or the collectives of a pass.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (wire 5)");

/// The largest frame between ranks that have proved themselves.
pub(super) const FRAME_BYTES: usize = 256 << 20;

/// The most values that a rank sends at once: the answer for 256 ranks still fits a frame.
pub(super) const VALUES_PER_FRAME: usize = 1 << 17;

/// From rank 0 to a worker: the start, in this order, and then the calls of an `Executor`.
#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Load(Box<Assignment>),
    Join,
    Allocate(Allotment),
    Forward(Work),
    Sample(Vec<Mask>),
    Collect,
    Draft(Vec<Work>),
    CollectDrafts,
    Profile(Work),
    Stop,
    /// Every rank's [`Report::Values`], in rank order.
    Values(Values),
    /// The answer to a [`Report::Beat`].
    Beat,
}

/// What a worker is to be.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub config: Config,
    pub extras: Extras,
    pub checkpoint_identity: String,
    pub rank: usize,
    /// Rank 0 seats the workers on its own machine.
    pub seat: Option<Seat>,
    /// Present when the ranks are GPUs.
    pub nccl_id: Option<NcclId>,
}

/// From a worker to rank 0.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Loaded,
    Joined(Room),
    Ready,
    /// A CPU rank's share of a collective.
    Values(Values),
    /// A sign of life, with the number of commands carried out.
    Beat {
        done: u64,
    },
    Failed(String),
}

/// Floats that travel as one run of bytes.
pub(super) struct Values(pub Vec<f32>);

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(&self.0))
    }
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytemuck::pod_collect_to_vec(bytes)))
    }
}

/// A message, ready to be sent to any number of ranks.
pub(super) struct Frame(Vec<u8>);

impl Frame {
    pub fn new(message: &impl Serialize) -> io::Result<Self> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = check_length(bytes.len() - 4, FRAME_BYTES)?;
        bytes[..4].copy_from_slice(&(length as u32).to_le_bytes());
        Ok(Self(bytes))
    }
}

fn check_length(length: usize, most_bytes: usize) -> io::Result<usize> {
    if length > most_bytes {
        return Err(io::Error::other(format!("a frame of {length} bytes is over the limit of {most_bytes}")));
    }
    Ok(length)
}

fn read_frame<T: DeserializeOwned>(mut from: impl Read, most_bytes: usize) -> io::Result<T> {
    let mut header = [0; 4];
    from.read_exact(&mut header)?;
    let mut body = vec![0; check_length(u32::from_le_bytes(header) as usize, most_bytes)?];
    from.read_exact(&mut body)?;
    match postcard::take_from_bytes(&body) {
        Ok((message, [])) => Ok(message),
        _ => Err(io::Error::other("a frame is not one of warpline's messages")),
    }
}

/// A connection between two ranks. One thread reads it, and any may write.
pub(super) struct Link {
    socket: Socket,
    writing: Mutex<()>,
}

impl Link {
    pub fn local(socket: UnixStream) -> Self {
        Self { socket: socket.into(), writing: Mutex::new(()) }
    }

    pub fn remote(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(false)?;
        Ok(Self { socket: socket.into(), writing: Mutex::new(()) })
    }

    /// How long [`receive`](Self::receive) waits for a byte.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.socket.set_read_timeout(timeout)
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(&Frame::new(message)?)
    }

    pub fn send_frame(&self, frame: &Frame) -> io::Result<()> {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&self.socket).write_all(&frame.0)
    }

    /// Sends nothing if another thread is sending, which may be stuck on a peer that has stopped.
    pub fn send_if_free(&self, message: &impl Serialize) -> io::Result<()> {
        let Ok(_turn) = self.writing.try_lock() else { return Ok(()) };
        (&self.socket).write_all(&Frame::new(message)?.0)
    }

    pub fn receive<T: DeserializeOwned>(&self, most_bytes: usize) -> io::Result<T> {
        read_frame(&self.socket, most_bytes)
    }

    /// Wakes every thread that is reading or writing, with an error.
    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Why a peer counts as lost, given the error of a link that waits for `timeout`.
pub(super) fn why_lost(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("it gave no sign of life for {timeout:?}"),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "it ended, or its connection did".to_owned()
        }
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use warpline_kernels::{Batch, Pick, Sampling, Sequence, Token};

    use super::super::handshake::Greeting;
    use super::*;

    fn frames() -> Vec<Vec<u8>> {
        let sampling = Arc::new(Sampling { bias: vec![(3, f32::NEG_INFINITY)], ..Sampling::default() });
        let (tokens, picks) = (vec![Token::Known(70_000), Token::Picked(1)], vec![Pick { sampling, target: Some(4) }]);
        let assignment = Assignment {
            config: Config::default(),
            extras: Extras::default(),
            checkpoint_identity: "identity".to_owned(),
            rank: 1,
            seat: Some(Seat::alone(Some(1), None)),
            nccl_id: None,
        };
        let commands = [
            Command::Load(Box::new(assignment)),
            Command::Forward(
                Batch { sequences: vec![Sequence { start: 15, tokens, pages: vec![9, 300], picks }] }.into(),
            ),
            Command::Sample(vec![Mask { pick: 0, allowed: vec![u32::MAX, 0] }]),
            Command::Values(Values(vec![1.0, -2.5])),
        ];
        commands.iter().map(|command| Frame::new(command).unwrap().0).collect()
    }

    #[test]
    fn a_whole_frame_reads_back_and_a_cut_one_fails() {
        for frame in frames() {
            let command: Command = read_frame(&frame[..], FRAME_BYTES).unwrap();
            assert_eq!(Frame::new(&command).unwrap().0, frame);
            assert!((0..frame.len()).all(|end| read_frame::<Command>(&frame[..end], FRAME_BYTES).is_err()));
        }
    }

    #[test]
    fn a_long_frame_is_refused_before_its_body_is_read() {
        let error = read_frame::<Command>(&u32::MAX.to_le_bytes()[..], FRAME_BYTES).err().unwrap();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[test]
    fn the_secret_is_not_in_an_assignment() {
        let mut config = Config::default();
        config.ranks.secret = Some("never on the wire".to_owned().into());
        assert_eq!(Frame::new(&config).unwrap().0, Frame::new(&Config::default()).unwrap().0);
    }

    /// Whatever the bytes, reading ends in an error, or in a message that survives another trip.
    fn check<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        if let Ok(message) = read_frame::<T>(bytes, 4096) {
            let frame = Frame::new(&message).unwrap().0;
            assert_eq!(Frame::new(&read_frame::<T>(&frame[..], FRAME_BYTES).unwrap()).unwrap().0, frame);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_body_is_read_or_refused(variant in 0..11u8, rest in vec(prop_oneof![0..4u8, any::<u8>()], 0..40)) {
            let frame = [&(rest.len() as u32 + 1).to_le_bytes()[..], &[variant], &rest].concat();
            check::<Command>(&frame);
            check::<Report>(&frame);
            check::<Greeting>(&frame);
        }

        #[test]
        fn a_damaged_frame_is_read_or_refused(which in 0..4usize, damage in vec(any::<(usize, u8)>(), 1..4)) {
            let mut frame = frames().swap_remove(which);
            for (place, byte) in damage {
                let place = place % frame.len();
                frame[place] = byte;
            }
            check::<Command>(&frame);
        }
    }
}
