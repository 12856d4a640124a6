//! Launching kernels: compiled when first needed, or all at once after a pass that only lists them.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute, CUlaunchAttributeID as AttributeId};

use super::arguments::Twin;
use super::card::Card;
use super::compiler::{Compiler, Kernel};
use super::driver::{Address, Queue, call};
use super::sources::KernelSource;
use crate::Result;
use crate::profile::Cost;

/// A kernel and the shape of its launch.
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Blocks in a cluster, along x.
    pub cluster: usize,
    /// Whether the kernel waits for the one before it by itself, and so may start early.
    pub waits: bool,
    /// Memory that it reads once, and that should not push the step's tables and activations out of L2.
    pub streamed: Range<Address>,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: [usize; 3], threads: usize) -> Self {
        Self { kernel, grid, threads, shared_bytes: 0, cluster: 1, waits: true, streamed: 0..0 }
    }

    /// Gives each block dynamic shared memory. The kernel asserts that it is enough.
    pub fn with_shared(self, shared_bytes: usize) -> Self {
        Self { kernel: self.kernel.given([("SHARED_BYTES", shared_bytes)]), shared_bytes, ..self }
    }
}

/// What becomes of the work that is asked for.
pub enum Mode {
    Run,
    /// Nothing runs; the kernels are noted.
    Plan(HashSet<Kernel>),
    /// Nothing runs; the costs are noted.
    Survey(Vec<Cost>),
    /// Only the work of this name runs.
    Only(String),
}

pub struct Launcher {
    pub card: Card,
    pub queue: Queue,
    pub mode: Mode,
    pub compiler: Compiler,
    /// Modules stay loaded for the life of the context.
    functions: HashMap<Kernel, sys::CUfunction>,
    dependent_launch: bool,
    /// Whether the last thing queued was one of our kernels, which alone can be overlapped.
    after_kernel: bool,
}

impl Launcher {
    pub fn new(card: Card, queue: Queue, compiler: Compiler, dependent_launch: bool) -> Self {
        let functions = HashMap::new();
        Self { card, queue, mode: Mode::Run, compiler, functions, dependent_launch, after_kernel: false }
    }

    /// Compiles and loads those of `kernels` that are new.
    pub fn prepare(&mut self, kernels: impl IntoIterator<Item = Kernel>) -> Result<()> {
        let kernels: Vec<Kernel> = kernels.into_iter().filter(|kernel| !self.functions.contains_key(kernel)).collect();
        let codes = self.compiler.build_all(&kernels, &self.card)?;
        for (kernel, code) in kernels.into_iter().zip(codes) {
            let name = CString::new(kernel.name).expect("a kernel's name holds no NUL");
            let (mut module, mut function, mut static_bytes) = (null_mut(), null_mut(), 0);
            // SAFETY: the code is a whole CUBIN for this card, and the results outlive the calls.
            unsafe {
                call!(cuModuleLoadData(&mut module, code.as_ptr().cast()))?;
                call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
                call!(cuFuncGetAttribute(
                    &mut static_bytes,
                    FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                    function
                ))?;
                let limit = self.card.shared_bytes as i32 - static_bytes;
                call!(cuFuncSetAttribute(
                    function,
                    FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    limit
                ))?;
            }
            self.functions.insert(kernel, function);
        }
        Ok(())
    }

    /// Whether work of this cost should run now.
    fn admits(&mut self, cost: impl FnOnce() -> Cost) -> bool {
        match &mut self.mode {
            Mode::Run => return true,
            Mode::Only(name) => return *name == cost().name,
            Mode::Survey(costs) => costs.push(cost()),
            Mode::Plan(_) => {}
        }
        false
    }

    /// Lets `queue_work` put something other than our kernels on the stream.
    pub fn other_work(
        &mut self,
        cost: impl FnOnce() -> Cost,
        queue_work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<()> {
        if !self.admits(cost) {
            return Ok(());
        }
        self.after_kernel = false;
        queue_work(&self.queue)
    }

    /// Makes the next kernel wait in the ordinary way for all that came before it.
    pub fn break_overlap(&mut self) {
        self.after_kernel = false;
    }

    /// # Safety
    /// The memory that `arguments` point to must be as large as the kernel's header says. It need not outlive the
    /// call, since freeing waits for the device.
    pub unsafe fn launch<A: Twin>(
        &mut self,
        launch: Launch,
        mut arguments: A,
        cost: impl FnOnce() -> Cost,
    ) -> Result<()> {
        assert_eq!(KernelSource::of(launch.kernel.name).takes, A::NAME, "a kernel is given what it takes");
        if launch.grid.contains(&0) {
            return Ok(());
        }
        assert!(launch.shared_bytes <= self.card.shared_bytes, "{} fits the card's shared memory", launch.kernel);
        if let Mode::Plan(kernels) = &mut self.mode {
            kernels.insert(launch.kernel);
            return Ok(());
        }
        if !self.admits(cost) {
            return Ok(());
        }
        if !self.functions.contains_key(&launch.kernel) {
            self.prepare([launch.kernel.clone()])?;
        }

        let mut attributes = Vec::with_capacity(3);
        let mut attribute = |id, words: &[usize]| {
            // SAFETY: every attribute's value is plain integers, for which zeros are valid.
            let mut value: sys::CUlaunchAttributeValue = unsafe { std::mem::zeroed() };
            // SAFETY: the union is 64 bytes, aligned for them, and the attributes used here start with their u32s.
            let slots = unsafe { &mut *std::ptr::from_mut(&mut value).cast::<[u32; 16]>() };
            slots.iter_mut().zip(words).for_each(|(slot, &word)| *slot = word as u32);
            attributes.push(sys::CUlaunchAttribute { id, pad: [0; 4], value });
        };
        if self.dependent_launch && self.after_kernel && launch.waits {
            attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        }
        if launch.cluster > 1 {
            attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[launch.cluster, 1, 1]);
        }
        let [start, end] = [launch.streamed.start, launch.streamed.end].map(|address| address as usize);
        if let bytes @ 1.. = (end - start).min(self.card.policy_window_bytes) {
            let (all, policy) =
                (1.0_f32.to_bits() as usize, sys::CUaccessProperty::CU_ACCESS_PROPERTY_STREAMING as usize);
            let window = [start, start >> 32, bytes, bytes >> 32, all, policy, policy];
            attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, &window);
        }
        // A kernel that does not wait writes what others take for constants.
        self.after_kernel = launch.waits;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.queue.raw,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut arguments = [std::ptr::from_mut(&mut arguments).cast::<c_void>()];
        // SAFETY: the caller's promise; the driver copies the configuration and the arguments before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, self.functions[&launch.kernel], arguments.as_mut_ptr(), null_mut())) }
            .map_err(|error| crate::Error::Fault(format!("{error}, for {}", launch.kernel)))
    }
}
