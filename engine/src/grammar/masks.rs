//! One reply's place in its grammar, and the masks that follow from it.

use std::sync::{LazyLock, Mutex};

use llguidance::Matcher;
use warpline_kernels::Mask;

/// Starting a thread costs about as much as one mask, so each gets at least this many.
const TASKS_PER_THREAD: usize = 4;

/// The most threads that make a step's masks, the step loop's own included.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8)));

pub(crate) struct Constraint {
    matcher: Box<Matcher>,
    stop_tokens: Vec<u32>,
    vocabulary: usize,
}

impl Constraint {
    pub(super) fn new(matcher: Matcher, stop_tokens: Vec<u32>, vocabulary: usize) -> Self {
        Self { matcher: Box::new(matcher), stop_tokens, vocabulary }
    }

    /// Takes a token that the latest mask allowed.
    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.matcher.consume_token(token).map_err(gave_up)
    }

    /// Whether nothing can follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// The tokens that may come next.
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let mut allowed = self.matcher.compute_mask().map_err(gave_up)?;
        let end = self.vocabulary as u32;
        if allowed.len() != self.vocabulary + 1 {
            return Err("the grammar was compiled for another model".into());
        }
        if allowed.is_allowed(end) {
            allowed.disallow_token(end);
            self.stop_tokens.iter().for_each(|&token| allowed.allow_token(token));
        }
        Ok(allowed.as_slice()[..self.vocabulary.div_ceil(32)].to_vec())
    }

    /// The masks for the next token and for those after each draft. They end at a draft that cannot be right or
    /// that would end the reply, since no pick after that counts.
    fn masks(&mut self, first_pick: usize, drafts: &[u32]) -> Result<Vec<Mask>, String> {
        let mut masks = vec![Mask { pick: first_pick, allowed: self.allowed()? }];
        if drafts.is_empty() {
            return Ok(masks);
        }
        let mut ahead = Self::new((*self.matcher).clone(), self.stop_tokens.clone(), self.vocabulary);
        for &draft in drafts {
            let is_allowed = masks[masks.len() - 1].allowed[draft as usize / 32] >> (draft % 32) & 1 == 1;
            if !is_allowed || self.stop_tokens.contains(&draft) || ahead.advance(draft).is_err() || ahead.is_complete()
            {
                break;
            }
            masks.push(Mask { pick: first_pick + masks.len(), allowed: ahead.allowed()? });
        }
        Ok(masks)
    }
}

fn gave_up(error: impl ToString) -> String {
    format!("the grammar cannot be enforced any further: {}", super::brief(&error.to_string()))
}

/// The masks that one sequence needs in a step.
pub(crate) struct MaskTask {
    pub constraint: Constraint,
    pub masks: Result<Vec<Mask>, String>,
    first_pick: usize,
    drafts: Vec<u32>,
}

impl MaskTask {
    pub fn new(constraint: Constraint, first_pick: usize, drafts: &[u32]) -> Self {
        Self { constraint, masks: Ok(Vec::new()), first_pick, drafts: drafts.to_vec() }
    }
}

/// Fills in each task's masks, on several threads if there are many.
pub(crate) fn compute_masks(tasks: &mut [MaskTask]) {
    let threads = THREADS.min(tasks.len() / TASKS_PER_THREAD);
    let queue = Mutex::new(tasks.iter_mut());
    let next = || queue.lock().ok()?.next();
    let work = || {
        while let Some(task) = next() {
            task.masks = task.constraint.masks(task.first_pick, &task.drafts);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // A thread that cannot start leaves its share to the others.
            std::thread::Builder::new().spawn_scoped(scope, work).ok();
        }
        work();
    });
}
