//! Per-layer inputs: a second embedding of each token, of which every layer lets a slice into the stream.
//!
//! The ranks split the table by tokens. The matrices are small, so each rank has all of them.

use warpline_kernels::Input::Normed;
use warpline_kernels::Output::{Store, Sums};
use warpline_kernels::{self as kernels, Addend, Backend, Update};

use super::pass::{Needs, Pass};
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::{Result, spec};

/// Makes the inputs of all layers, before the first.
pub(crate) struct LayerInputs<B: Backend> {
    table: B::Matrix,
    projection: B::Matrix,
    sums: [usize; 2],
}

fn sums(needs: &mut Needs, all: &spec::LayerInputs) -> [usize; 2] {
    ["looked up", "projected"].map(|role| needs.sums(role, all.projection.rows.len()))
}

impl<B: Backend> LayerInputs<B> {
    /// The stream is the embeddings, without a norm.
    pub fn forward(&self, pass: &mut Pass<B>, first_token: usize) -> kernels::Result<()> {
        let [looked_up, projected] = pass.sums.get_disjoint_mut(self.sums).expect("the sums differ");
        pass.b.embed(pass.step, &self.table, first_token, &mut pass.caches[0], looked_up)?;
        pass.b.all_reduce(looked_up)?;
        pass.b.linear(Normed(pass.stream), &self.projection, Sums(projected))
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, all: &spec::LayerInputs) -> Result<Self> {
        Ok(Self {
            table: loader.table(&all.table, all.projection.rows.len())?,
            projection: loader.matrix(&[Rectangle::whole(&all.projection)])?,
            sums: sums(needs, all),
        })
    }
}

pub(crate) struct LayerInput<B: Backend> {
    gate: B::Matrix,
    out: B::Matrix,
    norm: B::Norm,
    table_scale: f32,
    slice: usize,
    sums: [usize; 2],
    gated: usize,
}

pub(super) fn parts(op: &spec::LayerInput) -> Vec<Rectangle> {
    vec![Rectangle::whole(&op.gate), Rectangle::whole(&op.out)]
}

impl<B: Backend> LayerInput<B> {
    pub fn forward(&self, pass: &mut Pass<B>, update: Update<B>) -> kernels::Result<()> {
        let ([looked_up, projected], gated) = (self.sums.map(|index| &pass.sums[index]), &mut pass.buffers[self.gated]);
        let input = kernels::LayerInput::new(looked_up, self.table_scale, projected, &self.norm, self.slice);
        pass.b.linear(Normed(pass.stream), &self.gate, Store(gated))?;
        pass.b.gate_by_layer_input(gated, input)?;
        pass.b.update_stream(Addend::Product(gated, &self.out), update, pass.stream)
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, op: &spec::LayerInput) -> Result<Self> {
        let (parts, all) = (parts(op), loader.settings.spec.layer_inputs.as_ref().expect("a slice is of something"));
        Ok(Self {
            gate: loader.matrix(&parts[..1])?,
            out: loader.matrix(&parts[1..])?,
            norm: loader.norm(&all.norm)?,
            table_scale: all.table_scale,
            slice: op.slice,
            sums: sums(needs, all),
            gated: needs.buffer("layer input", all.norm.width),
        })
    }
}
