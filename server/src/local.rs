//! The routes without a socket.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use warpline_engine::Engine;

use crate::app::App;
use crate::error::ApiError;
use crate::model::Model;
use crate::{Error, ModelOptions, Options, metrics, routes};

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Answers requests as a [`Server`](crate::Server) would, within this process. Each carries a `T` for the caller.
pub struct Local<T> {
    answers: JoinSet<(T, u16, Bytes)>,
    routes: Router,
    runtime: Runtime,
}

impl<T: Send + 'static> Local<T> {
    /// Requests call the model `model_name`.
    pub fn new(engine: Engine, model_name: &str, options: ModelOptions) -> Result<Self, Error> {
        let unused = Duration::from_secs(60);
        let settings = Options {
            host: String::new(),
            port: 0,
            model_name: model_name.to_owned(),
            api_key: None,
            allowed_origins: Vec::new(),
            read_timeout: unused,
            stream_keep_alive: unused,
            drain_timeout: unused,
        };
        let (runtime, app) = (crate::new_runtime()?, Arc::new(App::new(settings, Vec::new())));
        app.start(Model::new(engine.clone(), model_name, options));
        runtime.spawn(metrics::keep_up(app.metrics.clone(), engine.clone()));
        let routes = routes::router(&app);
        runtime.spawn(async move {
            crate::failed(&engine).await;
            app.advance(crate::Phase::Stopped);
        });
        Ok(Self { answers: JoinSet::new(), routes, runtime })
    }

    /// Starts a request. Where a server would answer 429, it waits and tries again.
    pub fn post(&mut self, url: String, body: Vec<u8>, tag: T) {
        let (routes, body) = (self.routes.clone(), Bytes::from(body));
        let answer = async move {
            loop {
                let response = respond(routes.clone(), &url, body.clone()).await;
                let status = response.status();
                if status != StatusCode::TOO_MANY_REQUESTS {
                    let json = to_bytes(response.into_body(), usize::MAX).await.expect("an answer's body cannot fail");
                    return (tag, status.as_u16(), json);
                }
                tokio::time::sleep(RETRY_AFTER).await;
            }
        };
        self.answers.spawn_on(answer, self.runtime.handle());
    }

    /// Waits for any request to end, and gives its tag, status and body. `None` if none is under way.
    pub fn next_answer(&mut self) -> Option<(T, u16, impl AsRef<[u8]> + use<T>)> {
        Some(self.runtime.block_on(self.answers.join_next())?.expect("a route does not panic"))
    }
}

async fn respond(routes: Router, url: &str, body: Bytes) -> Response {
    match Request::post(url).body(Body::from(body)) {
        Ok(request) => TowerToHyperService::new(routes).call(request).await.into_response(),
        Err(_) => ApiError::invalid("url", "`url` must be a path, such as /v1/chat/completions").into_response(),
    }
}
