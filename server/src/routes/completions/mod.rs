//! `/v1/completions`.

mod output;

use std::sync::Arc;

use serde_json::Value;
use warpline_engine::{MAX_TOP_LOGPROBS, Request};

use self::output::CompletionFormat;
use super::answer::Job;
use super::envelope::{Delivery, Envelope};
use super::tokenize::decode;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::lanes::Turn;
use crate::media;
use crate::model::Model;
use crate::prompt::{AnswerFormat, Constraint, Guidance, encode_text};
use crate::sampling::{self, Settings};

const DEFAULT_MAX_TOKENS: usize = 16;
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
        let logprobs = request.get("logprobs").count(0..=MAX_TOP_LOGPROBS)?;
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
            format: AnswerFormat::parse(request, None)?,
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
    media::refuse(field)?;
    if field.value().is_some_and(Value::is_array) {
        field.list(usize::MAX, |part| {
            if part.value().is_some_and(Value::is_object) { media::refuse(part) } else { Ok(()) }
        })?;
    }
    match field.value().and_then(|list| list.get(0)) {
        Some(Value::String(_) | Value::Array(_)) => field.required(|field| field.list(most, read)),
        _ => Ok(vec![read(field)?]),
    }
}

pub(super) fn prepare(request: CompletionRequest, model: &Arc<Model>, turn: &Turn) -> Result<Job<CompletionFormat>> {
    let (tokenizer, info) = (model.engine.tokenizer(), model.engine.info());
    let CompletionRequest { prompts, settings, n, echo, add_special_tokens, format, delivery } = request;
    let envelope = Envelope::new(model, "cmpl-", "text_completion", delivery);
    let mut answer = CompletionFormat::new(envelope, &settings.request, prompts.len(), n);
    let (mut encoded, mut prompt_tokens, mut decoded_bytes) = (Vec::new(), 0, 0);
    for prompt in prompts {
        let (tokens, text) = match prompt {
            Prompt::Text(text) => {
                let echoed = echo.then(|| text.clone());
                (encode_text(tokenizer, text, add_special_tokens, info.max_model_len, turn)?, echoed)
            }
            Prompt::Tokens(tokens) if echo => {
                let text = decode(tokenizer, &tokens, "prompt", &mut decoded_bytes, turn)?;
                (tokens, Some(text))
            }
            Prompt::Tokens(tokens) => (tokens, None),
        };
        prompt_tokens += tokens.len() * n;
        if prompt_tokens > MAX_PROMPT_TOKENS {
            let message = format!("`prompt` times `n` is over {MAX_PROMPT_TOKENS} tokens; send fewer");
            return Err(ApiError::invalid("prompt", message));
        }
        if let Some(text) = text {
            answer.echo(text, tokens.clone())?;
        }
        answer.add_prompt(&tokens);
        encoded.push(tokens);
    }
    Ok(Job {
        model: model.clone(),
        settings,
        prompts: encoded,
        n,
        guidance: Guidance {
            constraint: Constraint::of_text(&model.prompter.syntax, format).check()?,
            ..Guidance::default()
        },
        stream: delivery.stream,
        format: answer,
    })
}
