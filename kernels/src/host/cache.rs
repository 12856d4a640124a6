//! The paged KV cache in host memory.

use half::bf16;

use super::simd::LANES;
use crate::numerics::{narrow_to_fp8, widen_bf16, widen_fp8};
use crate::{Heads, KvDtype, KvShape, PAGE_TOKENS};

/// Keys and values as `[page, layer, key or value, head]`, and the token at each position. A head's keys are
/// `[size, token]` and its values `[token, size]`, so that attention sums over neither's lanes.
pub struct Cache {
    shape: KvShape,
    /// Allocated zeroed, so that a page takes no memory until it is first used. Four vectors may be read from any value on.
    bytes: Vec<u8>,
    tokens: Vec<u32>,
}

/// One layer of one sequence in a [`Cache`].
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The sequence's pages from `first_page` on.
    pub pages: &'a [u32],
    pub first_page: usize,
    pub layer: usize,
}

fn slot(pages: &[u32], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

impl Cache {
    pub fn new(shape: KvShape) -> Self {
        Self {
            shape,
            bytes: vec![0; shape.pages * shape.page_bytes() + 8 * LANES],
            tokens: vec![0; shape.pages * PAGE_TOKENS],
        }
    }

    pub fn heads(&self) -> Heads {
        self.shape.heads
    }

    pub fn dtype(&self) -> KvDtype {
        self.shape.dtype
    }

    pub fn record_token(&mut self, pages: &[u32], position: usize, token: u32) {
        self.tokens[slot(pages, position)] = token;
    }

    /// The tokens at positions `0..length`.
    pub fn history<'a>(&'a self, pages: &'a [u32], length: usize) -> impl Iterator<Item = u32> + 'a {
        (0..length).map(|position| self.tokens[slot(pages, position)])
    }

    /// Where a head's page of `position` starts. Heads count through the keys and on through the values.
    #[inline(always)]
    fn start(&self, place: Place, position: usize, head: usize) -> usize {
        let KvShape { layers, heads, dtype, .. } = self.shape;
        let page = place.pages[position / PAGE_TOKENS - place.first_page] as usize;
        ((page * layers + place.layer) * 2 * heads.kv + head) * PAGE_TOKENS * heads.size * dtype.size()
    }

    /// The bytes from there on.
    #[inline(always)]
    pub fn page(&self, place: Place, position: usize, head: usize) -> &[u8] {
        &self.bytes[self.start(place, position, head)..]
    }

    /// Where each of a head's values at `position` is.
    fn offsets(&self, place: Place, position: usize, head: usize) -> impl Iterator<Item = usize> + use<> {
        let (KvShape { heads, dtype, .. }, start) = (self.shape, self.start(place, position, head));
        let strides = if head < heads.kv { [1, PAGE_TOKENS] } else { [heads.size, 1] };
        (0..heads.size)
            .map(move |index| start + (position % PAGE_TOKENS * strides[0] + index * strides[1]) * dtype.size())
    }

    /// Stores a token's keys, followed by its values.
    pub fn store(&mut self, place: Place, position: usize, keys_and_values: &[f32]) {
        for (head, values) in keys_and_values.chunks(self.shape.heads.size).enumerate() {
            for (at, &from) in self.offsets(place, position, head).zip(values) {
                match self.shape.dtype {
                    KvDtype::Bf16 => self.bytes[at..at + 2].copy_from_slice(&bf16::from_f32(from).to_le_bytes()),
                    KvDtype::Fp8 => self.bytes[at] = narrow_to_fp8(from),
                }
            }
        }
    }

    pub fn key(&self, place: Place, position: usize, head: usize, out: &mut [f32]) {
        for (at, to) in self.offsets(place, position, head).zip(out) {
            *to = match self.shape.dtype {
                KvDtype::Bf16 => widen_bf16(u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]])),
                KvDtype::Fp8 => widen_fp8(self.bytes[at]),
            };
        }
    }

    pub fn value(&self, place: Place, position: usize, head: usize, out: &mut [f32]) {
        self.key(place, position, self.shape.heads.kv + head, out);
    }
}
