//! A file for each kind of block: the parts that a rank holds of it, their loading, its buffers, and its forward pass.

mod attention;
mod delta;
mod experts;
mod layer_input;
mod mlp;
mod pass;

use warpline_kernels::{self as kernels, Addend, Backend, Update};

use self::attention::Attention;
use self::delta::Delta;
use self::experts::Experts;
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
    Experts(Experts<B>),
    LayerInput(LayerInput<B>),
    /// Each term, with the norm that it reads the stream through if that is not the sum's.
    Sum(Vec<(Option<B::Norm>, Block<B>)>),
}

/// What a rank holds of every matrix but the tables and the head.
pub(crate) fn parts(spec: &Spec, shard: Shard) -> impl Iterator<Item = Rectangle> {
    let of_blocks = spec.ops().flat_map(move |op| match op {
        spec::Op::Attention(op) => attention::parts(op, shard),
        spec::Op::Delta(op) => delta::parts(op, shard),
        spec::Op::Mlp(op) => mlp::parts(op, shard),
        spec::Op::Experts(op) => experts::parts(op, shard),
        spec::Op::LayerInput(op) => layer_input::parts(op),
        spec::Op::Sum(_) => Vec::new(),
    });
    of_blocks.chain(spec.layer_inputs.iter().map(|all| Rectangle::whole(&all.projection)))
}

impl<B: Backend> Block<B> {
    pub fn forward(&self, pass: &mut Pass<B>) -> kernels::Result<()> {
        self.forward_into(pass, false)
    }

    /// Whether it may leave something in a cache or a state.
    pub fn may_keep(&self) -> bool {
        !matches!(self.op, Op::Mlp(_) | Op::Experts(_))
    }

    /// The block's update `starts` the stream that it goes to, or adds to it.
    fn forward_into(&self, pass: &mut Pass<B>, starts: bool) -> kernels::Result<()> {
        let mut update = Update::adding(self.post.as_ref(), self.scale, self.next.as_ref());
        update.starts = starts;
        match &self.op {
            Op::Attention(op) => op.forward(pass, update),
            Op::Delta(op) => op.forward(pass, update),
            Op::Mlp(op) => op.forward(pass, update),
            Op::Experts(op) => op.forward(pass, update),
            Op::LayerInput(op) => op.forward(pass, update),
            Op::Sum(terms) => {
                pass.in_sum = true;
                for (index, (norm, term)) in terms.iter().enumerate() {
                    norm.iter().try_for_each(|norm| pass.read_through(norm))?;
                    term.forward_into(pass, index == 0)?;
                }
                pass.in_sum = false;
                let sum = pass.side.as_deref().expect("a sum asked for a stream");
                pass.b.update_stream(Addend::Stream(sum), update, pass.stream)
            }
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
                spec::Op::Experts(op) => Op::Experts(Experts::load(loader, needs, op)?),
                spec::Op::LayerInput(op) => Op::LayerInput(LayerInput::load(loader, needs, op)?),
                spec::Op::Sum(terms) => {
                    needs.side = true;
                    let load = |term: &spec::Block| {
                        let norm = term.pre.as_ref().map(|norm| loader.norm(norm)).transpose()?;
                        Ok((norm, Self::load(loader, needs, places, term, None)?))
                    };
                    Op::Sum(terms.iter().map(load).collect::<Result<_>>()?)
                }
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
