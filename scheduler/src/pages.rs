//! Page accounting and the prefix cache.
//!
//! A page is free, in use by one or more sequences, or cached: unused but still findable by its tokens, until it is
//! evicted to make room.

use std::collections::{BTreeMap, HashMap};

/// Tokens in one page.
pub const PAGE_TOKENS: usize = 16;

/// A page of the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageId(pub u32);

/// Names the tokens from a sequence's start to the end of one of its pages.
///
/// Names are never used twice, so evicting a page leaves the pages after it unreachable but never wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Prefix {
    /// No tokens yet, under this salt. Every longer prefix descends from one of these.
    Empty(u128),
    Named(u64),
}

/// What a full page holds. Lookups compare the tokens themselves, so a hash collision cannot cause a hit.
pub(crate) type Key = (Prefix, [u32; PAGE_TOKENS]);

#[derive(Clone, Default)]
struct Page {
    users: u32,
    key: Option<Key>,
    /// When the last user left.
    released_at: u64,
}

pub(crate) struct Pages {
    pages: Vec<Page>,
    free: Vec<PageId>,
    /// Oldest release first.
    cached: BTreeMap<u64, PageId>,
    index: HashMap<Key, (PageId, Prefix)>,
    /// A logical clock that dates releases and names prefixes.
    clock: u64,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count],
            free: (0..count as u32).rev().map(PageId).collect(),
            cached: BTreeMap::new(),
            index: HashMap::new(),
            clock: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.cached.len()
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.available()
    }

    pub fn is_in_use(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].users > 0
    }

    /// Takes a free page, or else evicts the cached page that has been unused for longest.
    pub fn allocate(&mut self) -> PageId {
        let id = self.free.pop().or_else(|| Some(self.cached.pop_first()?.1)).expect("a page is available");
        let page = &mut self.pages[id.0 as usize];
        page.users = 1;
        if let Some(key) = page.key.take() {
            self.index.remove(&key);
        }
        id
    }

    /// The page that holds `key`, and the prefix that ends with it.
    pub fn find(&self, key: &Key) -> Option<(PageId, Prefix)> {
        self.index.get(key).copied()
    }

    /// Adds a user to a page that [`find`](Self::find) gave.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        if page.users == 0 {
            self.cached.remove(&page.released_at);
        }
        page.users += 1;
    }

    /// Lets others find page `id`, which holds `key`, and returns the prefix that ends with it.
    ///
    /// It replaces a page with the same content, so that a chain is as recent as its latest user.
    pub fn publish(&mut self, id: PageId, key: Key) -> Prefix {
        self.clock += 1;
        self.pages[id.0 as usize].key = Some(key);
        let (holder, longer) = self.index.entry(key).or_insert((id, Prefix::Named(self.clock)));
        let (replaced, longer) = (std::mem::replace(holder, id), *longer);
        if replaced != id {
            self.unlist(replaced);
        }
        longer
    }

    /// Makes page `id` unfindable, if it still holds `key`.
    pub fn forget(&mut self, id: PageId, key: &Key) {
        if self.pages[id.0 as usize].key.as_ref() == Some(key) {
            self.index.remove(key);
            self.unlist(id);
        }
    }

    fn unlist(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        page.key = None;
        if page.users == 0 {
            self.cached.remove(&page.released_at);
            self.free.push(id);
        }
    }

    /// Takes a user from each of a sequence's pages, last page first, so that prefixes outlive what follows them.
    pub fn release(&mut self, ids: &[PageId]) {
        for &id in ids.iter().rev() {
            let page = &mut self.pages[id.0 as usize];
            page.users -= 1;
            if page.users == 0 && page.key.is_some() {
                self.clock += 1;
                page.released_at = self.clock;
                self.cached.insert(self.clock, id);
            } else if page.users == 0 {
                self.free.push(id);
            }
        }
    }

    /// Panics unless each page is in exactly one state, with as many users as `held` names it.
    pub fn audit(&self, held: impl Iterator<Item = PageId>) {
        let mut users = vec![0; self.pages.len()];
        held.for_each(|id| users[id.0 as usize] += 1);
        let mut listings = vec![0; self.pages.len()];
        self.free.iter().chain(self.cached.values()).for_each(|id| listings[id.0 as usize] += 1);
        for (index, page) in self.pages.iter().enumerate() {
            assert_eq!(page.users, users[index], "page {index} counts its users");
            assert_eq!(listings[index], u32::from(page.users == 0), "page {index} is free, cached or in use");
            if let Some(key) = &page.key {
                assert_eq!(self.index[key].0, PageId(index as u32), "page {index} is found by its tokens");
            }
        }
        let has_key = |id: &PageId| self.pages[id.0 as usize].key.is_some();
        assert!(self.cached.values().all(has_key) && !self.free.iter().any(has_key), "only cached pages are findable");
        assert_eq!(self.index.len(), self.pages.iter().filter(|page| page.key.is_some()).count(), "no entry is stale");
    }
}
