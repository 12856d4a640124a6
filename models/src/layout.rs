//! Which cache group each attention layer uses, and its place in it.

use warpline_kernels::{CacheGroup, Heads, KvDtype, KvShape};

use crate::spec::{Keys, Spec};
use crate::{Error, Result, Shard};

/// The layers of one rank that share a cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerGroup {
    pub group: CacheGroup,
    /// How many layers store keys and values in it.
    pub layers: usize,
    /// The window of each layer that reads them.
    pub readers: Vec<Option<usize>>,
}

impl LayerGroup {
    /// The shape of its cache.
    pub fn shape(&self, dtype: KvDtype, pages: usize) -> KvShape {
        KvShape { layers: self.layers, heads: self.group.heads, dtype, pages }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub group: usize,
    pub layer: usize,
}

pub(crate) struct Layout {
    /// The first keeps every position. It holds the tokens themselves, so it is there even with no layers.
    pub groups: Vec<LayerGroup>,
    /// For each attention, in order.
    pub places: Vec<Place>,
}

/// The heads of the group that keeps every position.
pub(crate) fn first_heads(spec: &Spec, shard: Shard) -> Heads {
    let first = spec.attentions().find(|op| op.window.is_none()).or(spec.attentions().next());
    shard.heads(first.expect("a model has attention").heads)
}

impl Layout {
    /// A window that takes in all of `context_tokens` needs no group of its own.
    pub fn new(spec: &Spec, shard: Shard, context_tokens: usize) -> Result<Self> {
        let empty = |group| LayerGroup { group, layers: 0, readers: Vec::new() };
        let everything = CacheGroup::new(first_heads(spec, shard), None);
        let (mut groups, mut places) = (vec![empty(everything)], Vec::<Place>::new());
        for op in spec.attentions() {
            let heads = shard.heads(op.heads);
            let own = CacheGroup::new(
                heads,
                op.window.filter(|&window| window < context_tokens || heads != everything.heads),
            );
            if own.window.is_none() && own != everything {
                return Err(Error::Checkpoint(
                    "layers of full attention with different heads are not supported".into(),
                ));
            }
            let group = groups.iter().position(|known| known.group == own).unwrap_or_else(|| {
                groups.push(empty(own));
                groups.len() - 1
            });
            groups[group].readers.push(op.window);
            places.push(match op.keys {
                Keys::Shared(source) => places[source],
                _ => {
                    groups[group].layers += 1;
                    Place { group, layer: groups[group].layers - 1 }
                }
            });
        }
        Ok(Self { groups, places })
    }
}
