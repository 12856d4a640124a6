//! Speculation: a [`Drafter`] guesses at the tokens after a sequence's latest, and the next step verifies them.
//!
//! A draft never changes the output. Each of its positions gets a pick with that position's own noise, and a pick
//! counts only if the drafts before it were what the picks before it chose.

mod model;
mod mtp;
mod ngram;
mod pace;
mod passes;
mod repeats;

use warpline_kernels::{Limits, MOST_DRAFTS, Token, Work};
use warpline_scheduler::{Scheduler, StepPlan};

use self::passes::Passes;
pub(crate) use self::passes::first_pass_limits;
pub(crate) use self::repeats::Repeats;
use crate::executor::Executor;
use crate::job::Job;
use crate::models::Models;
use crate::{Config, DraftWith, Result, Speculate};

/// The step loop calls these in this order. The default drafts nothing.
pub(crate) trait Drafter {
    /// Whether the next step will have drafts. It is then planned only once every step before it is recorded.
    fn has_drafts(&mut self, _scheduler: &mut Scheduler<Job>) -> bool {
        false
    }
    /// Gives them to the scheduler.
    fn propose(&mut self, _scheduler: &mut Scheduler<Job>) {}
    /// What the device is to read for a value that was proposed.
    fn token(&self, draft: u32) -> Token {
        Token::Known(draft)
    }
    /// Once the step's pass is queued, makes the values that were proposed tokens.
    fn reveal(&mut self, _scheduler: &mut Scheduler<Job>, _executor: &mut dyn Executor) -> Result<()> {
        Ok(())
    }
    /// Once its picks are queued too, and it is the only step in flight, queues what drafts for the next.
    fn follow(&mut self, _step: (&StepPlan, &Work), _: &mut Scheduler<Job>, _: &mut dyn Executor) -> Result<()> {
        Ok(())
    }
    /// Learns of a pick that counted, after so many right drafts.
    fn record(&mut self, _job: &mut Job, _drafts_right: usize) {}
}

struct Off;

impl Drafter for Off {}

/// For a cache of so many `pages`.
pub(crate) fn choose(config: &Config, models: &Models, limits: &Limits, pages: usize) -> Box<dyn Drafter> {
    let extras = &models.extras;
    match (&extras.draft_with, &models.draft) {
        (_, Some(draft)) => {
            Box::new(Passes::new(model::DraftModel::new(draft.vocabulary(), limits, pages), extras, limits))
        }
        (Some(DraftWith::Mtp), _) => Box::new(Passes::new(mtp::Mtp, extras, limits)),
        _ if config.speculate == Speculate::Ngram => {
            Box::new(ngram::Ngram { longest: extras.draft_tokens.unwrap_or(MOST_DRAFTS).min(MOST_DRAFTS) })
        }
        _ => Box::new(Off),
    }
}
