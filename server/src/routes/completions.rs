//! `/v1/completions`.

use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::Value;
use warpline_engine::{Request, Scores, Tokenizer};

use super::envelope::{Delivery, Envelope};
use crate::app::Model;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::prompt::{AnswerFormat, Dialect, encode_text};
use crate::reply::logprobs::{finite, token_text};
use crate::reply::{Delta, Events, Expect, Finish, Format, Job, Part, Usage};
use crate::sampling::{self, Settings};

const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_LOGPROBS: usize = 5;
const MAX_CHOICES: usize = 1024;
/// Over all choices.
const MAX_PROMPT_TOKENS: usize = 1 << 22;

#[derive(Debug)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// A completion request whose every field has been checked.
#[derive(Debug)]
pub(super) struct CompletionRequest {
    prompts: Vec<Prompt>,
    settings: Settings,
    n: usize,
    echo: bool,
    add_special_tokens: bool,
    format: Option<AnswerFormat>,
    delivery: Delivery,
}

impl CompletionRequest {
    pub fn parse(request: &Field, vocabulary: usize) -> Result<Self> {
        request.refuse(&[("suffix", "write the model's own fill-in tokens into `prompt`")])?;
        let (n, echo) = (sampling::parse_n(request)?, request.get("echo").flag()?);
        let logprobs = request.get("logprobs").count(0..=MAX_LOGPROBS)?;
        let own = Request {
            max_tokens: Some(request.get("max_tokens").count(0..=usize::MAX)?.unwrap_or(DEFAULT_MAX_TOKENS)),
            logprobs,
            prompt_logprobs: logprobs.filter(|_| echo),
            ..Request::default()
        };
        Ok(Self {
            prompts: prompts(&request.get("prompt"), MAX_CHOICES / n, vocabulary)?,
            settings: sampling::parse(request, vocabulary, own)?,
            n,
            echo,
            add_special_tokens: request.get("add_special_tokens").boolean()?.unwrap_or(true),
            format: AnswerFormat::parse(&request.get("response_format"), Dialect::Chat)?,
            delivery: Delivery::parse(request)?,
        })
    }
}

fn prompts(field: &Field, most: usize, vocabulary: usize) -> Result<Vec<Prompt>> {
    let read = |prompt: &Field| match prompt.value() {
        Some(Value::String(text)) if !text.is_empty() => Ok(Prompt::Text(text.clone())),
        Some(Value::Array(ids)) if !ids.is_empty() => {
            prompt.required(|prompt| prompt.token_ids(usize::MAX, vocabulary)).map(Prompt::Tokens)
        }
        _ => Err(prompt.invalid("must be text or token ids, or a list of either, and cannot be empty")),
    };
    match field.value().and_then(|list| list.get(0)) {
        Some(Value::String(_) | Value::Array(_)) => field.required(|field| field.list(most, read)),
        _ => Ok(vec![read(field)?]),
    }
}

pub(super) fn prepare(model: &Arc<Model>, request: &Field) -> Result<Job<CompletionFormat>> {
    let (tokenizer, info) = (model.engine.tokenizer(), model.engine.info());
    let CompletionRequest { prompts, settings, n, echo, add_special_tokens, format, delivery } =
        CompletionRequest::parse(request, info.vocabulary)?;
    let (mut encoded, mut echoes, mut prompt_tokens) = (Vec::new(), Vec::new(), 0);
    for prompt in prompts {
        let (tokens, text) = match prompt {
            Prompt::Text(text) => (encode_text(tokenizer, &text, add_special_tokens, info.max_model_len)?, Some(text)),
            Prompt::Tokens(tokens) => (tokens, None),
        };
        prompt_tokens += tokens.len() * n;
        if prompt_tokens > MAX_PROMPT_TOKENS {
            return Err(request
                .get("prompt")
                .invalid(format!("times `n` is over {MAX_PROMPT_TOKENS} tokens; send fewer")));
        }
        if echo {
            let text = text.map_or_else(|| tokenizer.decode(&tokens, false), Ok);
            echoes.push(Echo {
                text: text.map_err(|error| ApiError::invalid("prompt", error.to_string()))?,
                tokens: tokens.clone(),
            });
        }
        encoded.push(tokens);
    }
    let format_of_answer = CompletionFormat {
        envelope: Envelope::new(model, "cmpl-", "text_completion", delivery),
        choices: Choices {
            model: model.clone(),
            echoes,
            n,
            has_logprobs: settings.request.logprobs.is_some(),
            skips_special: settings.request.skip_special_tokens,
            offsets: vec![None; encoded.len() * n],
        },
    };
    Ok(Job {
        model: model.clone(),
        settings,
        prompts: encoded,
        n,
        constraint: format.as_ref().map(AnswerFormat::constraint),
        expect: Expect::Verbatim,
        stream: delivery.stream,
        format: format_of_answer,
    })
}

