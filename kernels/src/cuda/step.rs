//! A batch as tables on the device.
//!
//! The tables are one array of 32-bit words: each cache group's rows, the row of each pick, the sampler's picks,
//! each group's splits, and the short runs of recurrent layers; then what varies in length, such as page tables. So all that a step without tiles is
//! given the address of lies at an offset that depends on its [`StepShape`] alone, and one graph serves every batch of
//! a shape.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::arguments::{self, Run, Split, TokenRow};
use super::driver::{Address, Allocation, Graph, Pinned, Queue};
use super::kv::{Kv, check_heads};
use super::nccl::Communicator;
use super::runs::{Listed, RunTables};
use super::sampler::Sampler;
use super::tables::{GroupTables, Words, is_tasks};
use super::tiles::{Target, bucket, coarse_bucket};
use crate::numerics::noise_seed;
use crate::{CacheGroup, Cut, Limits, MOST_DRAFTS, Result, Sequence, Token, Work};

/// All that a forward pass's launches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StepShape {
    pub tokens: usize,
    pub picks: usize,
    /// Tokens that are attended one by one.
    pub tasks: usize,
    /// Whether there are other tokens, which are attended in tiles.
    pub tiled: bool,
    /// Whether every sequence has one token, so that attention can store its keys and values itself.
    pub fused: bool,
}

impl StepShape {
    /// The shape that a step of `tokens` tokens, each a task with a pick, is padded to.
    pub fn padded(tokens: usize, fused: bool, limits: &Limits) -> Self {
        let padded = bucket(tokens).min(limits.picks);
        Self { tokens: padded, picks: padded, tasks: padded, tiled: false, fused }
    }

    /// The same for a step that follows the main one's runs, and has a pick for some of them.
    pub fn following(tokens: usize, picks: usize, fused: bool, limits: &Limits) -> Self {
        let (tokens, picks) = (coarse_bucket(tokens).min(limits.tokens), coarse_bucket(picks).min(limits.picks));
        Self { tokens, picks, tasks: tokens, tiled: false, fused: fused && (picks == 0 || picks == tokens) }
    }
}

/// A pass, recorded at each shape that gets a graph.
#[derive(Default)]
pub struct Recordings {
    /// First: graphs must be destroyed before the communicator that they use.
    pub graphs: HashMap<StepShape, Graph>,
    /// What the graphs name of the backend's own.
    pub _held: (Vec<Rc<Allocation>>, Option<Rc<Communicator>>),
    /// What [`Step::capacities`] gave.
    pub capacities: Vec<usize>,
    /// How often the backend had replaced its cache.
    pub epoch: u64,
}

pub struct Step {
    pub(super) recordings: Recordings,
    pub(super) limits: Limits,
    pub(super) shape: StepShape,
    pub(super) groups: Vec<GroupTables>,
    runs: Option<RunTables>,
    pub(super) pick_rows_at: usize,
    pub(super) picks_at: usize,
    tables: Allocation,
    /// The tokens of the latest picks, which a main step shares with those that draft.
    pub(super) picked: Rc<Allocation>,
    pub(super) first_pick: usize,
    /// Whether its shapes are [`StepShape::following`].
    pub(super) follows: bool,
    /// None unless a draft is being verified.
    pub(super) cuts: Listed,
    pub(super) sampler: Sampler,
    /// The tables in host memory: this step's, and those of the step before, which may not have been copied yet.
    staged: [Pinned; 2],
    /// Each sequence's positions, and whether its tokens are tasks.
    spans: Vec<(Range<usize>, bool)>,
}

