//! Seeded random requests, each of which must get 200 or 400 in bounded time and memory.
//!
//! `WARPLINE_FUZZ_SEEDS=1000..9000` runs other seeds than the usual ones, and `--nocapture` shows each cost.
#![cfg(target_os = "linux")]

use std::ops::Range;

use rand::prelude::*;
use serde_json::{Map, Value, json};

use super::metered::{send, serve};
use super::scripted::cued;
use super::server::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, merged};

const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const DEFINITIONS: usize = 24;
const TYPES: [&str; 7] = ["object", "array", "string", "integer", "number", "boolean", "null"];
const FORMATS: [&str; 8] = ["date", "date-time", "time", "uuid4", "url", "email", "password", "duration"];
const ATOMS: [&str; 14] =
    ["a", "bc", ".", r"\d", r"\w", r"\s", r"\p{L}", "[a-m]", "[^x]", "(a|b)", "(.*a)", "(?i:k)", "(a{9}){9}", "é"];
const REPEATS: [&str; 9] = ["", "", "*", "+", "?", "{3}", "{30}", "{0,999}", "{99999}"];
const NUMBERS: [f64; 10] = [0.0, 1.0, -1.0, 0.5, 7.0, 1e9, -1e18, 1e-300, 1e308, 0.123456789];
const COUNTS: [u64; 8] = [0, 1, 1, 2, 5, 1000, 1 << 31, u64::MAX];

