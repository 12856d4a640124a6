//! A batch as tables on the device.
//!
//! The tables are one array of 32-bit words: a `TokenRow` per token, the row of each pick, the attention tiles, the
//! sampler's `Pick`s, the splits of the attention tasks, and the page tables. All that the forward pass is given the
//! address of lies at an offset that depends on the [`StepShape`] alone, so one graph serves every batch of a shape.

use std::cmp::Reverse;
use std::ops::Range;

use super::attention::{QUERY_TILE_ROWS, check_heads};
use super::driver::{Address, Allocation, Pinned, Queue};
use super::sample::{PICK_WORDS, Sampler};
use super::tiles::{TOKEN_GRAIN, Target};
use crate::{Batch, Limits, PAGE_TOKENS, Result, Sequence, Token};

/// A run of at most this many tokens, such as a token and its drafts, is attended token by token.
pub const MOST_TASK_TOKENS: usize = 8;

/// The size of `Split` in `cuda/attention_split_kv.cu`.
const SPLIT_WORDS: usize = 3;

/// All that a forward pass's launches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub tokens: usize,
    pub picks: usize,
    /// Tokens that are attended one by one.
    pub tasks: usize,
    /// Tiles of the other tokens.
    pub tiles: usize,
    /// Whether every sequence has one token, so that attention can store its keys and values itself.
    pub fused: bool,
}

impl StepShape {
    /// The shape that a step of `tokens` tokens, each a task with a pick, is padded to.
    pub fn bucket(tokens: usize, fused: bool, limits: &Limits) -> Self {
        let padded =
            if tokens <= TOKEN_GRAIN { tokens.next_power_of_two() } else { tokens.next_multiple_of(TOKEN_GRAIN) };
        let padded = padded.min(limits.picks);
        Self { tokens: padded, picks: padded, tasks: padded, tiles: 0, fused }
    }

    fn pick_rows_at(self) -> usize {
        4 * self.tokens
    }

    fn tiles_at(self) -> usize {
        self.pick_rows_at() + self.picks
    }

    fn picks_at(self) -> usize {
        self.tiles_at() + 2 * self.tiles
    }

    fn splits_at(self) -> usize {
        self.picks_at() + PICK_WORDS * self.picks
    }
}

pub struct Step {
    pub(super) limits: Limits,
    pub(super) shape: StepShape,
    pub(super) tables: Allocation,
    /// The tokens of the last step's picks.
    pub(super) picked: Allocation,
    /// One more than the highest page that the batch names.
    pub(super) page_limit: usize,
    pub(super) sampler: Sampler,
    /// The tables in host memory: this step's, and those of the step before, which may not have been copied yet.
    staged: [Pinned; 2],
    /// Each sequence's positions, and whether its tokens are tasks.
    spans: Vec<(Range<usize>, bool)>,
}

impl Step {
    pub(super) fn new(queue: &Queue, target: &Target, limits: &Limits) -> Result<Self> {
        check_heads(limits.heads)?;
        let Limits { tokens, picks, sequences, context_tokens, .. } = *limits;
        let largest = StepShape { tokens, picks, tasks: tokens, tiles: tokens, fused: false };
        let splits = [1, tokens].map(|tasks| target.kv_split(limits.heads, tasks).capacity).iter().sum::<usize>();
        let bytes = 4 * (largest.splits_at() + SPLIT_WORDS * splits + sequences * context_tokens.div_ceil(PAGE_TOKENS));
        Ok(Self {
            limits: *limits,
            shape: StepShape::default(),
            tables: queue.allocate(bytes)?,
            picked: queue.allocate(4 * picks)?,
            page_limit: 0,
            sampler: Sampler::new(queue, limits)?,
            staged: [Pinned::new(bytes)?, Pinned::new(bytes)?],
            spans: Vec::new(),
        })
    }

    fn address(&self, word: usize) -> Address {
        self.tables.address + 4 * word as u64
    }

    pub(super) fn pick_rows(&self) -> Address {
        self.address(self.shape.pick_rows_at())
    }

    pub(super) fn splits(&self) -> Address {
        self.address(self.shape.splits_at())
    }

    pub(super) fn tiles(&self) -> Address {
        self.address(self.shape.tiles_at())
    }

    pub(super) fn picks(&self) -> Address {
        self.address(self.shape.picks_at())
    }

