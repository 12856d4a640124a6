//! Telling on the caller's thread whether a reply would have to wait, and keeping too many from waiting.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Replies, and the pages that they hold.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub replies: usize,
    pub pages: usize,
}

/// What can run at once, and how many more replies may wait.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub running: Load,
    pub waiting: usize,
}

/// Why replies were not taken.
pub(crate) enum Refusal {
    /// Others are in their way.
    Full,
    /// An idle engine would take only this many of them.
    TooMany(usize),
}

#[derive(Default)]
pub(crate) struct Queue(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    next_key: u64,
    /// Replies submitted and not yet ended.
    live: usize,
    running: Load,
    /// Whether the latest step left some reply waiting.
    is_blocked: bool,
    /// The pages of each reply that had room when it came, and has not started yet.
    starting: HashMap<u64, usize>,
}

impl Queue {
    pub fn live(&self) -> usize {
        lock(&self.0).live
    }

    pub fn update(&self, running: Load, is_blocked: bool, started: &[u64]) {
        let mut state = lock(&self.0);
        (state.running, state.is_blocked) = (running, is_blocked);
        for key in started {
            state.starting.remove(key);
        }
    }

    /// Takes all of some replies or none. Each needs this many `pages` to start.
    pub fn join(&self, pages: &[usize], room: Room) -> Result<Vec<Ticket>, Refusal> {
        let most = fitting(pages, Load::default(), room.running).saturating_add(room.waiting);
        if pages.len() > most {
            return Err(Refusal::TooMany(most));
        }
        let mut state = lock(&self.0);
        let taken = state.taken();
        // While one waits, no other is sure to start.
        let waiting = state.live - taken.replies;
        let starting = if waiting == 0 { fitting(pages, taken, room.running) } else { 0 };
        if waiting + pages.len() - starting > room.waiting {
            return Err(Refusal::Full);
        }
        let keys = state.next_key..state.next_key + pages.len() as u64;
        (state.next_key, state.live) = (keys.end, state.live + pages.len());
        state.starting.extend(keys.clone().zip(pages.iter().copied()).take(starting));
        Ok(keys.map(|key| Ticket { key, queue: self.0.clone() }).collect())
    }
}

impl State {
    /// What runs, or will from the next step on. The step loop's figures may still count replies that have ended.
    fn taken(&self) -> Load {
        let replies = self.running.replies.min(self.live - self.starting.len());
        let pages = if replies == 0 { 0 } else { self.running.pages };
        if self.is_blocked && replies > 0 {
            return Load { replies, pages };
        }
        Load { replies: replies + self.starting.len(), pages: pages + self.starting.values().sum::<usize>() }
    }
}

/// How many of some replies, from the first on, fit beside what is `taken`.
fn fitting(pages: &[usize], taken: Load, room: Load) -> usize {
    let mut free_pages = room.pages.saturating_sub(taken.pages);
    let fits = |&&pages: &&usize| free_pages.checked_sub(pages).inspect(|&left| free_pages = left).is_some();
    pages.iter().take(room.replies.saturating_sub(taken.replies)).take_while(fits).count()
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts a reply as live until it is dropped.
pub(crate) struct Ticket {
    /// Names the reply.
    pub key: u64,
    queue: Arc<Mutex<State>>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = lock(&self.queue);
        state.live -= 1;
        state.starting.remove(&self.key);
    }
}
