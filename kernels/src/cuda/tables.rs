//! The tables that tell the kernels of one cache group where each token's pages are, and who attends to them.

use std::cell::Cell;
use std::cmp::Reverse;

use bytemuck::Pod;

use super::arguments::{Split, TileEntry, TokenRow};
use super::tiles::{KvSplit, Target, query_tile_rows};
use crate::{Batch, CacheGroup, Limits, MOST_DRAFTS, PAGE_TOKENS, Sequence, Token};

/// A run of at most this many tokens, such as a token and its drafts, is attended token by token.
pub const MOST_TASK_TOKENS: usize = 1 + MOST_DRAFTS;

/// Only the split kernel sums a token's attention in an order that no chunking changes.
pub fn is_tasks(sequence: &Sequence, target: &Target) -> bool {
    target.deterministic || sequence.tokens.len() <= MOST_TASK_TOKENS
}

/// Tables one after the other, in 32-bit words.
pub struct Words<'a> {
    all: &'a mut [i32],
    pub end: usize,
}

impl<'a> Words<'a> {
    pub fn new(all: &'a mut [i32]) -> Self {
        Self { all, end: 0 }
    }

    /// Adds a table of `count` entries of zeros, and says where it is.
    pub fn reserve<T>(&mut self, count: usize) -> usize {
        let at = self.end;
        self.end += count * size_of::<T>() / 4;
        self.all[at..self.end].fill(0);
        at
    }

    pub fn table<T: Pod>(&mut self, at: usize, count: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.all[at..][..count * size_of::<T>() / 4])
    }

    pub fn push<T: Pod>(&mut self, entries: &[T]) -> usize {
        let at = self.reserve::<T>(entries.len());
        self.table(at, entries.len()).copy_from_slice(entries);
        at
    }
}

/// Where a group's tables are in the loaded step.
pub struct GroupTables {
    pub group: CacheGroup,
    pub rows_at: usize,
    pub splits_at: usize,
    pub tiles_at: usize,
    pub tiles: usize,
    /// One more than the highest page that the batch names.
    pub page_limit: usize,
    /// The pages of the cache that the group last ran on.
    pub cache_pages: Cell<usize>,
}

impl GroupTables {
    pub fn new(group: CacheGroup) -> Self {
        Self { group, rows_at: 0, splits_at: 0, tiles_at: 0, tiles: 0, page_limit: 0, cache_pages: Cell::new(0) }
    }

    /// The most bytes that its tables take.
    pub fn most_bytes(&self, target: &Target, limits: &Limits) -> usize {
        let splits = target.kv_split(self.group.heads, limits.tokens).capacity;
        let pages = limits.sequences * limits.context_tokens.div_ceil(PAGE_TOKENS);
        limits.tokens * (size_of::<TokenRow>() + size_of::<TileEntry>()) + splits * size_of::<Split>() + 4 * pages
    }

    /// Adds each sequence's pages, and fills the `rows` rows that were reserved.
    pub fn write_rows<'a>(
        &mut self,
        words: &mut Words,
        rows: usize,
        batch: &Batch,
        pages_of: impl Fn(usize) -> &'a [u32],
    ) {
        words.table(self.rows_at, rows).fill(TokenRow { position: -1, ..TokenRow::default() });
        self.page_limit = 0;
        let mut row = 0;
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let first_page = self.group.first_page(sequence.start);
            let pages = &pages_of(index)[..sequence.end().div_ceil(PAGE_TOKENS) - first_page];
            let page_zero_at = words.push(pages) as i32 - first_page as i32;
            self.page_limit = self.page_limit.max(pages.iter().max().map_or(0, |&page| page as usize + 1));
            for (position, token) in (sequence.start..).zip(&sequence.tokens) {
                let token = match *token {
                    Token::Known(id) => id as i32,
                    Token::Picked(pick) => !(pick as i32),
                };
                let page = pages[position / PAGE_TOKENS - first_page] as i32;
                words.table(self.rows_at, rows)[row] =
                    TokenRow { token, position: position as i32, pages: page_zero_at, page };
                row += 1;
            }
        }
    }

    /// Fills the splits that were reserved, and adds the tiles. Both are listed longest first, so that a launch ends on
    /// its shortest blocks.
    pub fn write_attention(&mut self, words: &mut Words, target: &Target, split: &KvSplit, batch: &Batch) {
        let group = self.group;
        let tile_tokens = query_tile_rows(group.heads) / (group.heads.query / group.heads.kv);
        let (mut tasks, mut tiles, mut first_row) = (Vec::new(), Vec::new(), 0);
        for sequence in &batch.sequences {
            let rows = (first_row..).zip(sequence.start..sequence.end());
            if is_tasks(sequence, target) {
                tasks
                    .extend(rows.map(|(row, position)| (row, position / PAGE_TOKENS + 1 - group.first_page(position))));
            } else {
                tiles.extend(rows.step_by(tile_tokens).map(|(first_row, position)| {
                    (position, TileEntry { first_row, tokens: tile_tokens.min(sequence.end() - position) as i32 })
                }));
            }
            first_row += sequence.tokens.len() as i32;
        }

        let all_pages = tasks.iter().map(|&(_, pages)| pages).sum();
        let mut tasks: Vec<_> =
            tasks.into_iter().map(|(row, pages)| (row, pages, split.splits(pages, all_pages))).collect();
        tasks.sort_unstable_by_key(|&(_, pages, splits)| Reverse(pages * PAGE_TOKENS / splits));
        let mut slots = words.table(self.splits_at, split.capacity).iter_mut();
        for (row, _, count) in tasks {
            for index in 0..count as i32 {
                *slots.next().expect("the splits fit their launch") = Split { row, index, count: count as i32 };
            }
        }
        tiles.sort_unstable_by_key(|&(position, _)| Reverse(position));
        self.tiles = tiles.len();
        self.tiles_at = words.push(&tiles.into_iter().map(|(_, tile)| tile).collect::<Vec<_>>());
    }
}
