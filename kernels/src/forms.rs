//! The forms that operations take beyond a plain Llama's. Each type here can grow.

use serde::{Deserialize, Serialize};

use crate::{Backend, Batch, Heads, PAGE_TOKENS};

/// What a gated matrix applies to its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    #[default]
    Silu,
    /// GELU in its approximation by tanh.
    GeluTanh,
}

/// Layers that keep their keys and values alike, and so share pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheGroup {
    pub heads: Heads,
    /// Only the pages of this many positions, a token's own included, are kept.
    pub window: Option<usize>,
}

impl CacheGroup {
    pub fn new(heads: Heads, window: Option<usize>) -> Self {
        Self { heads, window }
    }

    /// The first of a sequence's pages that the token at `position` sees.
    pub fn first_page(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }
}

/// A batch, with its pages in every cache group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// Its pages are those of the first group, which keeps everything.
    pub batch: Batch,
    /// For each further group and each sequence, the pages from the [first](CacheGroup::first_page) that it sees.
    pub windows: Vec<Vec<Vec<u32>>>,
}

impl Work {
    pub(crate) fn pages(&self, group: usize, sequence: usize) -> &[u32] {
        match group {
            0 => &self.batch.sequences[sequence].pages,
            _ => &self.windows[group - 1][sequence],
        }
    }
}

impl From<Batch> for Work {
    fn from(batch: Batch) -> Self {
        Self { batch, windows: Vec::new() }
    }
}

/// What is added to the residual stream.
#[non_exhaustive]
pub enum Addend<'a, B: Backend> {
    Sums(&'a B::Sums),
    /// The matrix times the buffer.
    Product(&'a B::Buffer, &'a B::Matrix),
}

/// `stream = (stream + norm(addend)) * scale`, to be read through `next`.
#[non_exhaustive]
pub struct Update<'a, B: Backend> {
    /// Whether the stream's old contents are dropped. The addend is then sums.
    pub starts: bool,
    pub norm: Option<&'a B::Norm>,
    pub scale: f32,
    /// Without it, the stream is read as it is.
    pub next: Option<&'a B::Norm>,
}

impl<'a, B: Backend> Update<'a, B> {
    pub fn adding(norm: Option<&'a B::Norm>, scale: f32, next: Option<&'a B::Norm>) -> Self {
        Self { starts: false, norm, scale, next }
    }

    pub fn starting(scale: f32, next: Option<&'a B::Norm>) -> Self {
        Self { starts: true, norm: None, scale, next }
    }

    /// The next norm, if the update is a bare sum followed by it.
    pub(crate) fn plain(&self) -> Option<&'a B::Norm> {
        self.next.filter(|_| self.norm.is_none() && self.scale == 1.0)
    }
}

/// What follows the queries in a token's row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Projected {
    #[default]
    KeysAndValues,
    /// Keys, which before their norm and rotation are the values too.
    KeysAsValues,
    /// Nothing: an earlier layer has stored the keys and values.
    QueriesOnly,
}

impl Projected {
    /// The width of such a row.
    pub fn width(self, heads: Heads) -> usize {
        let kinds = match self {
            Self::KeysAndValues => 2,
            Self::KeysAsValues => 1,
            Self::QueriesOnly => 0,
        };
        (heads.query + kinds * heads.kv) * heads.size
    }
}

/// How a layer's attention departs from what [`Backend::attention`] computes. The default does not.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionForm {
    /// The cache group whose pages it uses.
    pub group: usize,
    pub projected: Projected,
    /// Whether each value head passes an RMSNorm without weights. It goes with norms of the queries and keys.
    pub norms_values: bool,
    /// Multiplies the queries.
    pub query_gain: f32,
    /// `(g, n)`: a query is also multiplied by `1 + g ln(1 + position div n)`.
    pub query_growth: Option<(f32, usize)>,
}

impl Default for AttentionForm {
    fn default() -> Self {
        Self { group: 0, projected: Projected::default(), norms_values: false, query_gain: 1.0, query_growth: None }
    }
}

/// One layer's own input for each token: its slice of `scale * looked_up + norm(projected)`.
#[non_exhaustive]
pub struct LayerInput<'a, B: Backend> {
    pub looked_up: &'a B::Sums,
    pub scale: f32,
    pub projected: &'a B::Sums,
    /// As wide as a slice.
    pub norm: &'a B::Norm,
    pub slice: usize,
}

impl<'a, B: Backend> LayerInput<'a, B> {
    pub fn new(looked_up: &'a B::Sums, scale: f32, projected: &'a B::Sums, norm: &'a B::Norm, slice: usize) -> Self {
        Self { looked_up, scale, projected, norm, slice }
    }
}
