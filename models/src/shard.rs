//! Which part of each matrix a tensor-parallel rank holds.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use warpline_kernels::Heads;

use crate::spec::Linear;
use crate::{Error, Result};

/// One of the ranks over which a model is split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    /// The only rank of a model that is not split.
    pub const WHOLE: Self = Self { rank: 0, ranks: 1 };

    pub(crate) fn heads(self, Heads { query, kv, size }: Heads) -> Heads {
        Heads { query: query / self.ranks, kv: kv.div_ceil(self.ranks), size }
    }

    /// This rank's values of the queries, and of the keys.
    pub(crate) fn head_values(self, all: Heads) -> [Range<usize>; 2] {
        let Heads { query, kv, size } = self.heads(all);
        // With fewer KV heads than ranks, neighbours land on the same one.
        [(self.rank * query, query), (self.rank * all.kv / self.ranks, kv)]
            .map(|(first, count)| first * size..(first + count) * size)
    }

    pub(crate) fn of_width(self, width: usize) -> Range<usize> {
        aligned_share(width, self.rank, self.ranks)
    }

    /// This rank's rows of a table with one for each token.
    pub(crate) fn table(self, name: &str, vocabulary: usize, width: usize) -> Rectangle {
        let share = vocabulary.div_ceil(self.ranks);
        let rows = self.rank * share..vocabulary.min((self.rank + 1) * share);
        Rectangle::rows(&Linear::new(name.to_owned(), vocabulary, width, false), rows)
    }

    /// Some columns of a layer. The ranks' results are summed, so only one of them may add the bias.
    pub(crate) fn columns(self, linear: &Linear, columns: Range<usize>) -> Rectangle {
        Rectangle { columns, bias: linear.bias && self.rank == 0, ..Rectangle::whole(linear) }
    }
}

/// A rank's part of one tensor.
#[derive(Clone, Debug)]
pub(crate) struct Rectangle {
    /// What the names of the layer's tensors start with.
    pub name: String,
    /// Outputs and inputs of the whole tensor.
    pub shape: [usize; 2],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub bias: bool,
    /// Whether it is too small and too sensitive to be quantized while loading.
    pub exact: bool,
    /// Where it is if the checkpoint stacks its experts.
    pub stacked: Option<InStack>,
}

/// An expert's matrix in a tensor of all experts.
#[derive(Clone, Debug)]
pub(crate) struct InStack {
    pub name: String,
    pub expert: usize,
    pub experts: usize,
    /// 0 for the gate and 1 for up, which share a stack.
    pub half: Option<usize>,
    /// As in [`Experts`](crate::spec::Experts).
    pub alternating: bool,
}

impl Rectangle {
    pub fn whole(linear: &Linear) -> Self {
        Self::rows(linear, 0..linear.rows.len())
    }

    pub fn rows(Linear { name, shape, rows: all, bias }: &Linear, rows: Range<usize>) -> Self {
        let rows = all.start + rows.start..all.start + rows.end;
        Self { name: name.clone(), shape: *shape, rows, columns: 0..shape[1], bias: *bias, exact: false, stacked: None }
    }

    pub fn weight_count(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// Refuses a number of ranks that does not suit these heads, the narrowest MLP or the vocabulary.
pub(crate) fn check_split(ranks: usize, heads: &[Heads], width: usize, vocabulary: usize) -> Result<()> {
    let suits = |&Heads { query, kv, .. }: &Heads, ranks: usize| {
        query.is_multiple_of(ranks) && (kv.is_multiple_of(ranks) || ranks.is_multiple_of(kv))
    };
    let works = |&ranks: &usize| {
        heads.iter().all(|heads| suits(heads, ranks))
            && width >= ranks
            && vocabulary > (ranks - 1) * vocabulary.div_ceil(ranks)
    };
    if works(&ranks) {
        return Ok(());
    }
    let Heads { query, kv, .. } = *heads.iter().find(|heads| !suits(heads, ranks)).unwrap_or(&heads[0]);
    let sizes: Vec<_> = (1..=query).filter(works).map(|ranks| ranks.to_string()).collect();
    Err(Error::Options(format!(
        "a model with {query} attention heads and {kv} key-value heads cannot be split over {ranks} ranks\n  \
         the sizes of --tp that work are {}",
        sizes.join(", ")
    )))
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
