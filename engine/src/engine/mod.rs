//! The handle that callers hold.

mod loading;
#[cfg(test)]
mod tests;

use std::iter::repeat_n;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use warpline_kernels::{Batch, KernelTime, PAGE_TOKENS, Pick, Sequence, Token, Work};
use warpline_models::{Progress, Tokenizer};

use crate::grammar::Compiler;
use crate::job::{Caller, Job, Rules};
use crate::queue::{Load, Refusal, Room};
use crate::step_loop::{Command, Shared};
use crate::{
    Config, Error, Extras, Generation, Grammar, GrammarSource, GrammarSpec, Info, Request, Result, Stats, Submission,
    ranks,
};

/// A loaded model that serves requests. Clones share it; when the last is dropped, live requests fail and the
/// devices are let go.
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Shared,
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    grammars: Compiler,
    prefix_cache: bool,
    max_queue: usize,
}

impl Engine {
    /// Finds or downloads the model, loads it, and returns when it is ready to serve.
    pub fn load(config: &Config, progress: &dyn Progress) -> Result<Self> {
        Self::load_with(config, &Extras::default(), progress)
    }

    /// The same with further settings.
    pub fn load_with(config: &Config, extras: &Extras, progress: &dyn Progress) -> Result<Self> {
        Self::load_by(config, extras, progress, ranks::start)
    }

    fn load_by(config: &Config, extras: &Extras, progress: &dyn Progress, start: impl loading::Start) -> Result<Self> {
        let (commands, inbox) = channel();
        let (thread, shared) = loading::spawn((config, extras), progress, start, (commands.clone(), inbox))?;
        Ok(Self(Arc::new(Inner {
            shared,
            commands,
            thread: Some(thread),
            grammars: Compiler::default(),
            prefix_cache: !config.no_prefix_cache,
            max_queue: config.max_queue.unwrap_or(usize::MAX),
        })))
    }

    /// What was loaded.
    pub fn info(&self) -> &Info {
        &self.0.shared.info
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.shared.tokenizer
    }

