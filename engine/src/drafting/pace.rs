//! How long drafts are: the length that gives the most tokens a second, by measured acceptance and step times.
//!
//! A length is kept for a spell of steps, so that they can be timed. One that was not timed at this size of batch is
//! taken to be cheap, and so is tried once it promises a gain. When none does, drafting rests, for so long that trying
//! it again costs a hundredth of the time.

use std::collections::HashMap;
use std::time::Instant;

use warpline_kernels::MOST_DRAFTS;

/// The first two steps of a spell still show the length before it.
const SPELL_STEPS: usize = 5;
const SETTLING_STEPS: usize = 2;
/// What each draft is hoped to add to a step's time.
const HOPED_COST: f64 = 0.08;
/// A length must promise this much more than no drafts.
const LEAST_GAIN: f64 = 1.03;
const REST_PER_LOSS: f64 = 100.0;
const REST_STEPS: std::ops::RangeInclusive<f64> = 32.0..=2048.0;
/// About how many drafts the acceptance is measured over.
const REMEMBERED_DRAFTS: f64 = 100.0;
/// Contexts grow and loads change, so times are forgotten after this many steps.
const REMEMBERED_STEPS: usize = 2048;

pub(super) struct Pace {
    longest: usize,
    is_fixed: bool,
    /// Drafts that were right, and that were reached. Older ones weigh less.
    acceptance: (f64, f64),
    /// By the batch's power of two, the time of a step with each length.
    seconds: HashMap<usize, [Option<f64>; 1 + MOST_DRAFTS]>,
    spell: Spell,
    steps: usize,
    /// Steps to go before drafts are tried again.
    rest: usize,
    /// When the last step was queued, and its batch if it only decoded.
    last: Option<(Instant, usize)>,
}

#[derive(Default)]
struct Spell {
    length: usize,
    steps: usize,
    /// Of the latest step that was timed.
    batch: usize,
    least_seconds: Option<f64>,
    /// What its steps took beyond as many without drafts, in such steps.
    loss: f64,
}

impl Pace {
    pub fn new(longest: usize, is_fixed: bool) -> Self {
        let (seconds, spell) = Default::default();
        Self { longest, is_fixed, acceptance: (1.0, 2.0), seconds, spell, steps: 0, rest: 0, last: None }
    }

    /// Takes a pick that counted: whether it follows a right draft, and whether it checks another.
    pub fn record(&mut self, was_right: bool, checks: bool) {
        let kept = 1.0 - f64::from(checks) / REMEMBERED_DRAFTS;
        self.acceptance =
            ((self.acceptance.0 + f64::from(was_right)) * kept, self.acceptance.1 * kept + f64::from(checks));
    }

    /// The length, at most `room`, of the drafts after the step that is queued `now`. `decoding` is that step's number
    /// of sequences, unless it reads a prompt.
    pub fn next(&mut self, now: Instant, decoding: Option<usize>, room: usize) -> usize {
        let most = self.longest.min(room);
        if self.is_fixed {
            return most;
        }
        let batch = decoding.map(usize::next_power_of_two);
        if let Some((then, batch)) = self.last.filter(|last| Some(last.1) == batch) {
            self.time((now - then).as_secs_f64(), batch);
        }
        self.last = batch.map(|batch| (now, batch));
        (self.steps, self.rest) = (self.steps + 1, self.rest.saturating_sub(1));
        self.spell.steps += 1;
        if self.spell.steps >= SPELL_STEPS || self.spell.length > most {
            self.end_spell(batch.unwrap_or(self.spell.batch), most);
        }
        self.spell.length
    }

    fn time(&mut self, seconds: f64, batch: usize) {
        let spell = &mut self.spell;
        spell.loss += self.seconds.get(&batch).and_then(|times| times[0]).map_or(0.0, |plain| seconds / plain - 1.0);
        if spell.steps >= SETTLING_STEPS {
            let earlier = spell.least_seconds.filter(|_| spell.batch == batch);
            (spell.batch, spell.least_seconds) = (batch, Some(earlier.map_or(seconds, |least| least.min(seconds))));
        }
    }