impl Step {
    pub(super) fn new(
        queue: &Queue,
        target: &Target,
        limits: &Limits,
        windows: &[CacheGroup],
        recurrent: bool,
        main: Option<&Self>,
    ) -> Result<Self> {
        let groups = [&[CacheGroup::new(limits.heads, None)], windows].concat();
        groups.iter().try_for_each(|group| check_heads(group.heads))?;
        let groups: Vec<_> = groups.into_iter().map(GroupTables::new).collect();
        let bytes = groups.iter().map(|group| group.most_bytes(target, limits)).sum::<usize>()
            + limits.picks * (4 + size_of::<arguments::Pick>() + size_of::<arguments::Cut>())
            + RunTables::most_bytes(limits);
        Ok(Self {
            recordings: Recordings::default(),
            limits: *limits,
            shape: StepShape::default(),
            groups,
            runs: recurrent.then(RunTables::default),
            pick_rows_at: 0,
            picks_at: 0,
            tables: queue.allocate(bytes)?,
            picked: match main {
                Some(main) => main.picked.clone(),
                None => Rc::new(queue.allocate(4 * (1 + MOST_DRAFTS) * limits.picks)?),
            },
            first_pick: 0,
            follows: main.is_some() && limits.drafts,
            cuts: Listed::default(),
            sampler: Sampler::new(queue, limits)?,
            staged: [Pinned::new(bytes)?, Pinned::new(bytes)?],
            spans: Vec::new(),
        })
    }

    pub(super) fn address(&self, word: usize) -> Address {
        self.tables.address + 4 * word as u64
    }

    /// A group's tables. Asserts that its pages are those of `kv`.
    pub(super) fn group_on(&self, group: usize, kv: &Kv) -> &GroupTables {
        let tables = &self.groups[group];
        assert!(tables.page_limit <= kv.shape.pages && tables.group.heads == kv.shape.heads, "a step fits its cache");
        tables.cache_pages.set(kv.shape.pages);
        tables
    }

    /// The tables of the recurrent layers. Asserts that their slots are among `slots`.
    pub(super) fn runs_on(&self, slots: usize) -> &RunTables {
        let tables = self.runs.as_ref().filter(|tables| tables.slot_limit <= slots).expect("a step fits its states");
        tables.slots.set(slots);
        tables
    }

    /// The pages of each cache, and the slots of the states, that the step last ran on.
    pub(super) fn capacities(&self) -> Vec<usize> {
        self.groups
            .iter()
            .map(|tables| tables.cache_pages.get())
            .chain(self.runs.iter().map(|runs| runs.slots.get()))
            .collect()
    }

    /// Whether all that the batch names is within such capacities.
    pub(super) fn fits(&self, capacities: &[usize]) -> bool {
        let limits =
            self.groups.iter().map(|tables| tables.page_limit).chain(self.runs.iter().map(|runs| runs.slot_limit));
        limits.zip(capacities).all(|(limit, &capacity)| limit <= capacity)
    }

