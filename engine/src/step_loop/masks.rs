//! When and where grammar masks are made.
//!
//! A step's masks are made during its forward pass, and the whole step waits for the last of them. So a reply whose
//! masks have proved costly is set aside: it sits out steps until another thread has made its next mask.

use std::sync::mpsc::{Sender, channel};
use std::thread;

use warpline_kernels::{Mask, Pool};
use warpline_scheduler::{SequenceId, StepPlan};

use super::{Command, StepLoop};
use crate::grammar::Constraint;

/// Fewer masks than this are made before another thread has woken.
const LEAST_SHARED_MASKS: usize = 4;

/// The threads that make masks together. Starting them anew would take longer than a small model's step.
pub(super) fn new_pool() -> Pool {
    Pool::new(thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8)))
}

/// The thread that makes costly masks. It answers with [`Command::Resume`], and ends when this is dropped.
pub(super) struct Aside {
    tasks: Sender<(SequenceId, Constraint)>,
    /// Paused sequences whose latest token is still being picked.
    leaving: Vec<SequenceId>,
}

impl Aside {
    pub fn start(commands: Sender<Command>) -> Self {
        let (tasks, inbox) = channel::<(SequenceId, Constraint)>();
        thread::spawn(move || {
            let mut pool = new_pool();
            while let Ok(first) = inbox.recv() {
                let tasks: Vec<_> = [first].into_iter().chain(inbox.try_iter()).collect();
                pool.for_each(tasks.into_iter(), |(id, mut constraint)| {
                    constraint.make_masks(&[]);
                    commands.send(Command::Resume(id, constraint)).ok();
                });
            }
        });
        Self { tasks, leaving: Vec::new() }
    }
}

impl StepLoop {
    /// The masks of the picks that choose a token under a grammar. The plan's step is the only one in flight.
    pub(super) fn masks(&mut self, plan: &StepPlan) -> Vec<Mask> {
        let (mut tasks, mut masks) = (Vec::new(), Vec::new());
        for entry in &plan.entries {
            let Some(job) = self.scheduler.job_mut(entry.id) else { continue };
            let Some(pick) = entry.each_pick().find(|pick| pick.position >= job.prompt_tokens) else { continue };
            let Some(constraint) = job.constraint.take() else {
                if job.is_near_budget() {
                    let mut allowed = vec![u32::MAX; self.shared.info.vocabulary.div_ceil(32)];
                    job.close_reasoning(&mut allowed);
                    masks.extend(allowed.contains(&0).then_some(Mask { pick: pick.number, allowed }));
                }
                continue;
            };
            tasks.push((entry.id, pick.number, constraint, self.scheduler.inputs(entry).0.drafts.to_vec()));
        }
        let make = |(_, _, constraint, drafts): &mut (_, _, Constraint, Vec<u32>)| constraint.make_masks(drafts);
        if tasks.len() < LEAST_SHARED_MASKS {
            tasks.iter_mut().for_each(make);
        } else {
            self.mask_pool.for_each(tasks.iter_mut(), make);
        }

        let costly = tasks.iter().filter(|(_, _, constraint, _)| constraint.is_costly()).count();
        let holds_up_others = plan.entries.len() > costly;
        for (id, first_pick, mut constraint, _) in tasks {
            if constraint.is_costly() && holds_up_others {
                self.scheduler.set_paused(id, true);
                self.aside.leaving.push(id);
                self.stats.costly_masks += 1;
            }
            let job = self.scheduler.job_mut(id).expect("no sequence ends while masks are made");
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
    pub(super) fn set_aside(&mut self) {
        for id in self.aside.leaving.drain(..) {
            if let Some(constraint) = self.scheduler.job_mut(id).and_then(|job| job.constraint.take()) {
                self.aside.tasks.send((id, constraint)).expect("the thread for costly masks outlives the loop");
            }
        }
    }

    pub(super) fn resume(&mut self, id: SequenceId, constraint: Constraint) {
        if let Some(job) = self.scheduler.job_mut(id) {
            job.constraint = Some(constraint);
            self.scheduler.set_paused(id, false);
        }
    }
}
