//! The engine's thread: schedule a step, queue it, record the one before.
//!
//! The device is kept a step ahead of the host. Step n+1 is queued before step n is collected, and takes its input
//! tokens from step n's picks on the device. So a stop is seen a step late, and that step's pick is thrown away.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use warpline_kernels::{KernelTime, PAGE_TOKENS, Sequence, StateRun, Token, Work};
use warpline_models::Tokenizer;
use warpline_scheduler::{Limits, Prompt, Scheduler, SequenceId, StepPlan, Terms};

use crate::drafting::Drafter;
use crate::executor::Executor;
use crate::grammar::Constraint;
use crate::job::Job;
use crate::masks::{self, Masks};
use crate::status::Status;
use crate::{Error, Info, Result, Stats};

const _: () = assert!(PAGE_TOKENS == warpline_scheduler::PAGE_TOKENS);

/// How often an idle loop checks that its ranks are alive.
const IDLE_CHECK: Duration = Duration::from_millis(100);

/// What callers ask of the loop.
pub(crate) enum Command {
    Submit(Vec<(Terms, Prompt, Job)>),
    /// By the key of the job's caller.
    Cancel(u64),
    /// A sequence that was set aside has its next mask.
    Resume(SequenceId, Constraint),
    Profile(Work, Sender<Result<Vec<KernelTime>>>),
    ReadCeiling(Sender<Result<f64>>),
    Stop,
}

pub(crate) struct StepLoop {
    // Fields drop in this order: callers hear that the loop is gone before the devices are let go, which can be slow.
    commands: Receiver<Command>,
    scheduler: Scheduler<Job>,
    executor: Box<dyn Executor>,
    sequence_of_key: HashMap<u64, SequenceId>,
    /// Kept between steps for the sake of its allocations.
    work: Work,
    drafter: Box<dyn Drafter>,
    masks: Masks,
    stats: Stats,
    busy_since: Instant,
    shared: Shared,
}

/// What the loop and its callers both hold.
#[derive(Clone)]
pub(crate) struct Shared {
    pub info: Arc<Info>,
    pub tokenizer: Arc<Tokenizer>,
    pub status: Arc<Status>,
}

impl StepLoop {
    pub fn new(
        executor: Box<dyn Executor>,
        limits: Limits,
        drafter: Box<dyn Drafter>,
        (to_self, commands): (Sender<Command>, Receiver<Command>),
        shared: Shared,
    ) -> Self {
        let caches = &shared.info.caches;
        let mut scheduler = Scheduler::with_groups(limits, &caches.windows, caches.slots);
        scheduler.defer_states(caches.deferred_tokens);
        Self {
            commands,
            scheduler,
            executor,
            sequence_of_key: HashMap::new(),
            work: Work::default(),
            drafter,
            masks: Masks::new(shared.info.vocabulary, move |id, made| drop(to_self.send(Command::Resume(id, made)))),
            stats: Stats::default(),
            busy_since: Instant::now(),
            shared,
        }
    }

