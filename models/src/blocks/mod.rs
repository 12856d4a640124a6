//! A file for each kind of block: the parts that a rank holds of it, their loading, its buffers, and its forward pass.

mod attention;
mod delta;
mod layer_input;
mod mlp;
mod pass;

use warpline_kernels::{self as kernels, Backend, Update};

use self::attention::Attention;
use self::delta::Delta;
use self::layer_input::LayerInput;
pub(crate) use self::layer_input::LayerInputs;
use self::mlp::Mlp;
pub(crate) use self::pass::{Needs, Pass};
use crate::layout::Place;
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::spec::{self, Norm, Spec};
use crate::{Result, Shard};

/// A norm goes with the update of the stream that it follows, so a block ends with the next one's first norm.
pub(crate) struct Block<B: Backend> {
    op: Op<B>,
    post: Option<B::Norm>,
    scale: f32,
    pub next: Option<B::Norm>,
}

enum Op<B: Backend> {
    Attention(Attention<B>),
    Delta(Delta<B>),
    Mlp(Mlp<B>),
    LayerInput(LayerInput<B>),
}

/// What a rank holds of every matrix but the tables and the head.
pub(crate) fn parts(spec: &Spec, shard: Shard) -> impl Iterator<Item = Rectangle> {
    let of_blocks = spec.blocks.iter().flat_map(move |block| match &block.op {
        spec::Op::Attention(op) => attention::parts(op, shard),
        spec::Op::Delta(op) => delta::parts(op, shard),
        spec::Op::Mlp(op) => mlp::parts(op, shard),
        spec::Op::LayerInput(op) => layer_input::parts(op),
    });
    of_blocks.chain(spec.layer_inputs.iter().map(|all| Rectangle::whole(&all.projection)))
}

impl<B: Backend> Block<B> {
    pub fn forward(&self, pass: &mut Pass<B>) -> kernels::Result<()> {
        let update = Update::adding(self.post.as_ref(), self.scale, self.next.as_ref());
        match &self.op {
            Op::Attention(op) => op.forward(pass, update),
            Op::Delta(op) => op.forward(pass, update),
            Op::Mlp(op) => op.forward(pass, update),
            Op::LayerInput(op) => op.forward(pass, update),
        }
    }

    /// Takes the next of `places` if the block has one in a cache.
    pub fn load(
        loader: &mut Loader<B>,
        needs: &mut Needs,
        places: &mut impl Iterator<Item = Place>,
        block: &spec::Block,
        next: Option<&Norm>,
    ) -> Result<Self> {
        let mut place = || places.next().expect("the layout is this model's");
        Ok(Self {
            op: match &block.op {
                spec::Op::Attention(op) => Op::Attention(Attention::load(loader, needs, op, place())?),
                spec::Op::Delta(op) => Op::Delta(Delta::load(loader, needs, op)?),
                spec::Op::Mlp(op) => Op::Mlp(Mlp::load(loader, needs, op)?),
                spec::Op::LayerInput(op) => Op::LayerInput(LayerInput::load(loader, needs, op)?),
            },
            post: block.post.as_ref().map(|norm| loader.norm(norm)).transpose()?,
            scale: block
                .scale
                .as_ref()
                .map_or(Ok(1.0), |name| loader.source.vector(name, &[1], 1.0).map(|one| one[0]))?,
            next: next.map(|norm| loader.norm(norm)).transpose()?,
        })
    }
}
