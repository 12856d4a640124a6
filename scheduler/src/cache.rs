//! The cache as groups of layers, each with its own pages, and what a sequence holds of each.
//!
//! The first group keeps every position, and names the prefixes. A windowed group keeps only the pages that a
//! sequence's next token sees. Those behind it go back as cached pages, found by the same keys as the first group's.
//! Recurrent layers keep [`States`] instead of pages.

use std::ops::Range;

use crate::pages::{Key, Pages, Prefix};
use crate::states::{HeldState, States};
use crate::{PAGE_TOKENS, PageId};

/// A group of layers in which a token sees only the latest positions.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Window {
    /// The positions that a token sees, its own included.
    pub tokens: usize,
    /// Pages in the group's cache.
    pub pages: usize,
}

impl Window {
    pub fn new(tokens: usize, pages: usize) -> Self {
        assert!(tokens > 0, "a token sees itself");
        Self { tokens, pages }
    }

    /// The most pages that one token sees.
    pub fn pages_seen(tokens: usize) -> usize {
        (tokens - 1).div_ceil(PAGE_TOKENS) + 1
    }
}

/// A sequence's pages in one group.
#[derive(Clone, Default)]
pub(crate) struct Held {
    /// How many of the sequence's pages come before these.
    first: usize,
    pub pages: Vec<PageId>,
}

impl Held {
    fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

/// All that a running sequence holds.
#[derive(Default)]
pub(crate) struct Holding {
    pub groups: Vec<Held>,
    pub state: Option<HeldState>,
}

/// A prefix that every group can supply.
pub(crate) struct Hit {
    pub tokens: usize,
    pub prefix: Prefix,
    /// The pages of each group, not yet shared.
    pub held: Vec<Held>,
    /// The recurrent state at its end.
    pub snapshot: Option<PageId>,
    /// The tokens that the first group alone could supply.
    known_tokens: usize,
}

pub(crate) struct Group {
    window: Option<usize>,
    pub pages: Pages,
}

impl Group {
    fn first_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    /// Where the pages end that a sequence must hold to go on with `ready`: all of them, or a window's worth.
    fn claim_end(&self, ready: &Range<usize>) -> usize {
        let all = ready.end.div_ceil(PAGE_TOKENS);
        self.window.map_or(all, |window| all.min(self.first_page(ready.start) + Window::pages_seen(window)))
    }

    /// The pages that a sequence lacks of its claim.
    pub fn short(&self, held: &Held, ready: &Range<usize>) -> usize {
        self.claim_end(ready).saturating_sub(held.end())
    }

    /// The available pages that a sequence would use up, starting from a hit.
    pub fn cost(&self, hit: &Held, ready: &Range<usize>) -> usize {
        self.short(hit, ready) + hit.pages.iter().filter(|&&page| !self.pages.is_in_use(page)).count()
    }

    /// The pages that a run of `positions` touches.
    pub fn seen<'a>(&self, held: &'a Held, positions: &Range<usize>) -> &'a [PageId] {
        &held.pages[self.first_page(positions.start) - held.first..positions.end.div_ceil(PAGE_TOKENS) - held.first]
    }

    fn grow(&mut self, held: &mut Held, end: usize) {
        while held.end() < end {
            held.pages.push(self.pages.allocate());
        }
    }
}

pub(crate) struct Cache {
    pub groups: Vec<Group>,
    pub states: Option<States>,
}

impl Cache {
    pub fn new(pages: usize, windows: &[Window], state_slots: usize) -> Self {
        let windows = windows.iter().map(|window| (Some(window.tokens), window.pages));
        let group = |(window, pages)| Group { window, pages: Pages::new(pages) };
        Self {
            groups: [(None, pages)].into_iter().chain(windows).map(group).collect(),
            states: (state_slots > 0).then(|| States::new(state_slots)),
        }
    }

    /// Whether a sequence of this length can run if it is alone.
    pub fn fits(&self, positions: usize) -> bool {
        self.groups.iter().all(|group| group.claim_end(&(0..positions)) <= group.pages.count())
    }

    /// The longest prefix of `tokens` that the first group has, and at whose end the others have a window or state.
    pub fn find(&self, salt: u128, tokens: &[u32]) -> Hit {
        let (mut keys, mut prefixes) = (Vec::<Key>::new(), vec![Prefix::Empty(salt)]);
        for &page_tokens in tokens.as_chunks().0 {
            let key = (prefixes[keys.len()], page_tokens);
            let Some((_, longer)) = self.groups[0].pages.find(&key) else { break };
            keys.push(key);
            prefixes.push(longer);
        }
        let seen = |group: &Group, count: usize| group.first_page(count * PAGE_TOKENS)..count;
        let snapshot = |count: usize| Some(self.states.as_ref()?.slots.find(&keys[count.checked_sub(1)?])?.0);
        let gap = |count: usize| {
            if self.states.is_some() && count > 0 && snapshot(count).is_none() {
                return Some(count - 1);
            }
            let gap_in = |group: &Group| seen(group, count).find(|&page| group.pages.find(&keys[page]).is_none());
            self.groups[1..].iter().find_map(gap_in)
        };
        let mut count = keys.len();
        while let Some(missing) = gap(count) {
            count = missing;
        }
        let held = |group: &Group| {
            let pages = keys[seen(group, count)].iter().filter_map(|key| Some(group.pages.find(key)?.0)).collect();
            Held { first: seen(group, count).start, pages }
        };
        Hit {
            tokens: count * PAGE_TOKENS,
            prefix: prefixes[count],
            held: self.groups.iter().map(held).collect(),
            snapshot: snapshot(count),
            known_tokens: keys.len() * PAGE_TOKENS,
        }
    }

