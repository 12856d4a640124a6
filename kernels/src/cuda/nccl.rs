//! Collectives between GPUs.
//!
//! The types are cudarc's. The functions are looked up here, because cudarc's loader never tries `libnccl.so.2`.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use serde::{Deserialize, Serialize};

use super::buffers::View;
use super::card::{Card, start_driver};
use super::driver::{Address, Queue};
use super::libraries::{Found, Wanted};
use crate::{Error, Result};

/// How long a rank that is closing waits for NCCL to let go.
const RELEASE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Nccl {
    pub found: Found,
    pub version: c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int,
    async_error: unsafe extern "C" fn(ncclComm_t, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(ncclComm_t) -> c_int,
    all_reduce:
        unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(Address, Address, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int,
}

impl Nccl {
    /// Loads the library on first use, and never unloads it.
    pub fn get() -> Result<&'static Self> {
        static NCCL: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = NCCL.get() {
            return Ok(nccl);
        }
        let (found, ()) = Wanted {
            title: "NCCL",
            variable: "WARPLINE_NCCL",
            file_names: vec!["libnccl.so.2", "libnccl.so"],
            driver_version: start_driver().unwrap_or(13_000),
            capability: Card::query(0).ok().map(|card| card.capability),
        }
        .find(|_| Ok(()))?;
        // SAFETY: the types are those of nccl.h, and `found` is kept beside the functions.
        let nccl = unsafe {
            let mut version = 0;
            found.function::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(&mut version);
            Self {
                version,
                error_text: found.function("ncclGetErrorString")?,
                unique_id: found.function("ncclGetUniqueId")?,
                init_rank: found.function("ncclCommInitRank")?,
                async_error: found.function("ncclCommGetAsyncError")?,
                abort: found.function("ncclCommAbort")?,
                all_reduce: found.function("ncclAllReduce")?,
                all_gather: found.function("ncclAllGather")?,
                found,
            }
        };
        Ok(NCCL.get_or_init(|| nccl))
    }

    fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_text)(status)) }.to_string_lossy();
        Err(Error::Fault(format!("NCCL failed in {doing}: {text}\n  NCCL_DEBUG=WARN shows the details")))
    }
}

/// Names a group of ranks. One rank makes it, and hands it to the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct NcclId(Vec<u8>);

impl NcclId {
    /// A new group, whose meeting point is this process.
    pub fn new() -> Result<Self> {
        let (nccl, mut id) = (Nccl::get()?, ncclUniqueId { internal: [0; 128] });
        // SAFETY: `id` outlives the call.
        nccl.check("making an id", unsafe { (nccl.unique_id)(&mut id) })?;
        Ok(Self(bytemuck::bytes_of(&id.internal).to_vec()))
    }
}

struct Shared {
    nccl: &'static Nccl,
    /// The communicator's address.
    raw: usize,
    aborted: AtomicBool,
    /// Set when NCCL has let go of the communicator.
    released: AtomicBool,
    /// Held during calls, so that an abort does not free the communicator under one.
    in_use: Mutex<()>,
}

/// Ends a rank's collectives from another thread.
#[derive(Clone)]
pub struct NcclAbort(Arc<Shared>);

impl NcclAbort {
    /// Makes the rank's waits fail, and its collectives on the GPU give up. Returns at once.
    pub fn abort(&self) {
        let shared = Arc::clone(&self.0);
        if shared.aborted.swap(true, Ordering::SeqCst) {
            return;
        }
        // NCCL's abort returns only after the graphs that hold the communicator are gone.
        std::thread::spawn(move || {
            // NCCL allows no abort during another call. A rank that is stuck in one is ended by its watchdog.
            let _in_use = shared.in_use.lock();
            // SAFETY: this is the only abort, no call is under way, and none starts after `aborted` is set.
            unsafe { (shared.nccl.abort)(shared.raw as ncclComm_t) };
            shared.released.store(true, Ordering::SeqCst);
        });
    }
}

/// This rank's end of a group.
pub struct Communicator {
    pub ranks: usize,
    pub abort: NcclAbort,
}

impl Communicator {
    /// Blocks until every rank has joined.
    pub fn join(id: &NcclId, rank: usize, ranks: usize) -> Result<Self> {
        let internal =
            bytemuck::try_pod_read_unaligned(&id.0).map_err(|_| Error::Fault("an NCCL id has 128 bytes".into()))?;
        let (nccl, mut raw) = (Nccl::get()?, null_mut());
        // SAFETY: `raw` outlives the call, and the card's context is current.
        nccl.check("joining the other ranks", unsafe {
            (nccl.init_rank)(&mut raw, ranks as c_int, ncclUniqueId { internal }, rank as c_int)
        })?;
        let shared =
            Shared { nccl, raw: raw as usize, aborted: false.into(), released: false.into(), in_use: Mutex::new(()) };
        Ok(Self { ranks, abort: NcclAbort(Arc::new(shared)) })
    }

    fn call(&self, doing: &str, call: impl FnOnce(&Nccl, ncclComm_t) -> c_int) -> Result<()> {
        let shared = &*self.abort.0;
        // Only the abort competes for the lock, and it may hold it until this thread has dropped its graphs.
        let in_use = shared.in_use.try_lock();
        if in_use.is_err() || shared.aborted.load(Ordering::SeqCst) {
            return Err(Error::Fault("the collectives were aborted".into()));
        }
        shared.nccl.check(doing, call(shared.nccl, shared.raw as ncclComm_t))
    }

    /// Fails if the group was aborted, or NCCL has lost a peer.
    pub fn check_health(&self) -> Result<()> {
        self.call("a collective", |nccl, raw| {
            let mut status = 0;
            // SAFETY: the communicator is alive, and `status` outlives the call.
            unsafe { (nccl.async_error)(raw, &mut status) }.max(status)
        })
    }

    pub fn all_reduce(&self, queue: &Queue, x: View<f32>) -> Result<()> {
        let (float, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
        // SAFETY: the communicator is alive, and a view's bytes are in device memory.
        self.call("an all-reduce", |nccl, raw| unsafe {
            (nccl.all_reduce)(x.address, x.address, x.bytes() / 4, float, sum, raw, queue.raw)
        })
    }

    /// # Safety
    /// `all` must have room for every rank's `mine`.
    pub unsafe fn all_gather(&self, queue: &Queue, mine: View<f32>, all: Address) -> Result<()> {
        let float = ncclDataType_t::ncclFloat32;
        // SAFETY: the communicator is alive, and the caller's promise.
        self.call("an all-gather", |nccl, raw| unsafe {
            (nccl.all_gather)(mine.address, all, mine.bytes() / 4, float, raw, queue.raw)
        })
    }
}

impl Drop for Communicator {
    /// An orderly close would wait for peers that may be gone. The abort is awaited, for a while, because a process
    /// that exits in the middle of it crashes.
    fn drop(&mut self) {
        self.abort.abort();
        let started = Instant::now();
        while !self.abort.0.released.load(Ordering::SeqCst) && started.elapsed() < RELEASE_PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
