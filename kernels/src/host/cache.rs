//! The paged KV cache in host memory.

use half::bf16;

use crate::numerics::{narrow_to_fp8, widen_bf16, widen_fp8};
use crate::{Heads, KvDtype, KvShape, PAGE_TOKENS};

/// Keys and values as `[page, layer, key or value, head, token, size]`, and the token at each position.
pub struct Cache {
    shape: KvShape,
    /// Allocated zeroed, so that a page takes no memory until it is first used.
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
        Self { shape, bytes: vec![0; shape.pages * shape.page_bytes()], tokens: vec![0; shape.pages * PAGE_TOKENS] }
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

    /// Heads count through the keys and on through the values.
    #[inline(always)]
    fn span(&self, place: Place, position: usize, head: usize) -> std::ops::Range<usize> {
        let KvShape { layers, heads, dtype, .. } = self.shape;
        let page = place.pages[position / PAGE_TOKENS - place.first_page] as usize;
        let row = ((page * layers + place.layer) * 2 * heads.kv + head) * PAGE_TOKENS + position % PAGE_TOKENS;
        row * heads.size * dtype.size()..(row + 1) * heads.size * dtype.size()
    }

    /// Stores a token's keys, followed by its values.
    pub fn store(&mut self, place: Place, position: usize, keys_and_values: &[f32]) {
        for (head, values) in keys_and_values.chunks(self.shape.heads.size).enumerate() {
            let span = self.span(place, position, head);
            for (to, &from) in self.bytes[span].chunks_mut(self.shape.dtype.size()).zip(values) {
                match self.shape.dtype {
                    KvDtype::Bf16 => to.copy_from_slice(&bf16::from_f32(from).to_le_bytes()),
                    KvDtype::Fp8 => to[0] = narrow_to_fp8(from),
                }
            }
        }
    }

    #[inline(always)]
    pub fn key(&self, place: Place, position: usize, head: usize, out: &mut [f32]) {
        let bytes = &self.bytes[self.span(place, position, head)];
        match self.shape.dtype {
            KvDtype::Bf16 => {
                for (to, &from) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *to = widen_bf16(u16::from_le_bytes(from));
                }
            }
            KvDtype::Fp8 => out.iter_mut().zip(bytes).for_each(|(to, &from)| *to = widen_fp8(from)),
        }
    }

    #[inline(always)]
    pub fn value(&self, place: Place, position: usize, head: usize, out: &mut [f32]) {
        self.key(place, position, self.shape.heads.kv + head, out);
    }
}
