//! The blocks between an embedding and a head, and the buffers that they run on.

use warpline_kernels::Input::{Normed, Plain};
use warpline_kernels::Output::Sums;
use warpline_kernels::{self as kernels, Backend, Limits};

use crate::blocks::{Block, Needs, Pass};
use crate::layout::{LayerGroup, Layout};
use crate::loader::Loader;
use crate::spec::Spec;
use crate::{Result, Shard};

pub(crate) struct Layers<B: Backend> {
    /// Through which the first block reads the stream.
    pub first_norm: Option<B::Norm>,
    blocks: Vec<Block<B>>,
    ropes: Vec<B::Rope>,
    pub groups: Vec<LayerGroup>,
    pub needs: Needs,
    shard: Shard,
    hidden: usize,
    vocabulary: usize,
}

/// The buffers of a forward pass.
pub struct Scratch<B: Backend> {
    pub(crate) partial: B::Sums,
    pub(crate) stream: B::Stream,
    /// The stream of the picks alone, unless a drafter may read every token's.
    narrowed: Option<B::Stream>,
    side: Option<B::Stream>,
    buffers: Vec<B::Buffer>,
    pub(crate) sums: Vec<B::Sums>,
    /// The final state of each pick.
    pub(crate) picks: B::Buffer,
    /// This rank's columns of the logits, if there are other ranks.
    logit_share: Option<B::Sums>,
    logits: B::Sums,
}

impl<B: Backend> Scratch<B> {
    /// A row for each pick of the last forward pass, over the whole vocabulary.
    pub fn logits(&self) -> &B::Sums {
        &self.logits
    }
}

/// A cache for each group of layers, and the states of each recurrent one.
pub(crate) type Kept<'a, B> = (&'a mut [<B as Backend>::Kv], &'a mut [<B as Backend>::Sums]);

/// What may be read of the last block's results.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Read {
    Picks,
    /// Every token's, unless the stream is narrowed.
    Stream,
}

/// Which stream of the [`Scratch`] the blocks ended on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Left {
    Stream,
    Narrowed,
}

impl<B: Backend> Layers<B> {
    /// `needs` are those of whatever runs before them.
    pub fn load(loader: &mut Loader<B>, spec: &Spec, mut needs: Needs) -> Result<Self> {
        let Layout { groups, places } = Layout::new(spec, loader.shard, loader.context_tokens)?;
        let mut places = places.into_iter();
        let nexts = spec.blocks[1..].iter().map(|block| block.pre.as_ref()).chain([Some(&spec.final_norm)]);
        let load = |(block, next)| Block::load(loader, &mut needs, &mut places, block, next);
        Ok(Self {
            blocks: spec.blocks.iter().zip(nexts).map(load).collect::<Result<_>>()?,
            first_norm: spec.blocks[0].pre.as_ref().map(|norm| loader.norm(norm)).transpose()?,
            ropes: loader.ropes.drain(..).map(|(_, rope)| rope).collect(),
            groups,
            needs,
            shard: loader.shard,
            hidden: spec.hidden,
            vocabulary: spec.vocabulary,
        })
    }

    /// Runs the blocks on the stream that `start` makes. Those after the last that keeps anything run for the picks alone
    /// where they can. In a step without picks they run only if the whole stream may be `read`.
    pub fn run(
        &self,
        b: &mut B,
        step: &B::Step,
        (caches, states): Kept<B>,
        s: &mut Scratch<B>,
        read: Read,
        start: impl FnOnce(&mut Pass<B>) -> kernels::Result<()>,
    ) -> kernels::Result<Left> {
        let Scratch { partial, stream, narrowed, side, buffers, sums, .. } = s;
        let (ropes, side, ranks) = (&self.ropes, side.as_mut(), self.shard.ranks);
        let mut pass =
            Pass { b, step, caches, states, ropes, stream, side, in_sum: false, partial, buffers, sums, ranks };
        start(&mut pass)?;
        let (keeping, last) =
            self.blocks.split_at(self.blocks.iter().rposition(Block::may_keep).map_or(0, |at| at + 1));
        keeping.iter().try_for_each(|block| block.forward(&mut pass))?;

        let (norm, mut left) = (keeping.last().map_or(&self.first_norm, |block| &block.next), Left::Stream);
        if let Some(narrowed) = narrowed
            && pass.b.keep_picks(step, pass.stream, norm.as_ref(), narrowed)?
        {
            (pass.stream, left) = (narrowed, Left::Narrowed);
        }
        if pass.b.may_have_picks(step) || read == Read::Stream && left == Left::Stream {
            last.iter().try_for_each(|block| block.forward(&mut pass))?;
        }
        Ok(left)
    }

    /// Leaves the logits of the step's picks in `s`, from what [`Self::run`] has `left` there.
    pub fn logits(
        &self,
        b: &mut B,
        step: &B::Step,
        left: Left,
        head: &B::Matrix,
        cap: Option<f32>,
        s: &mut Scratch<B>,
    ) -> kernels::Result<()> {
        let Scratch { stream, narrowed, picks, logit_share, logits, .. } = s;
        let input = match narrowed {
            Some(narrowed) if left == Left::Narrowed => Normed(narrowed),
            _ => {
                b.select_picks(step, stream, self.final_norm(), picks)?;
                Plain(picks)
            }
        };
        b.linear(input, head, Sums(logit_share.as_mut().unwrap_or(logits)))?;
        logit_share.iter().try_for_each(|share| b.all_gather(share, logits))?;
        cap.map_or(Ok(()), |cap| b.cap_logits(logits, cap))
    }

    pub fn final_norm(&self) -> &B::Norm {
        self.blocks.last().and_then(|block| block.next.as_ref()).expect("a model ends in a norm")
    }

    /// The first of the tokens whose rows of the tables this rank has.
    pub fn first_token(&self) -> usize {
        self.shard.rank * self.logit_share()
    }

    pub fn scratch(&self, b: &mut B, &Limits { tokens, picks, drafts, .. }: &Limits) -> Result<Scratch<B>> {
        Ok(Scratch {
            partial: b.new_sums(tokens, self.hidden)?,
            stream: b.new_stream(tokens, self.hidden)?,
            narrowed: (!drafts).then(|| b.new_stream(picks, self.hidden)).transpose()?,
            side: self.needs.side.then(|| b.new_stream(tokens, self.hidden)).transpose()?,
            buffers: self.needs.new_buffers(b, tokens)?,
            sums: self.needs.new_sums(b, tokens)?,
            picks: b.new_buffer(picks, self.hidden)?,
            logit_share: (self.shard.ranks > 1).then(|| b.new_sums(picks, self.logit_share())).transpose()?,
            logits: b.new_sums(picks, self.vocabulary)?,
        })
    }

    fn logit_share(&self) -> usize {
        self.vocabulary.div_ceil(self.shard.ranks)
    }
}
