//! The KV cache of one group.

use super::driver::{Address, Allocation, Queue};
use super::tiles::query_tile_rows;
use crate::{Error, Heads, KvShape, PAGE_TOKENS, Result};

const HEAD_SIZES: [usize; 5] = [64, 96, 128, 256, 512];

/// Layers one after the other, each laid out as `cuda/kv.cuh` says.
pub struct Kv {
    pub(super) shape: KvShape,
    memory: Allocation,
    /// The token at each position of each page.
    pub(super) history: Allocation,
}

pub fn check_heads(heads: Heads) -> Result<()> {
    let (group, most) = (heads.query / heads.kv, query_tile_rows(heads));
    if !HEAD_SIZES.contains(&heads.size) || group > most {
        return Err(Error::Unsupported(format!(
            "the GPU kernels take heads of size 64, 96, 128, 256 or 512, at most {most} to a KV head; this model has \
             size {} and {group}\n  --device cpu takes any",
            heads.size
        )));
    }
    Ok(())
}

/// The values that a head takes in the cache, where it fills whole atoms of 64 bytes.
pub fn cached_size(shape: KvShape) -> usize {
    shape.heads.size.next_multiple_of(64 / shape.dtype.size())
}

pub fn page_bytes(shape: KvShape) -> usize {
    KvShape { heads: Heads { size: cached_size(shape), ..shape.heads }, ..shape }.page_bytes()
}

impl Kv {
    pub(super) fn new(queue: &Queue, shape: KvShape) -> Result<Self> {
        check_heads(shape.heads)?;
        let memory = queue.allocate(shape.pages * page_bytes(shape))?;
        Ok(Self { shape, memory, history: queue.allocate(4 * shape.pages * PAGE_TOKENS)? })
    }

    pub(super) fn layer(&self, layer: usize) -> Address {
        assert!(layer < self.shape.layers, "a layer is in its cache");
        self.memory.address + (self.shape.pages * page_bytes(KvShape { layers: layer, ..self.shape })) as u64
    }
}
