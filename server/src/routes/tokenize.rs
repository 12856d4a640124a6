//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::json;

use crate::app::{App, Model};
use crate::error::Result;
use crate::field::Field;
use crate::prompt::{Conversation, Dialect, Message, encode_text};
use crate::reply::{json_response, to_json};

/// Text may be longer than the context: finding that out is what these routes are for.
const MAX_TOKENS: usize = 1 << 20;

pub(super) async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let encode = |model: &Arc<Model>, request: &Field| {
        let (prompt, messages) = (request.get("prompt"), request.get("messages"));
        let tokens = match (prompt.string()?, messages.value()) {
            (Some(text), None) => {
                let add_special = request.get("add_special_tokens").boolean()?.unwrap_or(true);
                encode_text(model.engine.tokenizer(), text, add_special, MAX_TOKENS)?
            }
            (None, Some(_)) => {
                Conversation::parse(request, Message::parse_all(&messages)?, Dialect::Chat)?
                    .encode(model, MAX_TOKENS)?
                    .0
            }
            _ => return Err(prompt.invalid("or `messages` is required, and not both")),
        };
        Ok(to_json(
            &json!({"count": tokens.len(), "max_model_len": model.engine.info().max_model_len, "tokens": tokens}),
        ))
    };
    app.read(body, encode).await.map(json_response)
}

pub(super) async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response> {
    let decode = |model: &Arc<Model>, request: &Field| {
        let field = request.get("tokens");
        let tokens = field.required(|field| field.token_ids(MAX_TOKENS, model.engine.info().vocabulary))?;
        let text = model.engine.tokenizer().decode(&tokens, false);
        Ok(to_json(&json!({"prompt": text.map_err(|error| field.invalid(format!("cannot be decoded: {error}")))?})))
    };
    app.read(body, decode).await.map(json_response)
}
