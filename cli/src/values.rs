//! Parsers of flags' values, each of which says what it expected.

use std::time::Duration;

use serde_json::{Map, Value};

const MAX_SECONDS: f64 = 86_400.0;

/// Parses a count of at least 1, small enough that sizes derived from it cannot overflow.
pub fn positive(text: &str) -> Result<usize, String> {
    match text.parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX)),
    }
}

/// Parses a share of a whole.
pub fn share(text: &str) -> Result<f64, String> {
    match text.parse::<f64>() {
        Ok(share) if share > 0.0 && share <= 1.0 => Ok(share),
        _ => Err("expected a number above 0 and at most 1, such as 0.9".to_owned()),
    }
}

/// Parses a number in a closed range.
pub fn within(text: &str, low: f32, high: f32) -> Result<f32, String> {
    let number = text.parse().ok().filter(|number| (low..=high).contains(number));
    number.ok_or_else(|| format!("expected a number from {low} to {high}"))
}

/// Parses a time in seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=MAX_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("expected seconds from 0.001 to {MAX_SECONDS}"))
}

/// Parses a JSON object.
pub fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!(r#"expected a JSON object, such as {{"name": false}}: {error}"#))
}

/// Refuses a URL, for which a worker would wait as for a host that is not up yet.
pub fn address(text: &str) -> Result<String, &'static str> {
    if text.contains('/') {
        Err("expected HOST:PORT with no scheme or path, such as 10.0.0.1:29500")
    } else {
        Ok(text.to_owned())
    }
}
