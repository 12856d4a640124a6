//! A completion's choices, with their echo and logprobs.

use std::sync::Arc;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use warpline_engine::{Request, Scores, Tokenizer};

use crate::error::Result;
use crate::json::escaped_bytes;
use crate::model::Model;
use crate::reply::logprobs::{self, SCORES_BYTES, finite, token_text};
use crate::reply::{Delta, Events, Finish, Format, Usage, check_size};
use crate::routes::envelope::{Envelope, OneByOne};
use crate::syntax::Part;

pub(crate) struct CompletionFormat {
    envelope: Envelope,
    choices: Choices,
    /// What the echoes hold, and what the JSON that is written at once will take of them.
    echo_bytes: (usize, usize),
}

impl CompletionFormat {
    pub(super) fn new(envelope: Envelope, request: &Request, prompts: usize, n: usize) -> Self {
        let choices = Choices {
            model: envelope.model.clone(),
            echoes: Vec::new(),
            prompts: Vec::new(),
            n,
            logprobs: request.logprobs,
            skips_special: request.skip_special_tokens,
            offsets: vec![None; prompts * n],
        };
        Self { envelope, choices, echo_bytes: (0, 0) }
    }

    /// Gives the choices of the next prompt its ids, if they were asked for.
    pub(super) fn add_prompt(&mut self, tokens: &[u32]) {
        self.choices.prompts.extend(self.envelope.delivery.has_token_ids.then(|| tokens.to_vec()));
    }

    /// Has the choices of the next prompt start with it.
    pub(super) fn echo(&mut self, text: String, tokens: Vec<u32>) -> Result<()> {
        let Choices { model, n, logprobs, .. } = &self.choices;
        // The alternatives are not known yet, and are taken to be as long as the tokens.
        let entries = |&id: &u32| entry_bytes(model.engine.tokenizer().token_bytes(id));
        let scores =
            logprobs.map(|top| tokens.len() * SCORES_BYTES + (top + 1) * tokens.iter().map(entries).sum::<usize>());
        let choice_bytes = escaped_bytes(text.as_bytes()) + scores.unwrap_or(0);
        let (held, written) = &mut self.echo_bytes;
        *held += text.len() + size_of_val(&tokens[..]);
        *written = if self.envelope.delivery.stream { choice_bytes.max(*written) } else { *written + n * choice_bytes };
        self.choices.echoes.push(Echo { text, tokens });
        check_size(self.opening_bytes())
    }
}

/// What a token or an alternative takes in memory and as JSON.
fn entry_bytes(token: &[u8]) -> usize {
    32 + 2 * escaped_bytes(token)
}

impl Format for CompletionFormat {
    fn opening_bytes(&self) -> usize {
        let ids = self.choices.prompts.iter().map(Vec::len).sum::<usize>() * self.choices.n;
        self.echo_bytes.0 + self.echo_bytes.1 + self.envelope.delivery.id_bytes(ids)
    }

    fn kept_bytes(&self, delta: &Delta) -> usize {
        let scores = || logprobs::size_bytes(self.choices.model.engine.tokenizer(), &delta.scored, entry_bytes);
        let delivery = self.envelope.delivery;
        if delivery.stream { 0 } else { 2 * delta.text_bytes() + scores() + delivery.id_bytes(delta.token_ids.len()) }
    }

    fn whole(mut self, choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        self.envelope.whole(choices.into_iter().map(|all| self.choices.write(all)), usage)
    }

    fn stream(&mut self, delta: Delta, events: &mut Events) {
        let usage = delta.usage;
        self.envelope.chunk(self.choices.write(delta), usage, events);
    }

    fn close_stream(&mut self, usage: Usage, events: &mut Events) {
        self.envelope.close(usage, events);
    }
}

struct Choices {
    model: Arc<Model>,
    /// One for each prompt, or none at all.
    echoes: Vec<Echo>,
    /// Likewise, for `return_token_ids`.
    prompts: Vec<Vec<u32>>,
    n: usize,
    /// The alternatives to each token, if tokens are scored.
    logprobs: Option<usize>,
    skips_special: bool,
    /// For each choice that has begun, how far its text has got.
    offsets: Vec<Option<Offset>>,
}

