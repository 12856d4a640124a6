//! Attention. Each rank has some of the heads.

use warpline_kernels::Input::Normed;
use warpline_kernels::{self as kernels, Attend, AttentionForm, Backend, Projected, Update};

use super::pass::{Needs, Pass};
use crate::layout::Place;
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::spec::{self, Keys};
use crate::{Result, Shard};

pub(crate) struct Attention<B: Backend> {
    qkv: B::Matrix,
    qk_norm: Option<(B::Norm, Option<B::Norm>)>,
    out: B::Matrix,
    sinks: Option<B::Sums>,
    rope: usize,
    layer: usize,
    window: Option<usize>,
    form: AttentionForm,
    buffers: [usize; 2],
}

/// The projections of the stream, then the output's.
pub(super) fn parts(op: &spec::Attention, shard: Shard) -> Vec<Rectangle> {
    let [queries, keys] = shard.head_values(op.heads);
    let rows = if op.form.gated { 2 * queries.start..2 * queries.end } else { queries.clone() };
    let stored = match &op.keys {
        Keys::Own { key, value } => vec![key, value],
        Keys::AsValues(key) => vec![key],
        Keys::Shared(_) => Vec::new(),
    };
    let stored = stored.into_iter().map(|linear| Rectangle::rows(linear, keys.clone()));
    [Rectangle::rows(&op.query, rows)].into_iter().chain(stored).chain([shard.columns(&op.out, queries)]).collect()
}

impl<B: Backend> Attention<B> {
    pub fn forward(&self, pass: &mut Pass<B>, update: Update<B>) -> kernels::Result<()> {
        let [qkv, attended] = pass.buffers.get_disjoint_mut(self.buffers).expect("the buffers differ");
        // A layer without keys of its own has no norm for them, and any stands in.
        let qk_norm = self.qk_norm.as_ref().map(|(query, key)| (query, key.as_ref().unwrap_or(query)));
        let layer =
            kernels::Attention { layer: self.layer, rope: &pass.ropes[self.rope], qk_norm, window: self.window };
        let (layer, kv) = (Attend::new(layer, self.form, self.sinks.as_ref()), &mut pass.caches[self.form.group]);
        pass.b.project_and_attend(pass.step, (Normed(pass.stream), &self.qkv), qkv, layer, kv, attended)?;
        pass.add_across_ranks(self.buffers[1], &self.out, update)
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, op: &spec::Attention, place: Place) -> Result<Self> {
        let (parts, heads, mut form) = (parts(op, loader.shard), loader.shard.heads(op.heads), op.form);
        let (projections, out) = parts.split_at(parts.len() - 1);
        form.group = place.group;
        form.projected = match op.keys {
            Keys::Own { .. } => Projected::KeysAndValues,
            Keys::AsValues(_) => Projected::KeysAsValues,
            Keys::Shared(_) => Projected::QueriesOnly,
        };
        let (qkv, out) = (loader.matrix(projections)?, loader.matrix(out)?);
        let qk_norm = match &op.qk_norm {
            Some([query, key]) => {
                let key = (form.projected != Projected::QueriesOnly).then(|| loader.norm(key)).transpose()?;
                Some((loader.query_norm(query, form.query_gain)?, key))
            }
            None => None,
        };
        let own = loader.shard.rank * heads.query..(loader.shard.rank + 1) * heads.query;
        let sinks = op.sinks.as_ref().map(|name| loader.constants(name, op.heads.query, own)).transpose()?;
        let buffers = [needs.buffer("qkv", form.width(heads)), needs.buffer("attended", heads.query * heads.size)];
        Ok(Self {
            qkv,
            qk_norm,
            sinks,
            out,
            rope: loader.rope(&op.rope)?,
            layer: place.layer,
            window: op.window,
            form,
            buffers,
        })
    }
}
