//! `warpline chat`.
//!
//! Each turn submits the whole conversation; the engine's prefix cache holds the KV of the turns before it.

mod input;
mod interrupt;
mod saved;

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::Value;
use warpline_engine::{Engine, FinishReason, Generation, Request, SamplingParams};
use warpline_server::Splitter;

use self::input::{Input, Line};
use self::interrupt::Interrupt;
use crate::model_flags::{DEFAULT_MODEL, ModelFlags};
use crate::reply::{self, Reply};
use crate::sampling_flags::SamplingFlags;
use crate::terminal;
use crate::values::positive;

const TEMPERATURE: f32 = 0.6;
/// Old turns are forgotten until a reply has this many tokens of room, or a quarter of a small context.
const REPLY_ROOM_TOKENS: usize = 1024;
/// How long a reply waits for a token before it looks for Ctrl-C again.
const POLL: Duration = Duration::from_millis(1);
const HELP: &str = "/system TEXT sets the system message, /reset forgets the conversation, /exit or Ctrl-D leaves.
/save FILE writes the conversation as JSON, and /load FILE goes on from one. Ctrl-C stops a reply.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Args {
    /// A Hugging Face id, a folder, a GGUF file, or random:SHAPE
    #[arg(default_value = DEFAULT_MODEL)]
    model: String,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in a reply [default: to the end of the context]
    #[arg(long, value_name = "N", value_parser = positive)]
    max_tokens: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    flags: ModelFlags,
}

pub fn run(args: Args) -> Result<()> {
    let mut conversation = Conversation {
        engine: args.flags.load(&args.model)?,
        sampling: args.sampling.params(TEMPERATURE),
        max_tokens: args.max_tokens,
        system: args.system,
        messages: Vec::new(),
    };
    // A model that cannot chat is refused before anything is typed.
    reply::chat_prompt(&conversation.engine, conversation.system.as_deref(), &[reply::message("user", "Hello")])?;

    let mut input = Input::open()?;
    if input.is_interactive() {
        terminal::note(HELP);
    }
    while let Some(line) = input.next_line()? {
        match Line::parse(&line) {
            Line::Blank => {}
            Line::Exit => break,
            Line::Help => terminal::note(HELP),
            Line::Unknown(name) => terminal::note(&format!("there is no command /{name}\n{HELP}")),
            Line::Reset => {
                conversation.messages.clear();
                terminal::note("[the conversation is forgotten]");
            }
            Line::System(text) => {
                conversation.system = text.map(str::to_owned);
                terminal::note(&format!("[the system message is {}]", text.map_or("the model's own", |_| "set")));
            }
            Line::Save(file) => match saved::write(file, conversation.system.as_deref(), &conversation.messages) {
                Ok(()) => terminal::note(&format!("[saved to {file}]")),
                Err(error) => terminal::note(&format!("[not saved: {error:#}]")),
            },
            Line::Load(file) => match conversation.load(file) {
                Ok(()) => terminal::note(&format!("[messages loaded: {}]", conversation.messages.len())),
                Err(error) => terminal::note(&format!("[not loaded: {error:#}]")),
            },
            Line::Message(text) => conversation.answer(text)?,
        }
    }
    Ok(())
}

struct Conversation {
    engine: Engine,
    sampling: SamplingParams,
    max_tokens: Option<usize>,
    system: Option<String>,
    /// The user's and the model's.
    messages: Vec<Value>,
}

impl Conversation {
    /// Takes the place of the messages and the system message, unless the chat could not go on from the file's.
    fn load(&mut self, file: &str) -> Result<()> {
        let (system, messages) = saved::read(file)?;
        reply::chat_prompt(
            &self.engine,
            system.as_deref(),
            &[&messages[..], &[reply::message("user", "Hello")]].concat(),
        )?;
        (self.system, self.messages) = (system, messages);
        Ok(())
    }