    /// Serves until told to stop, or until something fails. Dropping the jobs then tells each caller why.
    pub fn run(mut self) {
        let failure = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                format!("the step loop panicked: {}", text.or(panic.downcast_ref().copied()).unwrap_or("no message"))
            }
        };
        tracing::error!(error = failure, "the engine has failed");
        self.shared.status.failure.set(failure).ok();
        self.shared.status.publish(Stats { running: 0, waiting: 0, kv_pages_in_use: 0, ..self.stats }, 0, &[]);
    }

    fn serve(&mut self) -> Result<()> {
        let mut has_work = false;
        loop {
            while let Some(command) = self.next_command(has_work)? {
                has_work = true;
                match command {
                    Command::Submit(jobs) => {
                        jobs.into_iter().for_each(|(terms, prompt, job)| self.add(terms, prompt, job))
                    }
                    Command::Cancel(key) => self.cancel(key),
                    Command::Resume(id, constraint) => masks::resume(&mut self.scheduler, id, constraint),
                    Command::Profile(work, reply) => self.between_steps(&reply, |this| this.profile(&work))?,
                    Command::ReadCeiling(reply) => {
                        self.between_steps(&reply, |this| this.executor.read_ceiling_gb_s())?
                    }
                    Command::Stop => return self.collect_until(0),
                }
            }
            has_work = self.step()?;
        }
    }

    /// A command that has arrived. With nothing else to do, waits for one.
    fn next_command(&mut self, has_work: bool) -> Result<Option<Command>> {
        if has_work {
            return Ok(self.commands.try_recv().ok());
        }
        loop {
            match self.commands.recv_timeout(IDLE_CHECK) {
                Ok(command) => return Ok(Some(command)),
                Err(RecvTimeoutError::Timeout) => self.executor.check_idle()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(Some(Command::Stop)),
            }
        }
    }

    /// Says whether there may be more to do before the next command.
    fn step(&mut self) -> Result<bool> {
        let drafts = !self.shared.status.drafts_paused.load(Ordering::Relaxed);
        if drafts && self.drafter.has_drafts(&mut self.scheduler) {
            self.collect_until(0)?;
            self.drafter.propose(&mut self.scheduler);
        }
        let Some(plan) = self.scheduler.schedule() else {
            let was_busy = self.scheduler.steps_in_flight() > 0;
            self.collect_until(0)?;
            return Ok(was_busy);
        };
        self.begin(&plan);
        let is_constrained = self.fill_work(&plan);
        self.executor.forward(&self.work)?;
        self.drafter.reveal(&mut self.scheduler, &mut *self.executor)?;
        if is_constrained {
            // Masks depend on the tokens of the step before. They are made while the device runs this step's pass.
            self.collect_until(1)?;
            self.executor.sample(&self.masks.make(&plan, &mut self.scheduler))?;
        } else {
            self.executor.sample(&[])?;
            self.collect_until(1)?;
        }
        if drafts {
            self.drafter.follow((&plan, &self.work), &mut self.scheduler, &mut *self.executor)?;
        }
        // The CPU has done the step by now. After a prompt's chunk, its picks should not wait for as long again.
        if !self.shared.info.device.is_gpu && plan.entries.iter().any(|entry| entry.positions.len() > PAGE_TOKENS) {
            self.collect_until(0)?;
        }
        Ok(true)
    }

    /// Writes the plan out for the device, and says whether a grammar is involved.
    fn fill_work(&mut self, plan: &StepPlan) -> bool {
        let empty = || Sequence { start: 0, tokens: Vec::new(), pages: Vec::new(), picks: Vec::new() };
        self.work.batch.sequences.resize_with(plan.entries.len(), empty);
        self.work.windows.resize_with(self.shared.info.caches.windows.len(), Vec::new);
        self.work.windows.iter_mut().for_each(|window| window.resize_with(plan.entries.len(), Vec::new));
        self.work.states.clear();
        let mut is_constrained = false;
        for (index, (entry, sequence)) in plan.entries.iter().zip(&mut self.work.batch.sequences).enumerate() {
            for (window, pages) in self.work.windows.iter_mut().zip(self.scheduler.window_pages(entry)) {
                refill(&mut window[index], pages.iter().map(|page| page.0));
            }
            self.work.states.extend(self.scheduler.state_use(entry).map(|used| {
                let mut run = StateRun::new(used.from.map(|slot| slot.0), used.to.0);
                run.saves.extend(used.saves.iter().map(|&(position, slot)| (position, slot.0)));
                (run.redone, run.logged) = (used.redone, used.logged);
                run
            }));
            let (inputs, job) = self.scheduler.inputs(entry);
            let drafts = inputs.drafts.iter().map(|&draft| self.drafter.token(draft));
            let tokens = inputs.known.iter().map(|&token| Token::Known(token)).chain(drafts);
            sequence.start = entry.positions.start;
            refill(&mut sequence.tokens, tokens.chain(entry.picked.map(|pick| Token::Picked(pick as u32))));
            refill(&mut sequence.pages, inputs.pages.iter().map(|page| page.0));
            refill(&mut sequence.picks, entry.each_pick().map(|pick| job.pick(pick.position, inputs.history)));
            is_constrained |= job.constraint.is_some() || job.is_near_budget();
        }
        is_constrained
    }

    /// Counts a step that is about to be queued, and starts the requests that run for the first time in it.
    fn begin(&mut self, plan: &StepPlan) {
        if self.scheduler.steps_in_flight() == 1 {
            self.busy_since = Instant::now();
        }
        let (stats, info) = (&mut self.stats, &self.shared.info);
        let kv_bytes: usize = plan.entries.iter().map(|entry| info.kv_bytes_read(entry.positions.clone())).sum();
        let drafts: usize = plan.entries.iter().map(|entry| entry.drafts).sum();
        stats.steps += 1;
        stats.bytes_moved += (info.step_weight_bytes + kv_bytes) as u64;
        stats.draft_steps += u64::from(drafts > 0);
        stats.draft_tokens += drafts as u64;
        stats.waiting = self.scheduler.waiting();
        let key = |&(id, _): &_| Some(self.scheduler.job_mut(id)?.caller.ticket.key);
        let started: Vec<_> = plan.started.iter().filter_map(key).collect();
        self.publish(&started);
        for &(id, cached_tokens) in &plan.started {
            let job = self.scheduler.job_mut(id).expect("a sequence that starts is live");
            self.stats.prompt_tokens += job.prompt_tokens as u64;
            self.stats.cached_tokens += cached_tokens as u64;
            job.start(cached_tokens);
        }
    }

    /// Waits for the oldest steps, and records their picks, until no more than `in_flight` are left.
    fn collect_until(&mut self, in_flight: usize) -> Result<()> {
        while self.scheduler.steps_in_flight() > in_flight {
            let mut picked = self.executor.collect()?;
            let (now, read) = (Instant::now(), self.executor.experts_read());
            let before = self.shared.status.experts_read.swap(read, Ordering::Relaxed);
            self.stats.bytes_moved += (read - before) * self.shared.info.experts.1 as u64;
            self.stats.busy += now - std::mem::replace(&mut self.busy_since, now);
            let ended = self.scheduler.complete(|job, pick| {
                if let Some(drafts_right) = pick.drafts_before {
                    self.drafter.record(job, drafts_right);
                    self.stats.accepted_draft_tokens += u64::from(drafts_right > 0);
                }
                self.stats.generated_tokens += u64::from(pick.position >= job.prompt_tokens);
                job.record(pick.position, &mut picked[pick.number], &self.shared.tokenizer)
            });
            self.end(ended);
            self.masks.set_aside(&mut self.scheduler);
        }
        Ok(())
    }

    /// Sends each job's last message, once the figures that its caller may go on to read are up to date.
    fn end(&mut self, jobs: Vec<Job>) {
        for job in &jobs {
            self.sequence_of_key.remove(&job.caller.ticket.key);
        }
        let endings: Vec<_> = jobs.into_iter().map(Job::end).collect();
        self.publish(&[]);
        for (messages, message) in endings {
            messages.send(message).ok();
        }
    }

    fn publish(&mut self, started: &[u64]) {
        self.stats.running = self.scheduler.running();
        self.stats.waiting = self.stats.waiting.min(self.scheduler.waiting());
        (self.stats.preemptions, self.stats.costly_masks) = (self.scheduler.preemptions(), self.masks.costly);
        self.stats.kv_pages_in_use =
            self.scheduler.pages_in_use_by_group().skip(self.shared.info.caches.only_windows.into()).sum();
        let pages = self.scheduler.pages_in_use_by_group().next().unwrap_or(0);
        let usage = self.shared.info.caches.usage(self.scheduler.pages_in_use_by_group());
        self.shared.status.cache_usage.store(usage.to_bits(), Ordering::Relaxed);
        self.shared.status.publish(self.stats, pages, started);
    }

    fn add(&mut self, terms: Terms, prompt: Prompt, mut job: Job) {
        if prompt.has_work() {
            self.sequence_of_key.insert(job.caller.ticket.key, self.scheduler.add_on(terms, prompt, job));
        } else {
            job.start(0);
            self.end(vec![job]);
        }
    }

    fn cancel(&mut self, key: u64) {
        if let Some(id) = self.sequence_of_key.remove(&key) {
            self.scheduler.cancel(id);
            self.publish(&[]);
        }
    }

    /// Answers a question that needs the device to itself.
    fn between_steps<T>(&mut self, reply: &Sender<Result<T>>, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<()> {
        self.collect_until(0)?;
        reply.send(work(self)).ok();
        Ok(())
    }

    fn profile(&mut self, work: &Work) -> Result<Vec<KernelTime>> {
        if !self.scheduler.is_idle() {
            return Err(Error::invalid("profile", "a profile overwrites the KV cache: wait until no request is live"));
        }
        self.scheduler.forget_pages();
        self.executor.profile(work)
    }
}

fn refill<T>(vector: &mut Vec<T>, items: impl Iterator<Item = T>) {
    vector.clear();
    vector.extend(items);
}
