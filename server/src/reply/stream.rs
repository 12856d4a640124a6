//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use super::Format;
use super::deltas::Deltas;

/// Events that are ready go out together, up to about this much.
const WRITE_BYTES: usize = 32 << 10;
/// An answer that keeps more than this may write it all in one event, which would hold up an async worker.
const SMALL_BYTES: usize = 1 << 20;

/// The bytes of the events that will be written next.
#[derive(Default)]
pub(crate) struct Events(Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.reserve(512);
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("events have only string keys");
        self.0.extend_from_slice(b"\n\n");
    }

    pub fn named(&mut self, name: &str, data: &impl Serialize) {
        self.0.extend_from_slice(format!("event: {name}\n").as_bytes());
        self.data(data);
    }

    pub fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

pub(crate) fn respond(deltas: Deltas, mut format: impl Format, keep_alive: Duration) -> Response {
    let mut events = Events::default();
    format.open_stream(&mut events);
    // Ticking costs a token nothing, where a timer that each token resets would take a lock.
    let mut ticks = interval_at(Instant::now() + keep_alive / 2, keep_alive / 2);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let writer = Box::new(Writer { deltas, format, events, ticks, is_quiet: false, is_over: false });
    let writes = stream::unfold(writer, async |mut writer| Some((Ok::<_, Infallible>(writer.next().await?), writer)));
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(writes)).into_response()
}

struct Writer<F> {
    deltas: Deltas,
    format: F,
    events: Events,
    ticks: Interval,
    /// Whether nothing was written since the latest tick.
    is_quiet: bool,
    is_over: bool,
}

impl<F: Format> Writer<F> {
    /// Waits for something to write, and adds whatever else is ready by then.
    async fn next(&mut self) -> Option<Vec<u8>> {
        while !self.is_over && self.events.0.len() < WRITE_BYTES {
            let delta = if self.events.0.is_empty() {
                tokio::select! {
                    biased;
                    delta = self.deltas.next_for(&mut self.format) => delta,
                    _ = self.ticks.tick() => {
                        if std::mem::replace(&mut self.is_quiet, true) {
                            self.events.0.extend_from_slice(b": keep-alive\n\n");
                        }
                        continue;
                    }
                }
            } else {
                let Some(delta) = self.deltas.next_for(&mut self.format).now_or_never() else { break };
                delta
            };
            self.is_over = !matches!(delta, Some(Ok(_)));
            let is_large = match &delta {
                Some(Ok(delta)) => !delta.prompt_scores.is_empty(),
                _ => self.deltas.kept.bytes() > SMALL_BYTES,
            };
            let write = || match delta {
                Some(Ok(delta)) => self.format.stream(delta, &mut self.events),
                Some(Err(error)) => self.format.fail_stream(&error, &mut self.events),
                None => self.format.close_stream(self.deltas.usage(), &mut self.events),
            };
            if is_large { tokio::task::block_in_place(write) } else { write() }
        }
        self.is_quiet = false;
        Some(std::mem::take(&mut self.events.0)).filter(|bytes| !bytes.is_empty())
    }
}
