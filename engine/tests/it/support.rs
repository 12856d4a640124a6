//! Loading a tiny model, and reading a whole reply.

use warpline_engine::{
    Config, DeviceChoice, DraftWith, Engine, Event, Extras, FinishReason, Generation, NoProgress, Request,
    SamplingParams, Scores,
};

pub const CONTEXT_TOKENS: usize = 256;

pub fn config(model: &str) -> Config {
    Config {
        model: format!("{}/../tests/fixtures/tiny/{model}", env!("CARGO_MANIFEST_DIR")),
        device: if std::env::var_os("WARPLINE_TEST_GPU").is_some() { DeviceChoice::Cuda } else { DeviceChoice::Cpu },
        deterministic: true,
        threads: Some(1),
        max_model_len: Some(CONTEXT_TOKENS),
        kv_cache_tokens: Some(4096),
        ..Config::default()
    }
}

pub fn load(config: Config) -> Engine {
    Engine::load(&config, &NoProgress).unwrap()
}

/// With drafts of always this many tokens.
pub fn drafting(with: DraftWith, tokens: usize) -> Extras {
    let mut extras = Extras::default();
    (extras.draft_with, extras.draft_tokens, extras.fixed_drafts) = (Some(with), Some(tokens), true);
    extras
}

pub fn draft_model(name: &str) -> DraftWith {
    DraftWith::Model(config(name).model)
}

/// A seeded request for exactly `max_tokens`, with logprobs.
pub fn request(seed: u64, max_tokens: usize) -> Request {
    Request {
        prompt: (20..30).collect(),
        max_tokens: Some(max_tokens),
        sampling: SamplingParams { temperature: 1.0, seed: Some(seed), ..SamplingParams::default() },
        ignore_eos: true,
        logprobs: Some(2),
        ..Request::default()
    }
}

/// Everything in a reply that must not depend on how it was computed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub prompt_scores: Option<Vec<Scores>>,
    pub tokens: Vec<u32>,
    pub scores: Vec<Scores>,
    pub text: String,
    pub reason: Option<FinishReason>,
}

/// Reads a generation to its end, and checks the order of its events.
pub fn read(mut generation: Generation) -> Reply {
    assert!(matches!(generation.blocking_next(), Some(Event::Started { .. })));
    let mut reply = Reply::default();
    while let Some(event) = generation.blocking_next() {
        assert_eq!(reply.reason, None, "nothing follows the end");
        match event {
            Event::PromptScores(scores) if reply == Reply::default() => reply.prompt_scores = Some(scores),
            Event::Token { id, text, scores } => {
                reply.tokens.push(id);
                reply.scores.extend(scores);
                reply.text += &text;
            }
            Event::Finished { reason, text, completion_tokens } => {
                assert_eq!(completion_tokens, reply.tokens.len());
                reply.text += &text;
                reply.reason = Some(reason);
            }
            event => panic!("unexpected {event:?}"),
        }
    }
    reply
}

pub fn run(engine: &Engine, request: Request) -> Reply {
    read(engine.submit(request).unwrap())
}

pub fn run_all(engine: &Engine, requests: &[Request]) -> Vec<Reply> {
    engine.submit_all(requests.to_vec()).unwrap().into_iter().map(read).collect()
}