    /// Streams the reply to `text` and remembers both. Fails only if the chat cannot go on.
    fn answer(&mut self, text: &str) -> Result<()> {
        let (mut messages, prompt) = match self.fit(text) {
            Ok(fitted) => fitted,
            Err(error) => {
                terminal::note(&format!("[not sent: {error}]"));
                return Ok(());
            }
        };
        let forgotten_turns = (self.messages.len() + 1 - messages.len()).div_ceil(2);
        if forgotten_turns > 0 {
            terminal::note(&format!("[the context is full; oldest turns forgotten: {forgotten_turns}]"));
        }

        let prompt_tokens = prompt.len();
        let room = self.engine.info().max_model_len - prompt_tokens;
        let max_tokens = self.max_tokens.unwrap_or(room).min(room);
        let sampling = self.sampling.clone();
        let splitter = Splitter::new(self.engine.tokenizer(), &prompt);
        let request = Request { prompt, max_tokens: Some(max_tokens), sampling, ..Request::default() };
        let before = self.engine.stats();
        let (reply, answer) = stream(self.engine.submit(request)?, splitter)?;
        let after = self.engine.stats();

        let speed = reply.tokens_per_second().map(|speed| format!(", {speed:.1} tokens/s")).unwrap_or_default();
        let drafts = match after.draft_tokens - before.draft_tokens {
            0 => String::new(),
            all => format!(", {} of {all} drafts right", after.accepted_draft_tokens - before.accepted_draft_tokens),
        };
        let ending = match reply.finish_reason {
            None => "; stopped",
            Some(FinishReason::Stop) => "",
            Some(FinishReason::Length) if max_tokens == room => "; cut at the end of the context",
            Some(FinishReason::Length) => "; cut at --max-tokens",
        };
        let (count, cached) = (reply.tokens.len(), reply.cached_tokens);
        terminal::note(&format!("[{count} tokens{speed}{drafts}; prompt of {prompt_tokens}, {cached} cached{ending}]"));

        if reply.finish_reason.is_some() || !answer.is_empty() {
            messages.push(reply::message("assistant", &answer));
            self.messages = messages;
        }
        Ok(())
    }

    /// The latest messages that leave room for a reply, ending with `text`, and their prompt.
    fn fit(&self, text: &str) -> Result<(Vec<Value>, Vec<u32>)> {
        let context = self.engine.info().max_model_len;
        let room = self.max_tokens.unwrap_or(usize::MAX).min(REPLY_ROOM_TOKENS).min(context.div_ceil(4));
        let mut messages = self.messages.clone();
        messages.push(reply::message("user", text));
        loop {
            let prompt = reply::chat_prompt(&self.engine, self.system.as_deref(), &messages)?;
            if messages.len() > 1 && prompt.len() + room > context {
                let replies = messages[1..].iter().take_while(|message| message["role"] != "user").count();
                messages.drain(..=replies);
            } else if prompt.len() < context {
                return Ok((messages, prompt));
            } else {
                bail!("this message alone makes {} tokens, and the context holds {context}; shorten it", prompt.len());
            }
        }
    }
}

/// Prints a reply as it comes, until it ends or the user presses Ctrl-C, and returns it with its answer. Its reasoning
/// goes to stderr.
fn stream(mut generation: Generation, mut splitter: Splitter) -> Result<(Reply, String)> {
    let interrupt = Interrupt::catch();
    let (mut reply, mut answer, mut is_thinking) = (Reply::default(), String::new(), false);
    while reply.finish_reason.is_none() && !interrupt.happened() {
        let Some(event) = generation.try_next() else {
            thread::sleep(POLL);
            continue;
        };
        let (reasoning, mut text) = splitter.split(&event);
        reply.record(event)?;
        if !reasoning.is_empty() {
            terminal::aside(if std::mem::replace(&mut is_thinking, true) { "" } else { "[thinking]\n" });
            terminal::aside(&reasoning);
        }
        if answer.is_empty() {
            text = text.trim_start_matches(' ').to_owned();
        }
        if !text.is_empty() && std::mem::take(&mut is_thinking) {
            terminal::note("\n[answer]");
        }
        terminal::print(&text)?;
        answer += &text;
    }
    terminal::print("\n")?;
    Ok((reply, answer))
}