    /// The positions of the sequences whose tokens are tasks, or of the others.
    pub(super) fn spans(&self, as_tasks: bool) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().filter(move |(_, tasks)| *tasks == as_tasks).map(|(span, _)| span.clone())
    }

    /// Queues the upload of `batch`.
    pub(super) fn load(&mut self, queue: &Queue, target: &Target, batch: &Batch) -> Result<()> {
        let (tokens, picks) = (batch.token_count(), batch.pick_count());
        assert!(tokens <= self.limits.tokens && picks <= self.limits.picks, "a batch is within the limits");
        let mut shape = StepShape { tokens, picks, tasks: 0, tiles: 0, fused: tokens == batch.sequences.len() };
        for sequence in &batch.sequences {
            if is_tasks(sequence, target) {
                shape.tasks += sequence.tokens.len();
            } else {
                shape.tiles += sequence.tokens.len().div_ceil(self.tile_tokens());
            }
        }
        if picks == tokens && shape.tasks == tokens {
            shape = StepShape::bucket(tokens, shape.fused, &self.limits);
        }
        self.load_as(queue, target, batch, shape)
    }

    fn tile_tokens(&self) -> usize {
        QUERY_TILE_ROWS / (self.limits.heads.query / self.limits.heads.kv)
    }

    /// The same with a given shape. Rows that the batch does not fill are padding, which touches no page.
    pub(super) fn load_as(&mut self, queue: &Queue, target: &Target, batch: &Batch, shape: StepShape) -> Result<()> {
        assert!(self.sampler.has_room(), "at most two steps are in flight, so the older staging is free");
        self.shape = shape;
        self.spans.clear();
        self.spans.extend(
            batch.sequences.iter().map(|sequence| (sequence.start..sequence.end(), is_tasks(sequence, target))),
        );
        let (heads, tile_tokens) = (self.limits.heads, self.tile_tokens());
        let split = target.kv_split(heads, shape.tasks);
        let pages_to = |position: usize| position / PAGE_TOKENS + 1;
        let task_pages = self.spans(true).flatten().map(pages_to).sum::<usize>();

        self.staged.swap(0, 1);
        let words = self.staged[0].values::<i32>();
        let mut pages_at = shape.splits_at() + SPLIT_WORDS * split.capacity;
        words[..pages_at].fill(0);
        (0..shape.tokens).for_each(|row| words[4 * row + 1] = -1);
        let (mut row, mut pick) = (0, 0);
        let (mut tasks, mut tiles) = (Vec::with_capacity(shape.tasks), Vec::with_capacity(shape.tiles));
        self.sampler.begin(batch.pick_count());
        self.page_limit = 0;
        for sequence in &batch.sequences {
            let pages = &sequence.pages[..pages_to(sequence.end() - 1)];
            words[pages_at..][..pages.len()].copy_from_slice(bytemuck::cast_slice(pages));
            self.page_limit = self.page_limit.max(pages.iter().max().map_or(0, |&page| page as usize + 1));
            for (position, token) in (sequence.start..).zip(&sequence.tokens) {
                let token = match *token {
                    Token::Known(id) if (id as usize) < self.limits.vocabulary => id as i32,
                    Token::Picked(pick) if (pick as usize) < self.limits.picks => !(pick as i32),
                    _ => panic!("{token:?} is within the limits"),
                };
                let page = pages[position / PAGE_TOKENS] as i32;
                words[4 * row..][..4].copy_from_slice(&[token, position as i32, pages_at as i32, page]);
                if is_tasks(sequence, target) {
                    tasks.push((position, [row as i32, split.splits(pages_to(position), task_pages) as i32]));
                } else if (position - sequence.start).is_multiple_of(tile_tokens) {
                    tiles.push((position, [row as i32, tile_tokens.min(sequence.end() - position) as i32]));
                }
                if let Some(index) = position.checked_sub(sequence.first_picked()) {
                    words[shape.pick_rows_at() + pick] = row as i32;
                    let encoded = self.sampler.encode(&sequence.picks[index], row, position);
                    words[shape.picks_at() + pick * PICK_WORDS..][..PICK_WORDS].copy_from_slice(&encoded);
                    pick += 1;
                }
                row += 1;
            }
            pages_at += pages.len();
        }
        // Longest first, so that a launch ends on its shortest blocks.
        tasks.sort_unstable_by_key(|&(position, [_, splits])| Reverse(position / splits as usize));
        tiles.sort_unstable_by_key(|&(position, _)| Reverse(position));
        let splits =
            tasks.iter().flat_map(|&(_, [row, splits])| (0..splits).flat_map(move |split| [row, split, splits]));
        let splits: Vec<i32> = splits.collect();
        assert!(splits.len() <= SPLIT_WORDS * split.capacity, "the splits fit their launch");
        words[shape.splits_at()..][..splits.len()].copy_from_slice(&splits);
        words[shape.tiles_at()..]
            .iter_mut()
            .zip(tiles.iter().flat_map(|(_, tile)| tile))
            .for_each(|(to, &word)| *to = word);
        queue.write_pinned(&self.tables, &self.staged[0], 4 * pages_at)
    }
}

/// Only the split kernel sums a token's attention in an order that no chunking changes.
fn is_tasks(sequence: &Sequence, target: &Target) -> bool {
    target.deterministic || sequence.tokens.len() <= MOST_TASK_TOKENS
}