pub(super) struct CompletionFormat {
    envelope: Envelope,
    choices: Choices,
}

impl Format for CompletionFormat {
    fn whole(mut self, choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        self.envelope.whole(choices.into_iter().map(|all| self.choices.write(all)), usage)
    }

    fn stream(&mut self, delta: Delta, events: &mut Events) {
        self.envelope.chunk(self.choices.write(delta), events);
    }

    fn close_stream(&mut self, usage: Usage, events: &mut Events) {
        self.envelope.close(usage, events);
    }
}

struct Choices {
    model: Arc<Model>,
    /// One for each prompt, or none at all.
    echoes: Vec<Echo>,
    n: usize,
    has_logprobs: bool,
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
}

impl Choices {
    fn write(&mut self, delta: Delta) -> Choice {
        let tokenizer = self.model.engine.tokenizer();
        let (mut text, mut logprobs) = (String::new(), Logprobs::default());
        let offset = self.offsets[delta.choice].get_or_insert_with(|| {
            if let Some(echo) = self.echoes.get(delta.choice / self.n) {
                text.push_str(&echo.text);
                if self.has_logprobs {
                    logprobs.push_prompt(tokenizer, echo, &delta.prompt_scores);
                }
            }
            Offset { chars: text.chars().count(), unfinished: Vec::new() }
        });
        for (id, scores) in &delta.scored {
            logprobs.push(tokenizer, *id, Some(scores), offset.chars);
            if !(self.skips_special && tokenizer.is_special(*id)) {
                offset.advance(tokenizer.token_bytes(*id));
            }
        }
        text.extend(
            delta.parts.into_iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None }),
        );
        Choice {
            index: delta.choice,
            text,
            logprobs: self.has_logprobs.then_some(logprobs),
            finish_reason: delta.finish,
        }
    }
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    text_offset: Vec<usize>,
}

/// The most probable tokens, and the actual one if it is not among them.
#[derive(Serialize)]
struct Top(#[serde(serialize_with = "as_map")] Vec<(String, f32)>);

fn as_map<S: Serializer>(entries: &[(String, f32)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(token, logprob)| (token, logprob)))
}

impl Logprobs {
    fn push(&mut self, tokenizer: &Tokenizer, id: u32, scores: Option<&Scores>, offset: usize) {
        let top = |scores: &Scores| {
            let mut top = Vec::new();
            for &(id, logprob) in scores.top.iter().chain([&(id, scores.logprob)]) {
                let token = token_text(tokenizer.token_bytes(id));
                if top.iter().all(|(other, _)| *other != token) {
                    top.push((token, finite(logprob)));
                }
            }
            Top(top)
        };
        self.tokens.push(token_text(tokenizer.token_bytes(id)));
        self.token_logprobs.push(scores.map(|scores| finite(scores.logprob)));
        self.top_logprobs.push(scores.map(top));
        self.text_offset.push(offset);
    }

    /// A BOS token or a leading space that the tokenizer added is not in the text, and takes no room there.
    fn push_prompt(&mut self, tokenizer: &Tokenizer, echo: &Echo, scores: &[Scores]) {
        let (mut rest, mut offset) = (echo.text.as_bytes(), Offset::default());
        for (position, &id) in echo.tokens.iter().enumerate() {
            self.push(tokenizer, id, position.checked_sub(1).and_then(|before| scores.get(before)), offset.chars);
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
