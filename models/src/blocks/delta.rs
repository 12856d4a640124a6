//! Gated DeltaNet. Each rank has some of the value heads, and the key heads that they use.

use warpline_kernels::Input::Normed;
use warpline_kernels::Output::{Store, Sums};
use warpline_kernels::{self as kernels, Backend, DELTA_TAPS, Heads, Update};

use super::pass::{Needs, Pass};
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::{Result, Shard, spec};

pub(crate) struct Delta<B: Backend> {
    qkvz: B::Matrix,
    gates: B::Matrix,
    taps: B::Sums,
    decays: B::Sums,
    norm: B::Norm,
    out: B::Matrix,
    heads: Heads,
    state: usize,
    gate_sums: usize,
    buffers: [usize; 2],
}

/// Queries, keys, values and z; the two gates; the output's.
pub(super) fn parts(op: &spec::Delta, shard: Shard) -> Vec<Rectangle> {
    let ([values, keys], [query, key, value]) = (shard.head_values(op.heads), &op.qkv);
    let heads = values.start / op.heads.size..values.end / op.heads.size;
    let wide = [(query, &keys), (key, &keys), (value, &values), (&op.z, &values)]
        .map(|(linear, rows)| Rectangle::rows(linear, rows.clone()));
    let gates = op.gates.iter().map(|linear| Rectangle { exact: true, ..Rectangle::rows(linear, heads.clone()) });
    wide.into_iter().chain(gates).chain([shard.columns(&op.out, values)]).collect()
}

impl<B: Backend> Delta<B> {
    pub fn forward(&self, pass: &mut Pass<B>, update: Update<B>) -> kernels::Result<()> {
        let [qkvz, mixed] = pass.buffers.get_disjoint_mut(self.buffers).expect("the buffers differ");
        let (gates, state) = (&mut pass.sums[self.gate_sums], &mut pass.states[self.state]);
        let layer = kernels::Delta::new(self.heads, &self.taps, &self.decays, &self.norm);
        // The small product goes first, so that the state is fetched during the large one.
        pass.b.linear(Normed(pass.stream), &self.gates, Sums(gates))?;
        pass.b.linear(Normed(pass.stream), &self.qkvz, Store(qkvz))?;
        pass.b.delta(pass.step, qkvz, gates, layer, state, mixed)?;
        pass.add_across_ranks(self.buffers[1], &self.out, update)
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, op: &spec::Delta) -> Result<Self> {
        let (parts, heads) = (parts(op, loader.shard), loader.shard.heads(op.heads));
        let all_taps = loader.source.vector(&op.taps, &[op.heads.qkv_width(), 1, DELTA_TAPS], 0.25)?;
        let taps = parts[..3].iter().map(|part| &all_taps[part.rows.start * DELTA_TAPS..part.rows.end * DELTA_TAPS]);
        let of_heads = |name, centre| {
            Ok::<_, crate::Error>(
                loader.source.vector(name, &[op.heads.query], centre)?[parts[4].rows.clone()].to_vec(),
            )
        };
        let rates = of_heads(&op.decays[0], 0.0)?.into_iter().map(f32::exp);
        let decays: Vec<f32> = rates.chain(of_heads(&op.decays[1], -3.0)?).collect();
        let width = heads.query * heads.size;
        Ok(Self {
            qkvz: loader.matrix(&parts[..4])?,
            gates: loader.matrix(&parts[4..6])?,
            taps: loader.b.load_sums(&taps.collect::<Vec<_>>().concat())?,
            decays: loader.b.load_sums(&decays)?,
            norm: loader.norm(&op.norm)?,
            out: loader.matrix(&parts[6..])?,
            heads,
            state: needs.state(loader.b.state_width(heads), width * heads.size),
            gate_sums: needs.sums("gates", 2 * heads.query),
            buffers: [needs.buffer("qkv", heads.qkv_width() + width), needs.buffer("attended", width)],
        })
    }
}
