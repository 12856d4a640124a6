//! A model's own layer for drafting: from its state at one token and the embedding of the next, the token after.

use warpline_kernels::Input::Normed;
use warpline_kernels::Output::Sums;
use warpline_kernels::{self as kernels, Addend, Backend, Update};

use crate::blocks::Needs;
use crate::layers::{Layers, Read};
use crate::loader::Loader;
use crate::shard::Rectangle;
use crate::{Decoder, Model, Result, Scheme, Scratch, spec};

pub(crate) struct Mtp<B: Backend> {
    /// Of the embedding and of the state, and their halves of the joining matrix. Each rank has all of that.
    norms: [B::Norm; 2],
    join: [B::Matrix; 2],
    joined: usize,
    pub layers: Layers<B>,
    /// A coarser copy of the model's.
    head: Option<B::Matrix>,
}

pub(crate) fn join_parts(mtp: &spec::Mtp) -> [Rectangle; 2] {
    let hidden = mtp.spec.hidden;
    [0..hidden, hidden..2 * hidden].map(|columns| Rectangle { columns, ..Rectangle::whole(&mtp.join) })
}

impl<B: Backend> Mtp<B> {
    /// Goes on from the states that the model has left in `main_scratch`, or without it from those of its own last picks.
    pub fn run(
        &self,
        b: &mut B,
        step: &B::Step,
        (main, main_scratch): (&Decoder<B>, Option<&Scratch<B>>),
        caches: &mut [B::Kv],
        s: &mut Scratch<B>,
    ) -> kernels::Result<()> {
        let mut update = Update::starting(1.0, Some(&self.norms[1]));
        update.norm = main_scratch.map(|_| main.layers.final_norm());
        let states =
            main_scratch.map_or(Addend::LeftBuffer(step, &s.picks), |left| Addend::LeftStream(step, &left.stream));
        b.update_stream(states, update, &mut s.stream)?;
        b.linear(Normed(&s.stream), &self.join[1], Sums(&mut s.sums[self.joined]))?;

        // While drafting rests, the layer only stores its keys and values.
        let left = self.layers.run(b, step, (caches, &mut []), s, Read::Picks, |pass| {
            main.embed(pass)?;
            main.start(pass, Some(&self.norms[0]))?;
            pass.b.linear(Normed(pass.stream), &self.join[0], Sums(pass.partial))?;
            pass.b.update_stream(Addend::Sums(pass.partial), Update::starting(1.0, None), pass.stream)?;
            let update = Update::adding(None, 1.0, self.layers.first_norm.as_ref());
            pass.b.update_stream(Addend::Sums(&pass.sums[self.joined]), update, pass.stream)
        })?;
        self.layers.logits(b, step, left, self.head.as_ref().unwrap_or(main.head()), None, s)
    }

    pub fn load(loader: &mut Loader<B>, model: &Model, head: Option<Scheme>) -> Result<Self> {
        let (mtp, (embedding, own_head)) = (model.mtp().expect("the model has an MTP layer"), model.tables());
        let ([of_embedding, of_state], mut needs) = (join_parts(mtp), Needs::default());
        let copy = head.map(|_| loader.table_in(own_head.unwrap_or(embedding), mtp.spec.hidden, head));
        Ok(Self {
            head: copy.transpose()?,
            norms: [loader.norm(&mtp.norms[0])?, loader.norm(&mtp.norms[1])?],
            join: [loader.matrix(&[of_embedding])?, loader.matrix(&[of_state])?],
            joined: needs.sums("joined", mtp.spec.hidden),
            layers: Layers::load(loader, &mtp.spec, needs)?,
        })
    }
}
