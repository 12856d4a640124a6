//! `/tokenize`, `/detokenize` and `/tokenizer_info`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::json;
use warpline_engine::Tokenizer;

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::json::escaped_bytes;
use crate::lanes::Turn;
use crate::media;
use crate::model::Model;
use crate::prompt::{Conversation, encode_text};
use crate::reply::{json_response, to_json};

/// Text may be longer than the context: finding that out is what these routes are for.
pub(super) const MAX_TOKENS: usize = 1 << 20;
/// Of the text that one request's token ids become. A token may have hundreds of bytes.
const MAX_DECODED_BYTES: usize = 16 << 20;

enum Source {
    Text { text: String, add_special: bool },
    Chat(Box<Conversation>),
}

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

pub(super) async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let parse = |request: &Field, _| {
        let prompt = request.get("prompt");
        media::refuse(&prompt)?;
        match (prompt.string()?, request.get("messages").value()) {
            (Some(text), None) => {
                let add_special = request.get("add_special_tokens").boolean()?.unwrap_or(true);
                Ok(Source::Text { text: text.to_owned(), add_special })
            }
            (None, Some(_)) => Ok(Source::Chat(Conversation::parse(request, &super::chat::DIALECT)?.into())),
            _ => Err(prompt.invalid("or `messages` is required, and not both")),
        }
    };
    let encode = |source, model: &Arc<Model>, turn: &Turn| {
        let tokens = match source {
            Source::Text { text, add_special } => {
                encode_text(model.engine.tokenizer(), text, add_special, MAX_TOKENS, turn)?
            }
            Source::Chat(conversation) => model.prompter.encode(*conversation, MAX_TOKENS, turn)?,
        };
        Ok(to_json(&Tokenized { count: tokens.len(), max_model_len: model.engine.info().max_model_len, tokens }))
    };
    respond(&app, app.read(body, parse, encode).await?)
}

pub(super) async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let parse =
        |request: &Field, vocabulary| request.get("tokens").required(|ids| ids.token_ids(MAX_TOKENS, vocabulary));
    let write = |tokens: Vec<u32>, model: &Arc<Model>, turn: &Turn| {
        Ok(to_json(&json!({"prompt": decode(model.engine.tokenizer(), &tokens, "tokens", &mut 0, turn)?})))
    };
    respond(&app, app.read(body, parse, write).await?)
}

pub(super) async fn info(State(app): State<Arc<App>>) -> Result<Response> {
    let model = app.model()?;
    let (tokenizer, info) = (model.engine.tokenizer(), model.engine.info());
    let mut answer = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": info.max_model_len,
        "chat_template": tokenizer.template_source(),
        "bos_token": null,
        "eos_token": info.eos_token_ids.first().and_then(|&id| tokenizer.decode(&[id], false).ok()),
        "pad_token": null,
        "unk_token": null,
    });
    tokenizer.named_tokens().iter().for_each(|(name, text)| answer[name] = text.as_str().into());
    respond(&app, to_json(&answer))
}

fn respond(app: &App, json: Vec<u8>) -> Result<Response> {
    app.answers.share(0)?.attach(json).map(json_response)
}

/// The text of the ids in the field `param`. `total_bytes` counts all that the request has had decoded.
pub(super) fn decode(
    tokenizer: &Tokenizer,
    ids: &[u32],
    param: &str,
    total_bytes: &mut usize,
    turn: &Turn,
) -> Result<String> {
    let invalid = |problem| ApiError::invalid(param, format!("`{param}` {problem}"));
    for &id in ids {
        *total_bytes += escaped_bytes(tokenizer.token_bytes(id));
        if *total_bytes > MAX_DECODED_BYTES {
            return Err(invalid(format!("would make over {} MiB of text; send fewer", MAX_DECODED_BYTES >> 20)));
        }
    }
    if ids.len() > MAX_TOKENS {
        return Err(invalid(format!("has {} tokens to decode; the limit is {MAX_TOKENS}", ids.len())));
    }
    turn.claim(*total_bytes)?;
    tokenizer.decode(ids, false).map_err(|error| invalid(format!("cannot be decoded: {error}")))
}
