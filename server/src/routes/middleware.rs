//! What happens around every route: request ids, the log line, the API key and CORS.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tracing::Instrument;

use crate::app::App;
use crate::error::{ApiError, Result};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
const MAX_REQUEST_ID_BYTES: usize = 128;

/// Gives the request an id, and logs and counts its answer. Of the client's own words only a plain id is logged,
/// and a path that was not found.
pub(super) async fn observe(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let arrived = Instant::now();
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| is_plain_id(id));
    let id = given.map_or_else(|| crate::new_id("req_"), str::to_owned);
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    let span = tracing::info_span!("request", %id, %route);
    let uri = request.uri().clone();

    let mut response = next.run(request).instrument(span.clone()).await;

    let id_header = HeaderValue::try_from(&id).expect("a plain id is a header value");
    if uri.path().starts_with("/v1/messages") {
        response.headers_mut().insert(ANTHROPIC_REQUEST_ID, id_header.clone());
        if let Some(mut body) = response.extensions().get::<ApiError>().map(ApiError::anthropic_body) {
            body["request_id"] = id.into();
            *response.body_mut() = body.to_string().into();
            response.headers_mut().remove(header::CONTENT_LENGTH);
        }
    }
    response.headers_mut().insert(REQUEST_ID, id_header);
    let (status, ms) = (response.status().as_u16(), arrived.elapsed().as_millis() as u64);
    match response.extensions().get::<ApiError>() {
        Some(error) if !is_health(&route) => {
            let path = matches!(status, 404 | 405).then(|| format!("{:.200}", uri.path()));
            tracing::info!(parent: &span, status, path, code = error.code, param = error.param, ms, "refused");
        }
        _ => tracing::debug!(parent: &span, status, ms, "answered"),
    }
    app.metrics.count_response(route, status);
    response
}

fn is_health(path: &str) -> bool {
    matches!(path, "/health" | "/ping")
}

fn is_plain_id(id: &str) -> bool {
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
}

/// Asks for a key, if there is one, on every route but those that monitoring uses.
pub(super) async fn authorize(State(app): State<Arc<App>>, request: Request, next: Next) -> Result<Response> {
    let path = request.uri().path();
    if !(app.keys.is_empty() || is_health(path) || path == "/metrics") {
        let bearer = request.headers().get(header::AUTHORIZATION).and_then(bearer_token);
        let given = [bearer, request.headers().get("x-api-key").map(HeaderValue::as_bytes)];
        // Digests have one length, so the time taken does not give away the key's.
        let is_key = |given| app.keys.iter().any(|key| Sha256::digest(given).ct_eq(&Sha256::digest(key)).into());
        if !given.into_iter().flatten().any(is_key) {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
    }
    Ok(next.run(request).await)
}

fn bearer_token(authorization: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = authorization.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

pub(super) fn cors(origins: Vec<String>) -> CorsLayer {
    let allows = move |origin: &HeaderValue, _: &_| {
        origins.iter().any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/'))
    };
    CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(allows))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([REQUEST_ID, ANTHROPIC_REQUEST_ID, header::RETRY_AFTER])
}