struct Echo {
    text: String,
    tokens: Vec<u32>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<Finish>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

impl Choices {
    fn write(&mut self, delta: Delta) -> Choice {
        let tokenizer = self.model.engine.tokenizer();
        let (mut text, mut logprobs) = (String::new(), Logprobs { model: self.model.clone(), tokens: Vec::new() });
        let prompt = self.prompts.get(delta.choice / self.n);
        let prompt_token_ids = prompt.filter(|_| self.offsets[delta.choice].is_none()).cloned();
        let offset = self.offsets[delta.choice].get_or_insert_with(|| {
            if let Some(echo) = self.echoes.get(delta.choice / self.n) {
                text.push_str(&echo.text);
                if self.logprobs.is_some() {
                    logprobs.push_prompt(tokenizer, echo, delta.prompt_scores);
                }
            }
            Offset { chars: text.chars().count(), unfinished: Vec::new() }
        });
        for (id, scores) in delta.scored {
            logprobs.tokens.push((id, Some(scores), offset.chars));
            if !(self.skips_special && tokenizer.is_special(id)) {
                offset.advance(tokenizer.token_bytes(id));
            }
        }
        text.extend(
            delta.parts.into_iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None }),
        );
        Choice {
            index: delta.choice,
            text,
            logprobs: self.logprobs.map(|_| logprobs),
            finish_reason: delta.finish,
            prompt_token_ids,
            token_ids: prompt.and(Some(delta.token_ids)),
        }
    }
}

/// Four lists with an entry for each token, which are made as they are written.
struct Logprobs {
    model: Arc<Model>,
    /// Each token, its scores, and its offset in the text.
    tokens: Vec<(u32, Option<Scores>, usize)>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (tokens, text) = (|| self.tokens.iter(), |id| token_text(self.model.engine.tokenizer().token_bytes(id)));
        let top = |id, scores: &Scores| {
            let mut top = Vec::new();
            for &(id, logprob) in scores.top.iter().chain([&(id, scores.logprob)]) {
                let token = text(id);
                if top.iter().all(|(other, _)| *other != token) {
                    top.push((token, finite(logprob)));
                }
            }
            Top(top)
        };
        let own = tokens().map(|(_, scores, _)| scores.as_ref().map(|scores| finite(scores.logprob)));
        let tops = tokens().map(|(id, scores, _)| scores.as_ref().map(|scores| top(*id, scores)));
        let mut lists = serializer.serialize_struct("Logprobs", 4)?;
        lists.serialize_field("tokens", &OneByOne::new(tokens().map(|&(id, ..)| text(id))))?;
        lists.serialize_field("token_logprobs", &OneByOne::new(own))?;
        lists.serialize_field("top_logprobs", &OneByOne::new(tops))?;
        lists.serialize_field("text_offset", &OneByOne::new(tokens().map(|&(.., offset)| offset)))?;
        lists.end()
    }
}

/// The most probable tokens, and the actual one if it is not among them.
#[derive(Serialize)]
struct Top(#[serde(serialize_with = "as_map")] Vec<(String, f32)>);

fn as_map<S: Serializer>(entries: &[(String, f32)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(token, logprob)| (token, logprob)))
}

impl Logprobs {
    /// A BOS token or a leading space that the tokenizer added is not in the text, and takes no room there.
    fn push_prompt(&mut self, tokenizer: &Tokenizer, echo: &Echo, scores: Vec<Scores>) {
        let (mut rest, mut offset) = (echo.text.as_bytes(), Offset::default());
        let mut scores = [None].into_iter().chain(scores.into_iter().map(Some));
        for &id in &echo.tokens {
            self.tokens.push((id, scores.next().flatten(), offset.chars));
            let bytes = tokenizer.token_bytes(id);
            let length = match bytes {
                _ if rest.starts_with(bytes) => bytes.len(),
                _ if tokenizer.is_special(id) => 0,
                [b' ', word @ ..] if rest.starts_with(word) => word.len(),
                _ => bytes.len().min(rest.len()),
            };
            offset.advance(rest.split_off(..length).expect("the length is within the rest"));
        }
    }
}

/// A position in text that arrives as bytes.
#[derive(Clone, Default)]
struct Offset {
    /// The characters that are complete.
    chars: usize,
    unfinished: Vec<u8>,
}

impl Offset {
    fn advance(&mut self, bytes: &[u8]) {
        self.unfinished.extend_from_slice(bytes);
        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let complete = self.unfinished.len() - if may_finish { last.len() } else { 0 };
        self.chars += String::from_utf8_lossy(&self.unfinished[..complete]).chars().count();
        self.unfinished.drain(..complete);
    }
}
