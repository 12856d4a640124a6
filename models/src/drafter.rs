//! The passes that draft after a [`Program`]'s, by its MTP layer or by a smaller model.

use warpline_kernels::{self as kernels, Backend, CacheGroup, KvDtype, Limits, Picked, Work};

use crate::layers::Layers;
use crate::loader::{Loader, loaded_bytes};
use crate::mtp::{self, Mtp};
use crate::spec::HEAD;
use crate::{Decoder, Model, Program, Progress, Quantize, Result, Scheme, Scratch, Setup, blocks};

/// A head of so many weights is most of what a draft reads, so drafts go through a copy in four bits.
const LEAST_COARSE_HEAD: usize = 1 << 26;

/// What drafts for a model.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum DraftSource<'a> {
    /// This model's own MTP layer, which it [has](Model::has_mtp).
    Mtp(&'a Model),
    /// Another, with no recurrent layers and no larger vocabulary.
    Model(&'a Model),
}

impl DraftSource<'_> {
    /// About how much of a device's memory it takes beside a model that is loaded with `main`.
    pub fn weight_bytes(self, main: &Setup) -> usize {
        let (Self::Mtp(model) | Self::Model(model), Setup { shard, quantize, head, .. }) = (self, self.setup(main));
        let (spec, bytes) =
            (&model.settings.spec, |part, quantize| loaded_bytes(&model.settings, &model.source, &part, quantize));
        let head = head.map_or(0, |_| {
            bytes(shard.table(HEAD, spec.vocabulary, spec.hidden), Quantize { scheme: head, group_size: None })
        });
        head + match model.mtp().filter(|_| matches!(self, Self::Mtp(_))) {
            Some(mtp) => {
                blocks::parts(&mtp.spec, shard).chain(mtp::join_parts(mtp)).map(|part| bytes(part, quantize)).sum()
            }
            None => model.weight_bytes(shard, quantize),
        }
    }

    /// As the main model's, unless that would round it a second time.
    fn setup(self, main: &Setup) -> Setup {
        let (Self::Mtp(model) | Self::Model(model)) = self;
        let is_large = model.vocabulary() * model.settings.spec.hidden >= LEAST_COARSE_HEAD;
        Setup {
            quantize: model.check(main.quantize).map_or(Quantize::default(), |()| main.quantize),
            head: (is_large && model.has_plain_head()).then_some(Scheme::Int4),
            ..*main
        }
    }
}

enum Weights<B: Backend> {
    Mtp(Mtp<B>),
    Model(Decoder<B>),
}

impl<B: Backend> Weights<B> {
    fn layers(&self) -> &Layers<B> {
        match self {
            Self::Mtp(mtp) => &mtp.layers,
            Self::Model(decoder) => &decoder.layers,
        }
    }
}

/// What every pass runs on.
struct Shared<B: Backend> {
    caches: Vec<B::Kv>,
    scratch: Scratch<B>,
    weights: Weights<B>,
}

impl<B: Backend> Shared<B> {
    fn run(&mut self, b: &mut B, step: &B::Step, main: &Program<B>, pass: usize) -> kernels::Result<()> {
        let Self { caches, scratch, weights } = self;
        match weights {
            Weights::Mtp(mtp) => {
                mtp.run(b, step, (&main.decoder, (pass == 0).then_some(&main.scratch)), caches, scratch)
            }
            Weights::Model(decoder) => decoder.run(b, step, (caches, &mut []), scratch),
        }
    }
}

/// One rank's passes that draft, each with its own recordings. Its caches take the pages of the main model's first
/// group, so they are shared, evicted and preempted with those.
///
/// The first pass follows runs of the main step, and each later one has a token for each pick of the one before. An MTP
/// layer's first pass must have the very rows of the main step.
pub struct Drafter<B: Backend> {
    // Fields drop in order: recordings go before what they name.
    steps: Vec<B::Step>,
    shared: Shared<B>,
    /// The passes that were not yet collected.
    queued: usize,
    dtype: KvDtype,
}