/// Sends the request that `make` gives for each seed. Unless both fates are common, the requests are poor ones.
fn fuzz(usual: Range<u64>, make: impl Fn(&mut StdRng) -> (&'static str, Value)) {
    let given = std::env::var("WARPLINE_FUZZ_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("seeds are given like 0..100");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (server, mut fates) = (serve(&["--max-model-len", "2048"]), [0, 0]);
    for seed in given.clone().unwrap_or(usual) {
        let (path, body) = make(&mut StdRng::seed_from_u64(seed));
        let (status, text) = send(&server, &format!("seed {seed}"), path, body.to_string());
        let is_sound = matches!(status, 200 | 400) && !text.contains("grammar_timeout");
        assert!(is_sound, "seed {seed} got {status} {text:.300} for {:.2000}", body.to_string());
        fates[usize::from(status == 400)] += 1;
    }
    assert!(given.is_some() || fates[0].min(fates[1]) * 6 > fates[0] + fates[1], "{fates:?}");
}

fn one_of<T: Copy>(random: &mut StdRng, items: &[T]) -> T {
    *items.choose(random).unwrap()
}

/// Writes schemas of about `parts` parts, which refer mostly to the definitions after `definition`.
struct Schemas<'a> {
    random: &'a mut StdRng,
    parts: usize,
    definition: usize,
}

impl Schemas<'_> {
    /// Mostly a few, and now and then as many as are left.
    fn width(&mut self) -> usize {
        let most = if self.random.random_ratio(1, 8) { self.parts.max(1) } else { 3 };
        self.random.random_range(1..=most)
    }

    fn list(&mut self, kind: &str, depth: usize) -> Vec<Value> {
        (0..self.width()).map(|_| self.schema(kind, depth + 1)).collect()
    }

    fn pattern(&mut self) -> String {
        let piece = |random: &mut StdRng| [one_of(random, &ATOMS), one_of(random, &REPEATS)].concat();
        (0..self.width()).map(|_| piece(self.random)).collect()
    }

    fn member(&mut self, depth: usize) -> Value {
        let kind = one_of(self.random, &["object", "object", "object", "array", "string", "integer", "number"]);
        self.schema(kind, depth + 1)
    }

    /// Most of its keywords suit `kind`, so that merging them leaves something.
    fn schema(&mut self, kind: &str, depth: usize) -> Value {
        self.parts = self.parts.saturating_sub(1);
        let mut keywords = vec![("type", kind.into())];
        let is_leaf = self.parts == 0 || depth > 6;
        if is_leaf && kind == "object" {
            keywords.push(self.reference());
        }
        for _ in 0..if is_leaf { 0 } else { self.random.random_range(1..4) } {
            keywords.push(if self.random.random_ratio(1, 3) {
                self.applicator(kind, depth)
            } else {
                self.rule(kind, depth)
            });
        }
        keywords.shuffle(self.random);
        keywords.truncate(keywords.len() - usize::from(self.random.random_ratio(1, 5)));
        Value::from_iter(keywords)
    }

    fn reference(&mut self) -> (&'static str, Value) {
        let next = if self.random.random_ratio(1, 300) { 0 } else { self.definition + self.random.random_range(1..3) };
        ("$ref", format!("#/$defs/d{}", next.min(DEFINITIONS)).into())
    }

    fn applicator(&mut self, kind: &str, depth: usize) -> (&'static str, Value) {
        match (self.random.random_range(0..20), kind) {
            (0, _) => ("oneOf", self.list(kind, depth).into()),
            (1, _) => ("type", (0..self.width()).map(|_| one_of(self.random, &TYPES)).chain([kind]).collect()),
            (2..7, _) => ("allOf", self.list(kind, depth).into()),
            (7..13, "object") => self.reference(),
            (7..13, "string") => ("enum", (0..self.width() * 9).map(|index| format!("w{index}")).collect()),
            (7..13, "integer") => ("enum", (0..self.width() * 9).collect()),
            _ => ("anyOf", self.list(kind, depth).into()),
        }
    }

    fn rule(&mut self, kind: &str, depth: usize) -> (&'static str, Value) {
        let names = |count| (0..count).map(|index| format!("p{index}"));
        let counted = |random: &mut StdRng, keywords| (one_of(random, keywords), one_of(random, &COUNTS).into());
        match (kind, self.random.random_range(0..12)) {
            ("object", 0) => counted(self.random, &["minProperties", "maxProperties"]),
            ("object", 1) => ("required", names(self.width()).collect()),
            ("object", 2) => ("additionalProperties", false.into()),
            ("object", 3) => ("additionalProperties", self.member(depth)),
            ("object", 4) => (
                "patternProperties",
                names(self.width()).map(|name| (format!("^{name}-{}", self.pattern()), self.member(depth))).collect(),
            ),
            ("object", 5) => ("propertyNames", json!({"enum": names(self.width()).collect::<Value>()})),
            ("object", _) => ("properties", names(self.width()).map(|name| (name, self.member(depth))).collect()),
            ("array", 0..3) => counted(self.random, &["minItems", "maxItems"]),
            ("array", 3..6) => ("prefixItems", (0..self.width()).map(|_| self.member(depth)).collect()),
            ("array", _) => ("items", self.member(depth)),
            ("string", 0..4) => counted(self.random, &["minLength", "maxLength"]),
            ("string", 4..7) => ("format", one_of(self.random, &FORMATS).into()),
            ("string", _) => ("pattern", self.pattern().into()),
            (_, 0..3) => ("multipleOf", one_of(self.random, &[0.01, 3.0, 99991.0, 399_999_959.0]).into()),
            _ => {
                let bound = one_of(self.random, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]);
                (bound, one_of(self.random, &NUMBERS).into())
            }
        }
    }
}

#[test]
fn any_schema_is_served_or_refused_at_a_bounded_cost() {
    fuzz(0..120, |random| {
        let (used, parts) = (one_of(random, &[0, 0, 2, 8, DEFINITIONS]), one_of(random, &[3, 3, 10, 30, 300]));
        let mut write =
            |definition| Schemas { random, parts: 1 + parts / (1 + used / 4), definition }.schema("object", 0);
        let mut schema = write(0);
        let define = |index| (format!("d{index}"), if (1..used).contains(&index) { write(index) } else { json!({}) });
        schema["$defs"] = (0..=DEFINITIONS).map(define).collect();
        schema["$defs"]["d0"] = json!({"$ref": "#"});
        let fields = if random.random_ratio(1, 4) {
            json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}], "tool_choice": "required"})
        } else {
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
        };
        (CHAT, merged(&merged(&cued("A"), fields), json!({"max_tokens": 16, "temperature": 2, "seed": 1, "n": 2})))
    });
}

