//! A gated MLP. Each rank has some of its width.

use warpline_kernels::Input::Normed;
use warpline_kernels::Output::Store;
use warpline_kernels::{self as kernels, Backend, Update};

use super::pass::{Needs, Pass};
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::{Result, Shard, spec};

pub(crate) struct Mlp<B: Backend> {
    gate_up: B::Matrix,
    down: B::Matrix,
    inner: usize,
}

pub(super) fn parts(op: &spec::Mlp, shard: Shard) -> Vec<Rectangle> {
    let share = shard.of_width(op.gate.rows.len());
    vec![
        Rectangle::rows(&op.gate, share.clone()),
        Rectangle::rows(&op.up, share.clone()),
        shard.columns(&op.down, share),
    ]
}

impl<B: Backend> Mlp<B> {
    pub fn forward(&self, pass: &mut Pass<B>, update: Update<B>) -> kernels::Result<()> {
        pass.b.linear(Normed(pass.stream), &self.gate_up, Store(&mut pass.buffers[self.inner]))?;
        pass.add_across_ranks(self.inner, &self.down, update)
    }

    pub fn load(loader: &mut Loader<B>, needs: &mut Needs, op: &spec::Mlp) -> Result<Self> {
        let parts = parts(op, loader.shard);
        Ok(Self {
            gate_up: loader.gated_matrix(&parts[..2], op.activation)?,
            down: loader.matrix(&parts[2..])?,
            inner: needs.buffer("inner", parts[0].rows.len()),
        })
    }
}