impl<B: Backend> Drafter<B> {
    /// Loads the weights and compiles the kernels for so many `passes`. `limits` are those of the first.
    pub fn load(
        b: &mut B,
        (main, main_setup): (&Program<B>, &Setup),
        source: DraftSource,
        (limits, passes): (&Limits, usize),
        progress: &dyn Progress,
    ) -> Result<Self> {
        let setup = source.setup(main_setup);
        let weights = match source {
            DraftSource::Model(model) => Weights::Model(Decoder::load_for(b, model, &setup, progress)?),
            DraftSource::Mtp(model) => {
                progress.start("Loading the MTP layer", source.weight_bytes(main_setup) as u64);
                let mut loader = Loader::new(b, &model.settings, &model.source, &setup, progress);
                Weights::Mtp(Mtp::load(&mut loader, model, setup.head)?)
            }
        };
        let (layers, picks) = (weights.layers(), limits.picks);
        let first = Limits { heads: layers.groups[0].group.heads, drafts: true, ..*limits };
        let later = Limits { tokens: picks, sequences: picks, drafts: false, ..first };
        let windows: Vec<_> =
            layers.groups[1..].iter().map(|own| CacheGroup::new(own.group.heads, Some(usize::MAX))).collect();
        let step = |pass| b.new_draft_step(&main.step, if pass == 0 { &first } else { &later }, &windows);
        let steps = (0..passes).map(step).collect::<kernels::Result<_>>()?;
        let shared = Shared { caches: Vec::new(), scratch: layers.scratch(b, &first)?, weights };

        let mut drafter = Self { steps, shared, queued: 0, dtype: main.dtype };
        drafter.new_caches(b, 1)?;
        for (pass, step) in drafter.steps.iter_mut().enumerate().take(2) {
            b.prepare(step, |b, step| drafter.shared.run(b, step, main, pass))?;
        }
        drafter.shared.caches.clear();
        Ok(drafter)
    }

    /// The memory that it adds to each page.
    pub fn page_bytes(&self, b: &B) -> usize {
        self.shared.weights.layers().groups.iter().map(|layers| b.page_bytes(layers.shape(self.dtype, 0))).sum()
    }

    /// Allocates its caches and records the passes.
    pub fn allocate(&mut self, b: &mut B, main: &Program<B>, pages: usize) -> kernels::Result<()> {
        self.new_caches(b, pages)?;
        let mut steps = self.steps.iter_mut().enumerate();
        steps.try_for_each(|(pass, step)| b.record(step, |b, step| self.shared.run(b, step, main, pass)))
    }

    /// Queues passes, and their picks, after those of the main step. Those before must have been collected.
    pub fn draft(&mut self, b: &mut B, main: &Program<B>, passes: Vec<Work>) -> kernels::Result<()> {
        assert!(self.queued == 0 && passes.len() <= self.steps.len(), "each pass has a step of its own");
        self.queued = passes.len();
        for (pass, (step, mut work)) in self.steps.iter_mut().zip(passes).enumerate() {
            let pages = || work.batch.sequences.iter().map(|sequence| sequence.pages.clone()).collect();
            work.windows = self.shared.caches[1..].iter().map(|_| pages()).collect();
            b.load_work(step, &work)?;
            b.forward(step, |b, step| self.shared.run(b, step, main, pass))?;
            b.sample(step, self.shared.scratch.logits(), &self.shared.caches[0], &[])?;
        }
        Ok(())
    }

    /// Waits for the passes that are queued, and gives the picks of each.
    pub fn collect(&mut self, b: &mut B) -> kernels::Result<Vec<Vec<Picked>>> {
        self.steps[..std::mem::take(&mut self.queued)].iter_mut().map(|step| b.collect(step)).collect()
    }

    fn new_caches(&mut self, b: &mut B, pages: usize) -> kernels::Result<()> {
        let shapes = self.shared.weights.layers().groups.iter().map(|layers| layers.shape(self.dtype, pages));
        self.shared.caches = shapes.map(|shape| b.new_cache(shape)).collect::<kernels::Result<_>>()?;
        Ok(())
    }
}