    fn end_spell(&mut self, batch: usize, most: usize) {
        let ended = std::mem::take(&mut self.spell);
        if self.steps >= REMEMBERED_STEPS {
            (self.seconds, self.steps) = Default::default();
        }
        if let Some(seconds) = ended.least_seconds {
            let known = &mut self.seconds.entry(ended.batch).or_default()[ended.length];
            *known = Some(known.map_or(seconds, |known| (known + seconds) / 2.0));
        }
        self.spell.batch = batch;
        let Some(times @ [Some(plain), ..]) = self.seconds.get(&batch).copied() else { return };
        let chance = (self.acceptance.0 / self.acceptance.1).min(1.0);
        let gain = |length: usize| {
            let (timed, seconds) =
                (0..=length).rev().find_map(|shorter| Some((shorter, times[shorter]?))).unwrap_or((0, plain));
            let tokens: f64 = (0..=length).map(|drafts| chance.powi(drafts as i32)).sum();
            if length == 0 { LEAST_GAIN } else { tokens / (seconds / plain + HOPED_COST * (length - timed) as f64) }
        };
        // Lengths that were never timed are tried in turn.
        let reach = times.iter().rposition(Option::is_some).unwrap_or(0) + 1;
        let best = (0..=most.min(reach)).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0);
        if best == 0 && ended.length > 0 {
            self.rest = (REST_PER_LOSS * ended.loss).clamp(*REST_STEPS.start(), *REST_STEPS.end()) as usize;
        } else if best == 0 && self.rest == 0 && most > 0 {
            // The text may have changed, and a few drafts must be able to show it.
            self.acceptance = (2.0 * chance, 2.0);
            self.spell.length = 1;
        } else {
            self.spell.length = best;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// The speed over that without drafts, in simulated time, when each draft adds `cost` to a step and the one at a
    /// step is right by `chance`.
    fn gain(steps: usize, cost: f64, chance: impl Fn(usize) -> f64) -> f64 {
        let (mut pace, mut rng, start) = (Pace::new(4, false), StdRng::seed_from_u64(0), Instant::now());
        let (mut seconds, mut tokens, mut length) = (0.0, 0, 0);
        for step in 0..steps {
            let right = (0..length).take_while(|_| rng.random_bool(chance(step))).count();
            (0..=right).filter(|_| length > 0).for_each(|before| pace.record(before > 0, before < length));
            (seconds, tokens) = (seconds + 1.0 + cost * length as f64, tokens + 1 + right);
            length = pace.next(start + Duration::from_secs_f64(seconds), Some(1), 255);
        }
        tokens as f64 / seconds
    }

    #[test]
    fn drafts_that_are_always_wrong_cost_little_whatever_their_price() {
        for (steps, cost) in [256, 5000].into_iter().flat_map(|steps| [0.05, 0.3, 1.0].map(|cost| (steps, cost))) {
            let gain = gain(steps, cost, |_| 0.0);
            assert!(gain > 0.975, "{gain} over {steps} steps at {cost}");
        }
    }

    #[test]
    fn the_gain_is_near_that_of_the_best_fixed_length() {
        for (cost, chance) in [(0.07, 0.8), (0.3, 0.8), (0.3, 0.5), (0.6, 0.9), (1.0, 0.5)] {
            let fixed = |length: i32| {
                (0..=length).map(|drafts| f64::powi(chance, drafts)).sum::<f64>() / (1.0 + cost * f64::from(length))
            };
            let (gain, best) = (gain(3000, cost, |_| chance), (0..=4).map(fixed).fold(0.0, f64::max));
            assert!(gain > 0.94 * best, "{gain} of {best} at {cost} and {chance}");
        }
    }

    #[test]
    fn drafting_comes_back_when_the_text_turns_easy() {
        let gain = gain(2000, 0.1, |step| if step < 1000 { 0.0 } else { 0.9 });
        assert!(gain > 1.9, "{gain}");
    }

    #[test]
    fn a_large_batch_leaves_no_room() {
        let mut pace = Pace::new(4, false);
        assert!((0..100).all(|_| pace.next(Instant::now(), Some(256), 0) == 0));
        assert_eq!(Pace::new(4, true).next(Instant::now(), Some(64), 3), 3);
    }
}
