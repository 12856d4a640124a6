//! When and where grammar masks are made.
//!
//! A step's masks are made during its forward pass, and the whole step waits for the last of them. So a reply whose
//! masks have proved costly is set aside: it sits out steps until another thread has made its next mask.

use std::sync::mpsc::{Sender, channel};
use std::thread;

use warpline_kernels::{Mask, Pool};
use warpline_scheduler::{Scheduler, SequenceId, StepPlan};

use crate::grammar::Constraint;
use crate::job::Job;

/// Fewer masks than this are made before another thread has woken.
const LEAST_SHARED_MASKS: usize = 4;

/// The threads that make masks together. Starting them anew would take longer than a small model's step.
fn new_pool() -> Pool {
    Pool::new(thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8)))
}

pub(crate) struct Masks {
    pool: Pool,
    vocabulary: usize,
    /// To the thread that makes costly masks, which ends when this is dropped.
    aside: Sender<(SequenceId, Constraint)>,
    /// Paused sequences whose latest token is still being picked.
    leaving: Vec<SequenceId>,
    /// How often a reply was set aside.
    pub costly: u64,
}

impl Masks {
    /// `done` gets each constraint that was set aside, once it has its mask, and must see that it is [`resume`]d.
    pub fn new(vocabulary: usize, done: impl Fn(SequenceId, Constraint) + Send + Sync + 'static) -> Self {
        let (aside, inbox) = channel::<(SequenceId, Constraint)>();
        thread::spawn(move || {
            let mut pool = new_pool();
            while let Ok(first) = inbox.recv() {
                let tasks: Vec<_> = [first].into_iter().chain(inbox.try_iter()).collect();
                pool.for_each(tasks.into_iter(), |(id, mut constraint)| {
                    constraint.make_masks(&[]);
                    done(id, constraint);
                });
            }
        });
        Self { pool: new_pool(), vocabulary, aside, leaving: Vec::new(), costly: 0 }
    }

    /// The masks of the picks that choose a token under a grammar. The plan's step is the only one in flight.
    pub fn make(&mut self, plan: &StepPlan, scheduler: &mut Scheduler<Job>) -> Vec<Mask> {
        let (mut tasks, mut masks) = (Vec::new(), Vec::new());
        for entry in &plan.entries {
            let Some(job) = scheduler.job_mut(entry.id) else { continue };
            let Some(pick) = entry.each_pick().find(|pick| pick.position >= job.prompt_tokens) else { continue };
            let Some(constraint) = job.constraint.take() else {
                if job.is_near_budget() {
                    let mut allowed = vec![u32::MAX; self.vocabulary.div_ceil(32)];
                    job.close_reasoning(&mut allowed);
                    masks.extend(allowed.contains(&0).then_some(Mask { pick: pick.number, allowed }));
                }
                continue;
            };
            tasks.push((entry.id, pick.number, constraint, scheduler.inputs(entry).0.drafts.to_vec()));
        }
        let make = |(_, _, constraint, drafts): &mut (_, _, Constraint, Vec<u32>)| constraint.make_masks(drafts);
        if tasks.len() < LEAST_SHARED_MASKS {
            tasks.iter_mut().for_each(make);
        } else {
            self.pool.for_each(tasks.iter_mut(), make);
        }

        let costly = tasks.iter().filter(|(_, _, constraint, _)| constraint.is_costly()).count();
        let holds_up_others = plan.entries.len() > costly;
        for (id, first_pick, mut constraint, _) in tasks {
            if constraint.is_costly() && holds_up_others {
                scheduler.set_paused(id, true);
                self.leaving.push(id);
                self.costly += 1;
            }
            let job = scheduler.job_mut(id).expect("no sequence ends while masks are made");
            match constraint.take_masks() {
                Ok(mut made) => {
                    job.close_reasoning(&mut made[0]);
                    masks.extend((first_pick..).zip(made).map(|(pick, allowed)| Mask { pick, allowed }));
                }
                Err(message) => job.fail(message),
            }
            job.constraint = Some(constraint);
        }
        masks.sort_by_key(|mask| mask.pick);
        masks
    }

    /// Orders the next masks of the sequences that were paused in the step just recorded.
    pub fn set_aside(&mut self, scheduler: &mut Scheduler<Job>) {
        for id in self.leaving.drain(..) {
            if let Some(constraint) = scheduler.job_mut(id).and_then(|job| job.constraint.take()) {
                self.aside.send((id, constraint)).expect("the thread for costly masks outlives the loop");
            }
        }
    }
}

pub(crate) fn resume(scheduler: &mut Scheduler<Job>, id: SequenceId, constraint: Constraint) {
    if let Some(job) = scheduler.job_mut(id) {
        job.constraint = Some(constraint);
        scheduler.set_paused(id, false);
    }
}