    /// The positions of the sequences whose tokens are tasks, or of the others.
    pub(super) fn spans(&self, as_tasks: bool) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().filter(move |(_, tasks)| *tasks == as_tasks).map(|(span, _)| span.clone())
    }

    /// Takes a shape without any tables, for a pass that only plans.
    pub(super) fn pretend(&mut self, shape: StepShape) {
        self.shape = shape;
        self.groups.iter_mut().for_each(|group| group.tiles = shape.tiled.into());
        if let Some(runs) = &mut self.runs {
            (runs.short.count, runs.long.count, runs.chunks.count) = (1, 1, 1);
        }
    }

    /// Queues the upload of `work`.
    pub(super) fn load(&mut self, queue: &Queue, target: &Target, work: &Work) -> Result<()> {
        let batch = &work.batch;
        let (tokens, picks) = (batch.token_count(), batch.pick_count());
        assert!(tokens <= self.limits.tokens && picks <= self.limits.picks, "a batch is within the limits");
        for token in batch.sequences.iter().flat_map(|sequence| &sequence.tokens) {
            let (value, limit) = match *token {
                Token::Known(id) => (id, self.limits.vocabulary),
                Token::Picked(pick) => (pick, self.picked.bytes / 4),
            };
            assert!((value as usize) < limit, "{token:?} is within the limits");
        }
        let tasks = batch.sequences.iter().filter(|run| is_tasks(run, target)).map(|run| run.tokens.len()).sum();
        let fused = tokens == batch.sequences.len();
        let shape = if self.follows && tasks == tokens {
            StepShape::following(tokens, picks, fused, &self.limits)
        } else if picks == tokens && tasks == tokens {
            StepShape::padded(tokens, fused, &self.limits)
        } else {
            StepShape { tokens, picks, tasks, tiled: tasks < tokens, fused }
        };
        self.load_as(queue, target, work, shape)
    }

    /// The same with a given shape. Rows that the batch does not fill are padding, which touches no page.
    pub(super) fn load_as(&mut self, queue: &Queue, target: &Target, work: &Work, shape: StepShape) -> Result<()> {
        let Work { batch, states, drafting, .. } = work;
        assert!(4 * (drafting.first_pick + batch.pick_count()) <= self.picked.bytes, "every pick has a place");
        self.first_pick = drafting.first_pick;
        assert!(self.sampler.has_room(), "at most two steps are in flight, so the older staging is free");
        self.shape = shape;
        self.spans.clear();
        self.spans.extend(batch.sequences.iter().map(|run| (run.start..run.end(), is_tasks(run, target))));

        self.staged.swap(0, 1);
        let mut words = Words::new(self.staged[0].values());
        let split = |tables: &GroupTables| target.kv_split(tables.group.heads, shape.tasks);
        self.groups.iter_mut().for_each(|tables| tables.rows_at = words.reserve::<TokenRow>(shape.tokens));
        self.pick_rows_at = words.reserve::<i32>(shape.picks);
        self.picks_at = words.reserve::<arguments::Pick>(shape.picks);
        self.groups.iter_mut().for_each(|tables| tables.splits_at = words.reserve::<Split>(split(tables).capacity));
        if let Some(runs) = &mut self.runs {
            runs.short.count = shape.tasks.min(self.limits.sequences);
            runs.short.at = words.reserve::<Run>(runs.short.count);
            runs.write(&mut words, target, batch, states);
        }
        for (group, tables) in self.groups.iter_mut().enumerate() {
            tables.write_rows(&mut words, shape.tokens, batch, |sequence| work.pages(group, sequence));
            tables.write_attention(&mut words, target, &split(tables), batch);
        }

        self.sampler.begin(batch.pick_count());
        let mut end_row = 0;
        for sequence in &batch.sequences {
            end_row += sequence.tokens.len();
            let places = (end_row - sequence.picks.len()..).zip(sequence.first_picked()..);
            for ((row, position), pick) in places.zip(&sequence.picks) {
                let number = self.sampler.picks();
                words.table(self.pick_rows_at, shape.picks)[number] = row as i32;
                words.table(self.picks_at, shape.picks)[number] =
                    self.sampler.encode(pick, row, position + drafting.lead);
            }
        }
        let cuts = encode_cuts(work, self.picked.bytes / 4);
        self.cuts = Listed { at: words.push(&cuts), count: cuts.len() };
        let bytes = 4 * words.end;
        queue.write_pinned(&self.tables, &self.staged[0], bytes)
    }
}

/// The cuts as `accept` reads them, unless none has drafts. `places` picks can be named.
fn encode_cuts(Work { batch, drafting, .. }: &Work, places: usize) -> Vec<arguments::Cut> {
    if drafting.cuts.iter().all(|cut| cut.drafts.is_empty()) {
        return Vec::new();
    }
    assert_eq!(drafting.cuts.len(), batch.pick_count(), "each pick has a cut");
    let encode = |(sequence, Cut { first_pick, drafts }): (&Sequence, &Cut)| {
        let (moves, seed) = (sequence.tokens.len() == 1, noise_seed(sequence.picks[0].sampling.seed));
        let room = if moves { sequence.start } else { sequence.tokens.len() - 1 };
        let fits = drafts.len() <= room && first_pick + drafts.len() <= places;
        assert!(sequence.picks.len() == 1 && fits, "a cut fits its run");
        let mut cut = arguments::Cut {
            first_pick: *first_pick as i32,
            count: drafts.len() as i32,
            drafts: [0; MOST_DRAFTS],
            moves: moves.into(),
            seed: [seed as u32, (seed >> 32) as u32],
            position: (sequence.end() - 1 + drafting.lead) as i32,
        };
        cut.drafts[..drafts.len()].copy_from_slice(drafts);
        cut
    };
    batch.sequences.iter().filter(|sequence| !sequence.picks.is_empty()).zip(&drafting.cuts).map(encode).collect()
}