    /// Shares what a hit found with a sequence, and gives it a slot for its state.
    pub fn hold(&mut self, hit: Hit, prompt_tokens: usize) -> Holding {
        for (group, held) in self.groups.iter_mut().zip(&hit.held) {
            held.pages.iter().for_each(|&page| group.pages.share(page));
        }
        let state =
            self.states.as_mut().map(|states| states.hold(hit.snapshot, hit.tokens, hit.known_tokens, prompt_tokens));
        Holding { groups: hit.held, state }
    }

    /// Takes what a sequence lacks to go on with `ready`. No group may be [short](Group::short) of it.
    pub fn claim(&mut self, held: &mut Holding, ready: &Range<usize>) {
        self.groups.iter_mut().zip(&mut held.groups).for_each(|(group, held)| group.grow(held, group.claim_end(ready)));
    }

    /// The positions that a sequence could hold if it took every available page.
    pub fn reach(&self, held: &Holding) -> usize {
        let ends = self.groups.iter().zip(&held.groups).map(|(group, held)| held.end() + group.pages.available());
        ends.min().unwrap_or(0) * PAGE_TOKENS
    }

    /// Takes pages until a sequence has those of `positions`, which are within its reach.
    pub fn grow(&mut self, held: &mut Holding, positions: usize) {
        self.groups
            .iter_mut()
            .zip(&mut held.groups)
            .for_each(|(group, held)| group.grow(held, positions.div_ceil(PAGE_TOKENS)));
    }

    /// The first group's pages for so many `positions` of a sequence, unless too few are available.
    pub fn reserve<'a>(&mut self, held: &'a mut Holding, positions: usize) -> Option<&'a [PageId]> {
        let (group, held, pages) = (&mut self.groups[0], &mut held.groups[0], positions.div_ceil(PAGE_TOKENS));
        (pages <= held.end() + group.pages.available()).then(|| {
            group.grow(held, pages);
            &held.pages[..pages]
        })
    }

    /// Lets others find a sequence's page number `page`, and returns the prefix that ends with it.
    pub fn publish(&mut self, held: &mut Holding, page: usize, key: Key) -> Prefix {
        for (group, held) in self.groups.iter_mut().zip(&held.groups).skip(1) {
            group.pages.publish(held.pages[page - held.first], key);
        }
        if let Some((states, state)) = self.states.as_mut().zip(held.state.as_mut()) {
            states.publish(state, (page + 1) * PAGE_TOKENS, key);
        }
        self.groups[0].pages.publish(held.groups[0].pages[page], key)
    }

    /// Gives back the pages that no token from `position` on sees, and the slots of a step that ran up to `end`.
    pub fn release_behind(&mut self, held: &mut Holding, position: usize, end: usize) {
        for (group, held) in self.groups.iter_mut().zip(&mut held.groups) {
            let behind = group.first_page(position) - held.first;
            group.pages.release(held.pages.drain(..behind).as_slice());
            held.first += behind;
        }
        if let Some((states, state)) = self.states.as_mut().zip(held.state.as_mut()) {
            states.release_behind(state, end);
        }
    }

    pub fn release(&mut self, held: &Holding) {
        self.groups.iter_mut().zip(&held.groups).for_each(|(group, held)| group.pages.release(&held.pages));
        if let Some((states, state)) = self.states.as_mut().zip(held.state.as_ref()) {
            states.release(state);
        }
    }

    /// Frees every page, and forgets what it held.
    pub fn clear(&mut self) {
        self.groups.iter_mut().for_each(|group| group.pages = Pages::new(group.pages.count()));
        self.states = self.states.as_ref().map(|states| States::new(states.slots.count()));
    }

    /// The pages of each group, then the slots of state.
    pub fn pools(&self) -> impl Iterator<Item = &Pages> {
        self.groups.iter().map(|group| &group.pages).chain(self.states.iter().map(|states| &states.slots))
    }

    /// Panics unless `holders` hold just what is in use.
    pub fn audit<'a>(&self, holders: impl Iterator<Item = &'a Holding> + Clone) {
        for (index, group) in self.groups.iter().enumerate() {
            group.pages.audit(holders.clone().flat_map(|held| &held.groups[index].pages).copied());
        }
        if let Some(states) = &self.states {
            states.slots.audit(holders.flat_map(|held| &held.state).flat_map(HeldState::slots));
        }
    }
}
