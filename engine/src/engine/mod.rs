//! The handle that callers hold.

mod loading;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use warpline_kernels::{Batch, KernelTime, PAGE_TOKENS, Pick, Sequence, Token};
use warpline_models::{Progress, Tokenizer};

use crate::grammar::Compiler;
use crate::job::{Caller, Job};
use crate::step_loop::{Command, Shared};
use crate::{Config, Error, Generation, Grammar, GrammarSpec, Info, Request, Result, Speculate, Stats, ranks};

/// A loaded model that serves requests. Clones share it; when the last is dropped, live requests fail and the
/// devices are let go.
#[derive(Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    shared: Shared,
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    grammars: Compiler,
    next_key: AtomicU64,
    max_queue: usize,
    speculate: bool,
}

impl Engine {
    /// Finds or downloads the model, loads it, and returns when it is ready to serve.
    pub fn load(config: &Config, progress: &dyn Progress) -> Result<Self> {
        Self::load_with(config, progress, ranks::start)
    }

    fn load_with(config: &Config, progress: &dyn Progress, start: impl loading::Start) -> Result<Self> {
        let (commands, inbox) = channel();
        let (thread, shared) = loading::spawn(config, progress, start, (commands.clone(), inbox))?;
        Ok(Self(Arc::new(Inner {
            shared,
            commands,
            thread: Some(thread),
            grammars: Compiler::default(),
            next_key: AtomicU64::new(0),
            max_queue: config.max_queue.unwrap_or(usize::MAX),
            speculate: config.speculate == Speculate::Ngram,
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
        let Inner { shared: Shared { info, tokenizer, status }, commands, .. } = &*self.0;
        let lengths = requests.iter().map(|request| request.validate(info)).collect::<Result<Vec<_>>>()?;
        if let Some(failure) = self.failure() {
            return Err(Error::Failed(failure));
        }
        let tickets = status.take_tickets(requests.len(), info.max_num_seqs, self.0.max_queue)?;
        let (mut jobs, mut generations) = (Vec::new(), Vec::new());
        for ((request, max_tokens), ticket) in requests.into_iter().zip(lengths).zip(tickets) {
            let key = self.0.next_key.fetch_add(1, Ordering::Relaxed);
            let (sender, messages) = tokio::sync::mpsc::unbounded_channel();
            let caller = Caller { key, messages: sender, _ticket: ticket };
            jobs.push(Job::new(request, max_tokens, info, self.0.speculate, caller));
            generations.push(Generation {
                key,
                messages,
                commands: commands.clone(),
                status: status.clone(),
                tokenizer: tokenizer.clone(),
                text: Default::default(),
                ended: false,
            });
        }
        commands.send(Command::Submit(jobs)).map_err(|_| self.gone())?;
        Ok(generations)
    }

    /// Compiles a grammar for [`Request::grammar`], or refuses it as [`Error::Invalid`]. Blocks the caller, and nobody
    /// else; the first call also indexes the vocabulary.
    pub fn grammar(&self, spec: &GrammarSpec) -> Result<Grammar> {
        self.0.grammars.compile(spec, self.tokenizer(), self.info())
    }

    /// What the engine is doing, and has done.
    pub fn stats(&self) -> Stats {
        self.0.shared.status.stats()
    }

    /// What went wrong, if the engine has failed. It then serves nothing more.
    pub fn failure(&self) -> Option<String> {
        self.0.shared.status.failure.get().cloned()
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
            && sequences * pages * PAGE_TOKENS <= info.kv_cache_tokens;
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
        self.ask(|reply| Command::Profile(Batch { sequences: (0..sequences).map(sequence).collect() }, reply))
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