    /// Checks a request and queues it. Never waits for the step loop.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        Ok(self.submit_all(vec![request])?.remove(0))
    }

    /// Queues all of `requests` or none. They arrive in the same step, and so share what they have in common.
    pub fn submit_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>> {
        self.enqueue(requests.into_iter().map(Submission::new).collect(), |_| Error::QueueFull)
    }

    /// Queues all of a submission's replies or none, and returns them prompt by prompt. More than even an idle engine
    /// could queue are [`Error::Invalid`], since trying again would not help.
    pub fn submit_with(&self, submission: Submission) -> Result<Vec<Generation>> {
        let param = if submission.replies > 1 { "n" } else { "prompt" };
        let count = submission.prompts.len().saturating_mul(submission.replies);
        self.enqueue(vec![submission], |most| {
            let advice = format!("ask for fewer in `{param}`, or raise --max-queue");
            Error::invalid(param, format!("only {most} of these {count} replies could run or wait at once: {advice}"))
        })
    }

    fn enqueue(&self, submissions: Vec<Submission>, too_many: impl FnOnce(usize) -> Error) -> Result<Vec<Generation>> {
        let Inner { shared: Shared { info, tokenizer, status }, commands, .. } = &*self.0;
        let (mut lengths, mut pages) = (Vec::new(), Vec::new());
        for Submission { request, prompts, replies, .. } in &submissions {
            let shares = self.0.prefix_cache && request.prompt_logprobs.is_none() && !request.prefill_by_token;
            for prompt in prompts {
                lengths.push(request.validate_prompt(prompt, info)?);
                let all = prompt.len().div_ceil(PAGE_TOKENS);
                pages.extend((0..*replies).map(|reply| if shares && reply > 0 { 1 } else { all }));
            }
            request.validate_settings(info)?;
        }
        if let Some(failure) = self.failure() {
            return Err(Error::Failed(failure));
        }
        let running = Load { replies: info.max_num_seqs, pages: info.kv_cache_tokens / PAGE_TOKENS };
        let mut tickets = match status.queue.join(&pages, Room { running, waiting: self.0.max_queue }) {
            Ok(tickets) => tickets.into_iter(),
            Err(Refusal::Full) => return Err(Error::QueueFull),
            Err(Refusal::TooMany(most)) => return Err(too_many(most)),
        };

        let (mut lengths, mut jobs, mut generations) = (lengths.into_iter(), Vec::new(), Vec::new());
        for submission in submissions {
            let rules = Arc::new(Rules::new(&submission, info));
            let first = jobs.len();
            for (prompt, max_tokens) in submission.prompts.into_iter().zip(&mut lengths) {
                for (reply, (tokens, ticket)) in repeat_n(prompt, submission.replies).zip(&mut tickets).enumerate() {
                    let (sender, messages) = tokio::sync::mpsc::unbounded_channel();
                    generations.push(Generation {
                        key: ticket.key,
                        messages,
                        unread: rules.unread.clone(),
                        commands: commands.clone(),
                        status: status.clone(),
                        tokenizer: tokenizer.clone(),
                        text: Default::default(),
                        ended: false,
                    });
                    let (prompt, job) =
                        Job::new(&rules, tokens, max_tokens, reply, Caller { ticket, messages: sender });
                    jobs.push((rules.terms(jobs.len() - first), prompt, job));
                }
            }
        }
        commands.send(Command::Submit(jobs)).map_err(|_| self.gone())?;
        Ok(generations)
    }

    /// Compiles a grammar for [`Request::grammar`], or refuses it as [`Error::Invalid`]. Blocks the caller, and nobody
    /// else; the first call also indexes the vocabulary.
    pub fn grammar(&self, spec: &GrammarSpec) -> Result<Grammar> {
        self.compile(GrammarSource::new(spec)?, || true)
    }

    /// The costly half of [`grammar`](Self::grammar). It gives up between its stages once `is_wanted` says no.
    pub fn compile(&self, source: GrammarSource, is_wanted: impl Fn() -> bool + Sync) -> Result<Grammar> {
        self.0.grammars.compile(source, self.tokenizer(), self.info(), &is_wanted)
    }

    /// What the engine is doing, and has done.
    pub fn stats(&self) -> Stats {
        self.0.shared.status.stats()
    }

    /// The routed experts that its steps have read, over all layers. One that several tokens of a step chose counts once.
    pub fn experts_read(&self) -> u64 {
        self.0.shared.status.experts_read.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// The share of the KV cache that live requests hold, from 0 to 1. Of several cache groups, the fullest counts.
    pub fn cache_usage(&self) -> f64 {
        f64::from_bits(self.0.shared.status.cache_usage.load(std::sync::atomic::Ordering::Relaxed))
    }

    /// What went wrong, if the engine has failed. It then serves nothing more.
    pub fn failure(&self) -> Option<String> {
        self.0.shared.status.failure.get().cloned()
    }

    /// Stops all work on drafts, or takes it up again, so that a run can be compared with one that has none. Requests
    /// that were live during a pause may get poor drafts after it.
    pub fn pause_drafts(&self, paused: bool) {
        self.0.shared.status.drafts_paused.store(paused, std::sync::atomic::Ordering::Relaxed);
    }

    /// Measures how fast the first rank's device reads memory, in GB/s. Live requests pause meanwhile.
    pub fn read_ceiling_gb_s(&self) -> Result<f64> {
        self.ask(Command::ReadCeiling)
    }

    /// Times the kernels of a step in which each of `sequences` adds `new_tokens` to the `context_tokens` that it
    /// already has in the cache. No request may be live, and the prefix cache is emptied.
    pub fn profile(&self, sequences: usize, new_tokens: usize, context_tokens: usize) -> Result<Vec<KernelTime>> {
        let info = self.info();
        let length = context_tokens.saturating_add(new_tokens);
        let pages = length.div_ceil(PAGE_TOKENS);
        let fits = (1..=info.max_num_seqs).contains(&sequences)
            && (1..=info.max_num_batched_tokens / sequences).contains(&new_tokens)
            && length <= info.max_model_len
            && info.cache_holds(sequences, length);
        if !fits {
            let step = format!("{sequences} sequences that add {new_tokens} tokens to {context_tokens}");
            return Err(Error::invalid("profile", format!("a step of {step} is beyond this engine's limits")));
        }
        let sequence = |index: usize| Sequence {
            start: context_tokens,
            tokens: (index..index + new_tokens).map(|token| Token::Known((token % info.vocabulary) as u32)).collect(),
            pages: (index * pages..(index + 1) * pages).map(|page| page as u32).collect(),
            picks: vec![Pick { sampling: Arc::default(), target: None }],
        };
        let mut work = Work::from(Batch { sequences: (0..sequences).map(sequence).collect() });
        work.windows = info.caches.any_window_pages(sequences, context_tokens..length);
        work.states = info.caches.any_states(sequences, context_tokens..length);
        self.ask(|reply| Command::Profile(work, reply))
    }

    fn ask<T>(&self, command: impl FnOnce(Sender<Result<T>>) -> Command) -> Result<T> {
        let (reply, answer) = channel();
        self.0.commands.send(command(reply)).map_err(|_| self.gone())?;
        answer.recv().map_err(|_| self.gone())?
    }

    fn gone(&self) -> Error {
        Error::Failed(self.0.shared.status.why_gone())
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Engine").field(self.info()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.commands.send(Command::Stop).ok();
        self.thread.take().map(JoinHandle::join);
    }
}
