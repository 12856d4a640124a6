//! Which part of each matrix a tensor-parallel rank holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use warpline_kernels::Heads;

use crate::{Config, Error, Result};

/// One of the ranks over which a model is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    /// The only rank of a model that is not split.
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };
}

/// A rank's rows or columns along each dimension that is split.
#[derive(Clone, Debug)]
pub(crate) struct Slices {
    pub heads: Heads,
    pub query: Range<usize>,
    pub kv: Range<usize>,
    pub intermediate: Range<usize>,
    pub vocabulary: Range<usize>,
}

impl Config {
    /// The heads of each of `ranks` ranks, or why the model cannot be split that way.
    pub fn split(&self, ranks: usize) -> Result<Heads> {
        let Heads { query, kv, size } = self.heads;
        if self.splits_over(ranks) {
            return Ok(Heads { query: query / ranks, kv: kv.div_ceil(ranks), size });
        }
        let sizes: Vec<_> =
            (1..=query).filter(|&ranks| self.splits_over(ranks)).map(|ranks| ranks.to_string()).collect();
        Err(Error::Options(format!(
            "a model with {query} attention heads and {kv} key-value heads cannot be split over {ranks} ranks\n  \
             the sizes of --tp that work are {}",
            sizes.join(", ")
        )))
    }

    fn splits_over(&self, ranks: usize) -> bool {
        let Heads { query, kv, .. } = self.heads;
        query.is_multiple_of(ranks)
            && (kv.is_multiple_of(ranks) || ranks.is_multiple_of(kv))
            && self.intermediate >= ranks
            && self.vocabulary > (ranks - 1) * self.vocabulary.div_ceil(ranks)
    }

    pub(crate) fn slices(&self, Shard { rank, ranks }: Shard) -> Result<Slices> {
        let heads = self.split(ranks)?;
        assert!(rank < ranks, "a rank is below the number of ranks");
        let values = |first_head: usize, count: usize| first_head * heads.size..(first_head + count) * heads.size;
        let share = self.vocabulary.div_ceil(ranks);
        Ok(Slices {
            heads,
            query: values(rank * heads.query, heads.query),
            // With fewer KV heads than ranks, neighbours land on the same one.
            kv: values(rank * self.heads.kv / ranks, heads.kv),
            intermediate: aligned_share(self.intermediate, rank, ranks),
            vocabulary: rank * share..self.vocabulary.min((rank + 1) * share),
        })
    }
}

/// Cuts at the coarsest boundary that leaves the shares about even, so that tiles and quantization groups stay whole.
fn aligned_share(width: usize, rank: usize, ranks: usize) -> Range<usize> {
    let balanced = |unit: usize| width.is_multiple_of(unit * ranks) || width >= 16 * unit * ranks;
    let finest = if width >= 32 * ranks { 32 } else { 1 };
    let unit = [128, 64].into_iter().find(|&unit| balanced(unit)).unwrap_or(finest);
    let edge = |rank: usize| width.min(rank * width.div_ceil(unit) / ranks * unit);
    edge(rank)..edge(rank + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_tile_the_width_at_multiples_of_32() {
        for (width, ranks) in (1..700).chain([11_008, 14_336, 18_944]).flat_map(|w| (1..=w.min(8)).map(move |r| (w, r)))
        {
            let mut end = 0;
            for rank in 0..ranks {
                let share = aligned_share(width, rank, ranks);
                assert!(share.start == end && !share.is_empty(), "{width} over {ranks}: {share:?}");
                assert!(width < 32 * ranks || share.start.is_multiple_of(32), "{width} over {ranks}: {share:?}");
                end = share.end;
            }
            assert_eq!(end, width);
        }
        assert_eq!(aligned_share(11_008, 1, 4), 21 * 128..43 * 128);
    }
}
