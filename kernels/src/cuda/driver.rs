//! Thin owners of the driver's objects. All work goes to one stream.

use std::alloc::Layout;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::meminfo::Meminfo;
use crate::{Error, Memory, Result};

/// Calls the driver and turns its status into a [`Result`].
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        if $crate::cuda::driver::on_paper() {
            Ok(())
        } else {
            let status = $crate::cuda::libcuda::status!($function($($argument),*));
            $crate::cuda::driver::check(stringify!($function), status)
        }
    };
}
pub(crate) use call;

#[cfg(test)]
thread_local! {
    /// Set by tests that plan launches for a card that is not there.
    pub static ON_PAPER: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

pub fn on_paper() -> bool {
    #[cfg(test)]
    return ON_PAPER.get();
    #[cfg(not(test))]
    false
}

pub fn check(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Fault(format!("the CUDA driver reports {status:?} in {function}"))),
    }
}

/// The driver's handle of a card. The driver must have started.
pub fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: `device` outlives the call.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) }.map(|()| device)
}

/// An address in device memory; zero is null.
pub type Address = u64;

/// The stream, on a card whose context is current on this thread for the rest of the process.
pub struct Queue {
    pub raw: sys::CUstream,
}

impl Queue {
    pub fn open(ordinal: usize) -> Result<Self> {
        let (mut context, mut raw) = (null_mut(), null_mut());
        // SAFETY: the driver has started, and the results outlive the calls. The context is never released, so
        // everything made in it may be dropped in any order.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context, device(ordinal)?)).map_err(|error| {
                Error::Fault(format!("GPU {ordinal} cannot be opened: {error}\n  nvidia-smi shows what is using it"))
            })?;
            call!(cuCtxSetCurrent(context))?;
            call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        }
        Ok(Self { raw })
    }

    /// Where Linux manages the card's memory, the driver counts the page cache in it as used, although Linux gives it up
    /// on demand. Reading a checkpoint fills that cache, so it would cost the KV cache the size of the weights again.
    pub fn memory(&self) -> Result<Memory> {
        let (mut free_bytes, mut total_bytes, mut device) = (0, 0, 0);
        // SAFETY: the results outlive the calls.
        unsafe { call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes)).and(call!(cuCtxGetDevice(&mut device))) }?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` outlives the call.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.ok().map(|()| value)
        };
        if attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED) == Some(1) {
            free_bytes = free_bytes.max(Meminfo::read("/proc/meminfo").available_to_integrated_card());
        } else if attribute(Attribute::CU_DEVICE_ATTRIBUTE_NUMA_CONFIG) == Some(1)
            && let Some(node) = attribute(Attribute::CU_DEVICE_ATTRIBUTE_NUMA_ID)
        {
            // A GH200's memory is its own, but Linux may use it as a node. The host's other nodes are of no use to it.
            free_bytes += Meminfo::read(&format!("/sys/devices/system/node/node{node}/meminfo")).clean_page_cache();
        }
        Ok(Memory { free_bytes: free_bytes.min(total_bytes), total_bytes })
    }

    /// Memory that the stream will find zeroed.
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let (mut address, bytes) = (0, bytes.max(16));
        // SAFETY: `address` outlives the call.
        if let Err(error) = unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) } {
            let free_bytes = self.memory().map_err(|_| error)?.free_bytes;
            return Err(Error::OutOfMemory { needed_bytes: bytes, free_bytes });
        }
        let allocation = Allocation { address, bytes, on_its_thread: PhantomData };
        // SAFETY: the range is the allocation just made.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.raw)) }?;
        Ok(allocation)
    }

    /// A new allocation that holds `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Allocation> {
        let allocation = self.allocate(size_of_val(values))?;
        self.write(&allocation, values)?;
        Ok(allocation)
    }

    /// Queues a copy from ordinary memory, which the driver has read by the time this returns.
    pub fn write<T: Pod>(&self, to: &Allocation, values: &[T]) -> Result<()> {
        let bytes = size_of_val(values);
        assert!(bytes <= to.bytes, "a copy fits its allocation");
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: both ranges are in bounds.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.address, values.as_ptr().cast(), bytes, self.raw)) }
    }

    /// Queues a copy of the first `bytes` of `from`, which should not change until the stream has passed it.
    pub fn write_pinned(&self, to: &Allocation, from: &Pinned, bytes: usize) -> Result<()> {
        assert!(bytes <= to.bytes && bytes <= from.layout.size(), "a copy fits its allocations");
        // SAFETY: both ranges are in bounds, and dropping either waits for the device.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.address, from.start.as_ptr().cast(), bytes, self.raw)) }
    }

    /// Waits for the stream, and returns the first `count` values.
    pub fn read<T: Pod>(&self, from: &Allocation, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        let bytes = size_of_val(&values[..]);
        assert!(bytes <= from.bytes, "a copy fits its allocation");
        // SAFETY: both ranges are in bounds, and a copy to ordinary memory is over when the call returns.
        unsafe { call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.address, bytes, self.raw)) }?;
        self.wait().map(|()| values)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw)) }
    }

    /// Until [`end_capture`](Self::end_capture), work is recorded and not run, and no memory may be freed.
    pub fn begin_capture(&self) -> Result<Alone> {
        let alone = alone();
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamBeginCapture_v2(self.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)) }?;
        Ok(alone)
    }

    pub fn end_capture(&self, _alone: Alone) -> Result<Graph> {
        let (mut recording, mut raw) = (null_mut(), null_mut());
        // SAFETY: the results outlive the calls, and an instantiated graph does not need its recording.
        unsafe {
            call!(cuStreamEndCapture(self.raw, &mut recording))?;
            let instantiated = call!(cuGraphInstantiateWithFlags(&mut raw, recording, 0));
            call!(cuGraphDestroy(recording)).and(instantiated)?;
            let graph = Graph { raw };
            call!(cuGraphUpload(raw, self.raw)).map(|()| graph)
        }
    }

    /// # Safety
    /// Every buffer that the graph's launches use must still be alive.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(graph.raw, self.raw)) }
    }
}