/// A small request with most of what its route reads.
fn example(path: &str) -> Value {
    let function = json!({"name": "f", "strict": true, "parameters": {"properties": {"a": {"enum": ["b"]}}}});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"a\": [1]}"}});
    let own = match path {
        COMPLETIONS => json!({"prompt": [[1, 2], "b"], "echo": true, "logprobs": 1, "n": 2}),
        RESPONSES => json!({
            "instructions": "Be brief", "metadata": {"a": ["b"]}, "include": ["message.output_text.logprobs"],
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "4"},
            ],
            "tools": [
                merged(&function, json!({"type": "function"})),
                {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "start: a+ LF\na: /b.*/\n"}},
            ],
            "reasoning": {"effort": "low"},
        }),
        MESSAGES | COUNT_TOKENS => json!({
            "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": [1]}},
                ]},
                {"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [{"type": "text", "text": "4"}]},
                ]},
            ],
            "tools": [{"name": "f", "strict": true, "input_schema": function["parameters"]}],
            "tool_choice": {"type": "any"}, "thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["b"],
        }),
        "/detokenize" => json!({"tokens": [270, 7]}),
        _ => json!({
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "<|end|> "}], "name": "a"},
                {"role": "assistant", "tool_calls": [call], "reasoning_content": "Hm"},
                {"role": "tool", "tool_call_id": "1", "content": "4"},
            ],
            "tools": [{"type": "function", "function": function}], "chat_template_kwargs": {"gap": " ", "x": [{}]},
        }),
    };
    merged(
        &own,
        json!({"stop": ["a"], "stop_token_ids": [9], "logit_bias": {"7": 1}, "cache_salt": "a", "priority": 1, "return_token_ids": true}),
    )
}

/// Makes one place in `value` about `factor` times larger, or deeper.
fn inflate(value: &mut Value, factor: usize, random: &mut StdRng) {
    let copies = factor.min((2 << 20) / value.to_string().len()).max(1);
    let goes_in = random.random_ratio(3, 4);
    match value {
        Value::Array(items) if goes_in && !items.is_empty() => {
            inflate(items.choose_mut(random).unwrap(), factor, random)
        }
        Value::Object(members) if !members.is_empty() && (goes_in || random.random()) => {
            inflate(members.values_mut().choose(random).unwrap(), factor, random)
        }
        Value::String(text) => *text = text.repeat(copies),
        Value::Array(items) => *items = vec![items.clone(); copies].concat(),
        Value::Object(members) => {
            let copy = |index| members.iter().map(move |(key, member)| (format!("{key}{index}"), member.clone()));
            let more: Map<_, _> = (1..copies).flat_map(copy).collect();
            members.extend(more);
        }
        Value::Number(_) => *value = factor.into(),
        _ => *value = (0..factor.min(120)).fold(value.take(), |inner, _| Value::Array(vec![inner])),
    }
}

#[test]
fn any_part_of_a_request_can_grow_at_a_bounded_cost() {
    fuzz(0..110, |random| {
        let path = one_of(
            random,
            &[
                CHAT,
                CHAT,
                COMPLETIONS,
                RESPONSES,
                RESPONSES,
                MESSAGES,
                MESSAGES,
                COUNT_TOKENS,
                "/tokenize",
                "/detokenize",
            ],
        );
        let mut request = example(path);
        for _ in 0..random.random_range(1..4) {
            inflate(&mut request, one_of(random, &[2, 30, 128, 3000, 100_000]), random);
        }
        (path, merged(&request, json!({"max_tokens": 2, "max_output_tokens": 2, "stream": random.random::<bool>()})))
    });
}
