//! The routes, and the few that are too small for a file.

mod answer;
mod chat;
mod completions;
mod envelope;
mod messages;
mod middleware;
mod responses;
#[cfg(test)]
mod tests;
mod tokenize;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::from_fn_with_state;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};

use self::answer::answer;
use self::chat::ChatRequest;
use self::completions::CompletionRequest;
use self::messages::MessageRequest;
use self::responses::ResponseRequest;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::model::Model;

pub(crate) fn router(app: &Arc<App>) -> Router {
    let mut router = Router::new()
        .route("/v1/chat/completions", post(|State(app), body| answer(app, body, ChatRequest::parse, chat::prepare)))
        .route(
            "/v1/completions",
            post(|State(app), body| answer(app, body, CompletionRequest::parse, completions::prepare)),
        )
        .route("/v1/responses", post(|State(app), body| answer(app, body, ResponseRequest::parse, responses::prepare)))
        .route("/v1/messages", post(|State(app), body| answer(app, body, MessageRequest::parse, messages::prepare)))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(show_model))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/tokenizer_info", get(tokenize::info))
        .route("/version", get(Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/health", get(health))
        .route("/ping", get(health).post(health))
        .route("/metrics", get(metrics))
        .fallback(async |method: Method, uri: Uri| no_route(StatusCode::NOT_FOUND, "unknown_route", &method, &uri))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", &method, &uri)
        })
        .layer(from_fn_with_state(app.clone(), middleware::authorize));
    if !app.options.allowed_origins.is_empty() {
        router = router.layer(middleware::cors(app.options.allowed_origins.clone()));
    }
    router.layer(from_fn_with_state(app.clone(), middleware::observe)).with_state(app.clone())
}

fn no_route(status: StatusCode, code: &'static str, method: &Method, uri: &Uri) -> ApiError {
    let known = "POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /tokenize and /detokenize, \
                 and GET /v1/models, /tokenizer_info, /version, /health, /ping and /metrics";
    ApiError::new(status, code, format!("there is no route {method} {:.200}; this server has {known}", uri.path()))
}

async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.model().map(|_| Json(json!({"status": "ok"})))
}

async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    let text = app.metrics.render(app.engine());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn list_models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let model = app.model()?;
    let data = Value::from_iter(model.names().map(|name| describe(&model, name)));
    let (first, last) = (model.names().next(), model.names().last());
    Ok(Json(json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})))
}

async fn show_model(State(app): State<Arc<App>>, id: Result<Path<String>, PathRejection>) -> Result<Json<Value>> {
    let model = app.model()?;
    let Path(id) = id.map_err(|_| ApiError::invalid("model", "the model's id is not valid UTF-8"))?;
    model.check_name(&id)?;
    Ok(Json(describe(&model, &id)))
}

/// With the fields of both OpenAI's and Anthropic's clients.
fn describe(model: &Model, name: &str) -> Value {
    let created_at = DateTime::from_timestamp(model.created as i64, 0).unwrap_or_default();
    json!({
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "warpline",
        "type": "model",
        "display_name": name,
        "created_at": created_at.to_rfc3339_opts(SecondsFormat::Secs, true),
        "max_model_len": model.engine.info().max_model_len,
    })
}