type Alone = MutexGuard<'static, ()>;

/// Freeing memory waits for the whole device, which would ruin a capture by another backend of this process.
fn alone() -> Alone {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Device memory. Dropping it waits for the work that is queued.
pub struct Allocation {
    pub address: Address,
    pub bytes: usize,
    on_its_thread: PhantomData<*const ()>,
}

/// Host memory that the device can read and write.
pub struct Pinned {
    start: NonNull<u8>,
    layout: Layout,
    pub address: Address,
}

impl Pinned {
    pub fn new(bytes: usize) -> Result<Self> {
        let layout =
            Layout::from_size_align(bytes.max(1).next_multiple_of(4096), 4096).expect("a size that fits memory");
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) });
        let mut pinned =
            Self { start: start.unwrap_or_else(|| std::alloc::handle_alloc_error(layout)), layout, address: 0 };
        let host: *mut c_void = pinned.start.as_ptr().cast();
        // SAFETY: the range is whole pages that `pinned` owns, and it is unregistered before it is freed.
        unsafe {
            call!(cuMemHostRegister_v2(host, layout.size(), sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
            call!(cuMemHostGetDevicePointer_v2(&mut pinned.address, host, 0))?;
        }
        Ok(pinned)
    }

    /// The contents. The caller has waited for any work that writes them.
    pub fn values<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the memory is owned, initialized and aligned to a page, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().cast(), self.layout.size() / size_of::<T>()) }
    }
}

/// A point in the stream.
pub struct Event {
    raw: sys::CUevent,
}

impl Event {
    pub fn new(timed: bool) -> Result<Self> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        let mut raw = null_mut();
        // SAFETY: `raw` outlives the call.
        unsafe { call!(cuEventCreate(&mut raw, flags)) }.map(|()| Self { raw })
    }

    pub fn record(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.raw, queue.raw)) }
    }

    /// Returns at once if the event was never recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { super::libcuda::status!(cuEventQuery(self.raw)) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    pub fn microseconds_since(&self, earlier: &Event) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both are alive, and `milliseconds` outlives the call.
        unsafe { call!(cuEventElapsedTime_v2(&mut milliseconds, earlier.raw, self.raw)) }?;
        Ok(f64::from(milliseconds) * 1e3)
    }
}

/// Recorded launches.
pub struct Graph {
    raw: sys::CUgraphExec,
}

/// After a fault these calls fail too, and there is nothing more to do about it.
macro_rules! release_on_drop {
    ($($owner:ident => |$this:ident| $release:block)*) => {$(
        impl Drop for $owner {
            fn drop(&mut self) {
                let $this = self;
                // SAFETY: the object is owned, and the driver holds on to whatever queued work still uses.
                let _: Result<()> = unsafe { $release };
            }
        }
    )*};
}

release_on_drop! {
    Queue => |queue| { call!(cuStreamDestroy_v2(queue.raw)) }
    Event => |event| { call!(cuEventDestroy_v2(event.raw)) }
    Graph => |graph| { call!(cuGraphExecDestroy(graph.raw)) }
    Allocation => |memory| {
        let _alone = alone();
        call!(cuCtxSynchronize()).and(call!(cuMemFree_v2(memory.address)))
    }
    Pinned => |memory| {
        let _alone = alone();
        let unregistered = call!(cuCtxSynchronize()).and(call!(cuMemHostUnregister(memory.start.as_ptr().cast())));
        std::alloc::dealloc(memory.start.as_ptr(), memory.layout);
        unregistered
    }
}
