//! The fields that say how to generate, which all generating routes share.

use serde_json::Value;
use warpline_engine::{MAX_STOP_BYTES, MAX_STOP_STRINGS, MAX_TOKEN_LIST, Request, SamplingParams};

use crate::error::Result;
use crate::field::{Field, as_integer};

const MAX_N: usize = 128;
const MAX_SALT_BYTES: usize = 4096;

/// Fields that would change the reply, and so cannot be ignored.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("allowed_token_ids", "use `logit_bias`"),
    ("bad_words", "use `logit_bias`"),
    ("include_stop_str_in_output", "leave it out"),
    ("moderation", "check the text before sending it"),
    ("prompt_logprobs", "use `echo` with `logprobs` on /v1/completions"),
    ("truncate_prompt_tokens", "shorten the prompt"),
    ("use_beam_search", "use `n`"),
];

/// How every reply to a request is generated.
#[derive(Debug)]
pub(crate) struct Settings {
    /// It has no prompt, and no grammar yet.
    pub request: Request,
    pub cache_salt: Option<String>,
    pub priority: i64,
}

impl Settings {
    /// Roughly what the engine holds for them: a stop string has a table of eight times its size.
    pub fn size_bytes(&self) -> usize {
        9 * self.request.stop.iter().map(String::len).sum::<usize>()
    }
}

/// Reads all but the length and the logprobs, which each route spells in its own way and gives in `own`.
pub(crate) fn parse(request: &Field, vocabulary: usize, own: Request) -> Result<Settings> {
    request.refuse(UNSUPPORTED)?;
    // These change nothing here, but have a type.
    for key in ["user", "safety_identifier", "prompt_cache_key", "service_tier"] {
        request.get(key).string()?;
    }
    request.get("metadata").object().and(request.get("store").boolean())?;
    let number = |key, range, default| request.get(key).number(range).map(|number| number.unwrap_or(default));
    let top_k = |value| as_integer(value).filter(|&k| k >= -1).map(|k| k.clamp(0, vocabulary as i128) as u32);
    let seed = |value| as_integer(value).filter(|seed| (i64::MIN.into()..=u64::MAX.into()).contains(seed));
    let sampling = SamplingParams {
        temperature: number("temperature", 0.0..=2.0, 1.0)?,
        top_p: number("top_p", 0.0..=1.0, 1.0)?,
        top_k: request.get("top_k").read("a positive integer, or 0 or -1 for all", top_k)?.filter(|&k| k > 0),
        min_p: number("min_p", 0.0..=1.0, 0.0)?,
        seed: request.get("seed").read("a 64-bit integer", seed)?.map(|seed| seed as u64),
        repetition_penalty: number("repetition_penalty", 0.01..=100.0, 1.0)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, 0.0)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, 0.0)?,
        logit_bias: logit_bias(&request.get("logit_bias"), vocabulary)?,
    };
    // An empty salt is most likely an unset variable, and must not pass for a private cache.
    let salt = |value: &Value| value.as_str().filter(|salt| (1..=MAX_SALT_BYTES).contains(&salt.len())).map(From::from);
    let cache_salt = request.get("cache_salt").read(format_args!("a string of 1 to {MAX_SALT_BYTES} bytes"), salt)?;
    let priority =
        request.get("priority").read("a 64-bit integer", |value| as_integer(value)?.try_into().ok())?.unwrap_or(0);
    let request = Request {
        sampling,
        min_tokens: request.get("min_tokens").count(0..=usize::MAX)?.unwrap_or(0),
        stop: stop(&request.get("stop"))?,
        stop_token_ids: request.get("stop_token_ids").token_ids(MAX_TOKEN_LIST, vocabulary)?.unwrap_or_default(),
        ignore_eos: request.get("ignore_eos").flag()?,
        skip_special_tokens: request.get("skip_special_tokens").boolean()?.unwrap_or(true),
        ..own
    };
    Ok(Settings { request, cache_salt, priority })
}

/// The number of replies to each prompt.
pub(crate) fn parse_n(request: &Field) -> Result<usize> {
    let n = request.get("n").count(1..=MAX_N)?.unwrap_or(1);
    let best_of = request.get("best_of");
    match best_of.count(0..=usize::MAX)? {
        Some(count) if count != n => Err(best_of.invalid("is not supported unless it equals `n`")),
        _ => Ok(n),
    }
}

pub(crate) fn stop(field: &Field) -> Result<Vec<String>> {
    let read = |field: &Field| {
        let fits =
            |value: &Value| value.as_str().filter(|text| (1..=MAX_STOP_BYTES).contains(&text.len())).map(From::from);
        field.required(|field| field.read(format_args!("a string of 1 to {MAX_STOP_BYTES} bytes"), fits))
    };
    match field.value() {
        None | Some(Value::Array(_)) => Ok(field.list(MAX_STOP_STRINGS, read)?.unwrap_or_default()),
        Some(_) => Ok(vec![read(field)?]),
    }
}

fn logit_bias(field: &Field, vocabulary: usize) -> Result<Vec<(u32, f32)>> {
    let Some(entries) = field.object()? else { return Ok(Vec::new()) };
    if entries.len() > MAX_TOKEN_LIST {
        return Err(field.invalid(format!("has {} entries; the limit is {MAX_TOKEN_LIST}", entries.len())));
    }
    let read = |(id, bias): (&String, &Value)| {
        let not_a_token =
            || field.invalid(format!("has the key `{id:.40}`; token ids go from 0 to {}", vocabulary - 1));
        let id = id.parse::<u32>().ok().filter(|&id| (id as usize) < vocabulary).ok_or_else(not_a_token)?;
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0);
        Ok((id, bias.ok_or_else(|| field.invalid("must hold numbers from -100 to 100"))? as f32))
    };
    entries.iter().map(read).collect()
}
