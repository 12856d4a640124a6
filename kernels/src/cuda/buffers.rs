//! Activations on the device.
//!
//! A row is padded to a multiple of [`PADDING`] values, as the rows and columns of matrices are, and the padding
//! holds zeros. So no kernel needs to handle a ragged edge.

use std::marker::PhantomData;
use std::rc::Rc;

use half::bf16;

use super::driver::{Address, Allocation, Queue};
use super::tiles::FP8_LEAST_TOKENS;
use crate::Result;

pub const PADDING: usize = 128;

/// A row of `T` for each token.
pub struct Rows<T> {
    pub(super) memory: Allocation,
    pub(super) width: usize,
    /// The rows that were last written.
    pub(super) count: usize,
    values: PhantomData<T>,
}

impl<T> Rows<T> {
    pub(super) fn new(queue: &Queue, capacity: usize, width: usize) -> Result<Self> {
        let memory = queue.allocate(capacity * width.next_multiple_of(PADDING) * size_of::<T>())?;
        Ok(Self { memory, width, count: 0, values: PhantomData })
    }

    pub(super) fn stride(&self) -> usize {
        self.width.next_multiple_of(PADDING)
    }

    pub(super) fn view(&self) -> View<T> {
        View::new(self.memory.address, self.stride(), self.count)
    }

    /// The view through which `count` rows are about to be written.
    pub(super) fn rewrite(&mut self, count: usize) -> View<T> {
        self.count = count;
        self.first(count)
    }

    pub(super) fn first(&self, count: usize) -> View<T> {
        let view = View::new(self.memory.address, self.stride(), count);
        assert!(view.bytes() <= self.memory.bytes, "a buffer has room for the step's rows");
        view
    }
}

/// Rows that are known to lie in device memory.
pub struct View<T> {
    pub address: Address,
    pub stride: usize,
    pub count: usize,
    values: PhantomData<T>,
}

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<T> {}

impl<T> View<T> {
    fn new(address: Address, stride: usize, count: usize) -> Self {
        Self { address, stride, count, values: PhantomData }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.stride * size_of::<T>()
    }

    /// The matrix that is `index` after this one, in scratch that has that many more.
    pub fn layer(self, index: usize) -> Self {
        Self { address: self.address + (index * self.bytes()) as u64, ..self }
    }

    /// The same rows from `column` on.
    pub fn starting_at(self, column: usize) -> Self {
        assert!(column <= self.stride, "a column lies in its row");
        Self { address: self.address + (column * size_of::<T>()) as u64, ..self }
    }
}

/// Where a product's results go. The view's rows are at least as long as the product's, padding included.
#[derive(Clone, Copy)]
pub enum Results {
    Bf16(View<bf16>),
    F32(View<f32>),
}

impl Results {
    pub fn address_and_stride(self) -> (Address, i32) {
        match self {
            Self::Bf16(view) => (view.address, view.stride as i32),
            Self::F32(view) => (view.address, view.stride as i32),
        }
    }

    pub fn starting_at(self, column: usize) -> Self {
        match self {
            Self::Bf16(view) => Self::Bf16(view.starting_at(column)),
            Self::F32(view) => Self::F32(view.starting_at(column)),
        }
    }
}

/// A product's inputs in e4m3.
#[derive(Clone, Copy)]
pub struct Fp8Inputs {
    pub codes: View<u8>,
    /// `[group][token]`, padded to whole tiles.
    pub scales: Address,
}

pub struct Norm {
    /// f32, padded.
    pub(super) weights: Allocation,
    pub(super) width: usize,
    pub(super) epsilon: f32,
}

pub struct Stream {
    pub(super) x: Rows<f32>,
    /// `x` times the norm's weights, and divided by its RMS unless `pending_epsilon` says otherwise.
    pub(super) normed: Rows<bf16>,
    /// For each token that a GEMV can take, the sum of squares of every 16 values of `x`.
    pub(super) squares: Allocation,
    /// The norm's epsilon, if the reader of `normed` has to finish it from `squares`.
    pub(super) pending_epsilon: Option<f32>,
    /// Room for `normed` in e4m3 and a scale for each token, if some matrix can take that.
    pub(super) fp8: Option<(Rows<u8>, Allocation)>,
}

impl Stream {
    /// `normed` in e4m3, which every update writes if the step is large enough.
    pub(super) fn fp8_inputs(&self) -> Option<Fp8Inputs> {
        let (codes, scales) = self.fp8.as_ref().filter(|_| self.normed.count >= FP8_LEAST_TOKENS)?;
        Some(Fp8Inputs { codes: codes.first(self.normed.count), scales: scales.address })
    }
}

/// Memory that the backend uses within one operation. `prepare` grows it to the most that any step needs.
#[derive(Default)]
pub struct Scratch {
    /// The last is in use; work that is being recorded may still name the others.
    allocations: Vec<Rc<Allocation>>,
}

impl Scratch {
    /// At least `bytes`, which are zeros when new.
    pub fn reserve(&mut self, queue: &Queue, bytes: usize) -> Result<&Allocation> {
        if self.allocations.last().is_none_or(|held| held.bytes < bytes) {
            self.allocations.push(Rc::new(queue.allocate(bytes)?));
        }
        Ok(self.allocations.last().expect("one was just made"))
    }

    /// Room for `layers` matrices of `count` rows, one after the other; the view is of the first.
    pub fn rows<T>(&mut self, queue: &Queue, layers: usize, count: usize, stride: usize) -> Result<View<T>> {
        let address = self.reserve(queue, layers * count * stride * size_of::<T>())?.address;
        Ok(View::new(address, stride, count))
    }

    /// Shares in all that a graph which was just recorded may name.
    pub fn shares(&self) -> Vec<Rc<Allocation>> {
        self.allocations.clone()
    }

    /// Lets go of what was outgrown.
    pub fn trim(&mut self) {
        self.allocations.drain(..self.allocations.len().saturating_sub(1));
    }
}
