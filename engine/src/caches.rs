//! The KV cache that was allocated, over all ranks.

use std::ops::Range;

use warpline_kernels::{PAGE_TOKENS, StateRun};
use warpline_scheduler::Window;

#[derive(Clone, Debug, Default)]
pub(crate) struct Caches {
    /// Of the group that keeps every position.
    pub pages: usize,
    /// Whether that group holds only the tokens themselves, since every layer has a window.
    pub only_windows: bool,
    pub windows: Vec<Window>,
    /// For recurrent states and their snapshots; none if the model has no such layers.
    pub slots: usize,
    /// Of the matrices in one slot.
    pub state_bytes: usize,
    /// The decoded tokens that wait, each time, for a state to be written with the next.
    pub deferred_tokens: usize,
    /// The keys and values that are stored for one token.
    pub token_bytes: usize,
    /// For each kind of layer, its window and the bytes that all such layers read of one token.
    pub reads: Vec<(Option<usize>, usize)>,
}

impl Caches {
    /// The share in use of the fullest group, given the pages in use of each group and then the slots.
    pub fn usage(&self, in_use: impl Iterator<Item = usize>) -> f64 {
        let sizes = [self.pages].into_iter().chain(self.windows.iter().map(|window| window.pages)).chain([self.slots]);
        in_use.zip(sizes).map(|(used, size)| used as f64 / size as f64).fold(0.0, f64::max)
    }

    /// What a step must move for these positions of one sequence. Its state is read, and now and then written.
    pub fn bytes_read(&self, positions: Range<usize>) -> usize {
        let first_seen =
            |window: Option<usize>| window.map_or(0, |window| (positions.start + 1).saturating_sub(window));
        self.reads.iter().map(|&(window, bytes)| (positions.end - first_seen(window)) * bytes).sum::<usize>()
            + self.state_bytes
            + self.state_bytes / (1 + self.deferred_tokens)
    }

    /// Whether so many sequences of this length can decode at once.
    pub fn hold(&self, sequences: usize, tokens: usize) -> bool {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let fits = |each: usize, all: usize| sequences.saturating_mul(each) <= all;
        fits(pages, self.pages)
            && self.windows.iter().all(|window| fits(pages.min(Window::pages_seen(window.tokens)), window.pages))
    }

    /// States for a step that adds `positions` to each of `sequences`, each in a slot of its own.
    pub fn any_states(&self, sequences: usize, positions: Range<usize>) -> Vec<StateRun> {
        let slots = 0..sequences.min(self.slots) as u32;
        slots.map(|slot| StateRun::new((positions.start > 0).then_some(slot), slot)).collect()
    }

    /// Pages for a step that adds `positions` to each of `sequences`, as [`Work`](warpline_kernels::Work) lists them
    /// for the windows. Where they are too few, sequences share them.
    pub fn any_window_pages(&self, sequences: usize, positions: Range<usize>) -> Vec<Vec<Vec<u32>>> {
        let of_window = |window: &Window| {
            let count =
                positions.end.div_ceil(PAGE_TOKENS) - (positions.start + 1).saturating_sub(window.tokens) / PAGE_TOKENS;
            let pages =
                |sequence: usize| (sequence * count..).take(count).map(|page| (page % window.pages) as u32).collect();
            (0..sequences).map(pages).collect()
        };
        self.windows.iter().map(of_window).collect()
    }
}
