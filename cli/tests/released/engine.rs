//! `warpline-engine`.

use std::fmt::Debug;
use std::path::PathBuf;
use std::task::{Context, Poll};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use warpline_engine::{
    Chat, Check, Config, Device, DeviceChoice, Engine, Error, Event, FinishReason, Generation, Grammar, GrammarSpec,
    Info, KernelTime, KvDtype, MAX_STOP_BYTES, MAX_STOP_STRINGS, MAX_TOKEN_LIST, MAX_TOP_LOGPROBS, ModelError,
    NoProgress, PAGE_TOKENS, Progress, RankOptions, Request, Result, SamplingParams, Scheme, Scores, Secret, Speculate,
    Stats, Timing, Tokenizer, WorkerOptions,
};

use crate::support::{Golden, tiny};

const _: () = {
    literal! { Config {
        model: String, device: DeviceChoice, quant: Option<Scheme>, group_size: Option<usize>, tp: usize,
        devices: Option<Vec<usize>>, max_model_len: Option<usize>, max_num_seqs: Option<usize>,
        max_num_batched_tokens: Option<usize>, kv_cache_tokens: Option<usize>, gpu_memory_utilization: f64,
        kv_cache_dtype: KvDtype, speculate: Speculate, deterministic: bool, no_prefix_cache: bool, no_graphs: bool,
        portable_kernels: bool, no_fp8_activations: bool, threads: Option<usize>, chat_template: Option<PathBuf>,
        max_queue: Option<usize>, ranks: RankOptions,
    } }
    literal! { RankOptions {
        listen: Option<String>, secret: Option<Secret>, local_ranks: Option<usize>, timeout: Duration,
        start_timeout: Duration, worker_program: PathBuf, shard_alone: bool,
    } }
    literal! { WorkerOptions {
        join: Option<String>, secret: Option<Secret>, model: Option<String>, cards: Vec<usize>, threads: Option<usize>,
    } }
    literal! { Request {
        prompt: Vec<u32>, max_tokens: Option<usize>, min_tokens: usize, sampling: SamplingParams, stop: Vec<String>,
        stop_token_ids: Vec<u32>, ignore_eos: bool, logprobs: Option<usize>, prompt_logprobs: Option<usize>,
        prefill_by_token: bool, skip_special_tokens: bool, grammar: Option<Grammar>,
    } }
    literal! { SamplingParams {
        temperature: f32, top_p: f32, top_k: Option<u32>, min_p: f32, seed: Option<u64>, repetition_penalty: f32,
        frequency_penalty: f32, presence_penalty: f32, logit_bias: Vec<(u32, f32)>,
    } }
    literal! { Scores { logprob: f32, top: Vec<(u32, f32)> } }
    literal! { Stats {
        running: usize, waiting: usize, kv_pages_in_use: usize, steps: u64, prompt_tokens: u64, cached_tokens: u64,
        generated_tokens: u64, preemptions: u64, costly_masks: u64, draft_steps: u64, draft_tokens: u64,
        accepted_draft_tokens: u64, bytes_moved: u64, busy: Duration,
    } }
    fields! { Info {
        model: String, is_random: bool, device: Device, device_reason: String, quant: String, tp: usize,
        max_model_len: usize, max_num_seqs: usize, max_num_batched_tokens: usize, vocabulary: usize,
        eos_token_ids: Vec<u32>, kv_cache_tokens: usize, step_weight_bytes: usize, kv_bytes_per_token: usize,
    } }

    variants! { DeviceChoice { Auto, Cpu, Cuda } }
    variants! { Speculate { Off, Ngram } }
    variants! { FinishReason { Stop, Length } }
    variants! { GrammarSpec { JsonObject, JsonSchema(schema: Value), Lark(text: String) } }
    variants! { Event {
        Started { cached_tokens: usize, queued: Duration },
        PromptScores(scores: Vec<Scores>),
        Token { id: u32, text: String, scores: Option<Scores> },
        Finished { reason: FinishReason, text: String, completion_tokens: usize },
        Failed(why: String),
    } }
    variants! { Error {
        Invalid { param: &'static str, message: String },
        ContextLength { prompt_tokens: usize, reply_tokens: usize, max_model_len: usize },
        QueueFull, Config(why: String), Model(cause: ModelError), Device(cause: warpline_kernels::Error),
        Failed(why: String),
    } }

    implements!([Clone + Debug + Send + Sync] for Engine, Grammar, Info, Secret);
    implements!([Clone + Debug + Default + Send + Sync] for Config, RankOptions, WorkerOptions, Request);
    implements!([Clone + Debug + PartialEq + Send + Sync] for SamplingParams, Event, Scores, GrammarSpec);
    implements!([Copy + Debug + Eq] for DeviceChoice, Speculate, FinishReason);
    implements!([Copy + Debug] for Stats);
    implements!([Default] for DeviceChoice, Speculate, SamplingParams, Stats);
    implements!([Serialize + DeserializeOwned] for Config, RankOptions, DeviceChoice, Speculate);
    implements!([From<String>] for Secret);
    implements!([Debug + Send + Sync + Unpin] for Generation);
    implements!([std::error::Error + From<ModelError> + From<warpline_kernels::Error> + Send + Sync] for Error);

    let _: fn(&Config, &dyn Progress) -> std::result::Result<Engine, Error> = Engine::load;
    let _: fn(&Engine) -> Result<f64> = Engine::read_ceiling_gb_s;
    let _: fn(&mut Generation) -> Option<Event> = Generation::try_next;
    let _: fn(&mut Generation, &mut Context) -> Poll<Option<Event>> = Generation::poll_next;
    let _: fn(WorkerOptions) -> Result<()> = warpline_engine::run_worker;
    let _ = |config, report: &mut dyn FnMut(Check)| -> Result<()> { warpline_engine::selftest(&config, report) };
    let _ = |report: &mut dyn FnMut(Timing)| -> warpline_kernels::Result<f64> {
        warpline_engine::time_kernels(0_usize, None, report)
    };
    let _ = || -> Vec<(&'static str, warpline_kernels::Result<String>)> { warpline_engine::survey() };
    let _ = |mut generation: Generation| -> Box<dyn Future<Output = Option<Event>> + Send> {
        Box::new(async move { generation.next().await })
    };

    // What it re-exports is the other crates' own.
    let _: fn(Check) -> warpline_kernels::selftest::Check = |same| same;
    let _: fn(Timing) -> warpline_kernels::timing::Timing = |same| same;
    let _: fn(Device) -> warpline_kernels::Device = |same| same;
    let _: fn(KernelTime) -> warpline_kernels::KernelTime = |same| same;
    let _: fn(KvDtype) -> warpline_kernels::KvDtype = |same| same;
    let _: fn(Chat) -> warpline_models::Chat = |same| same;
    let _: fn(ModelError) -> warpline_models::Error = |same| same;
    let _: fn(Scheme) -> warpline_models::Scheme = |same| same;
    let _: fn(Tokenizer) -> warpline_models::Tokenizer = |same| same;
    let _: &dyn warpline_models::Progress = &NoProgress as &dyn Progress;

    assert!(MAX_STOP_BYTES >= 4096_usize && MAX_STOP_STRINGS >= 64_usize && MAX_TOKEN_LIST >= 1024_usize);
    assert!(MAX_TOP_LOGPROBS >= 20_usize && PAGE_TOKENS == 16_usize);
};

pub fn config(name: &str) -> Config {
    let (threads, kv_cache_tokens) = (Some(1), Some(2048));
    Config { model: tiny(name), device: DeviceChoice::Cpu, threads, kv_cache_tokens, ..Config::default() }
}

fn events(mut generation: Generation) -> Vec<Event> {
    std::iter::from_fn(|| generation.blocking_next()).collect()
}

#[test]
fn an_engine_describes_itself() {
    let engine = Engine::load(&config("llama"), &NoProgress).unwrap();
    let info: &Info = engine.info();
    assert_eq!((&info.model, &*info.quant, info.tp, info.is_random), (&tiny("llama"), "none", 1, false));
    assert_eq!((info.vocabulary, info.max_model_len, info.kv_cache_tokens), (384, 2048, 2048));
    assert_eq!((info.kv_bytes_per_token, info.kv_bytes_read(9..10)), (1024, 10 * 1024));
    let times: Vec<KernelTime> = engine.profile(1, 1, 16).unwrap();
    assert!(times.iter().any(|time| time.bytes > 0));
    assert_eq!(engine.failure(), None::<String>);
}

#[test]
fn a_prompt_is_scored_and_continued_on_one_rank_and_on_two() {
    let golden = Golden::of("qwen2");
    for tp in [1, 2] {
        let ranks = RankOptions { worker_program: env!("CARGO_BIN_EXE_warpline").into(), ..RankOptions::default() };
        let engine = Engine::load(&Config { tp, ranks, ..config("qwen2") }, &NoProgress).unwrap();
        let request = Request {
            prompt: golden.tokens.clone(),
            max_tokens: Some(2),
            ignore_eos: true,
            logprobs: Some(3),
            prompt_logprobs: Some(0),
            ..Request::default()
        };
        let events = events(engine.submit(request).unwrap());
        let [
            Event::Started { cached_tokens: 0, .. },
            Event::PromptScores(prompt),
            Event::Token { id, scores: Some(Scores { top, .. }), .. },
            Event::Token { .. },
            Event::Finished { reason: FinishReason::Length, completion_tokens: 2, .. },
        ] = &events[..]
        else {
            panic!("{events:?}")
        };
        golden.assert_matches(prompt.iter().map(|scores| scores.logprob));
        assert_eq!((top.len(), top[0].0), (3, *id));
        let _: Stats = engine.stats();
    }
}

#[test]
fn replies_follow_each_kind_of_grammar() {
    let engine = Engine::load(&config("qwen2"), &NoProgress).unwrap();
    let tokenizer: &Tokenizer = engine.tokenizer();
    let cases = [
        (GrammarSpec::JsonObject, "{"),
        (GrammarSpec::JsonSchema(json!({"const": 42})), "42"),
        (GrammarSpec::Lark(r#"start: "yes""#.to_owned()), "yes"),
    ];
    let request = |(spec, _): &(GrammarSpec, &str)| Request {
        prompt: tokenizer.encode("Hello", true).unwrap(),
        max_tokens: Some(8),
        grammar: Some(engine.grammar(spec).unwrap()),
        ..Request::default()
    };
    let generations = engine.submit_all(cases.iter().map(request).collect()).unwrap();
    assert_eq!(generations.len(), cases.len());
    for (generation, (_, start)) in generations.into_iter().zip(cases) {
        let text = |event| match event {
            Event::Token { text, .. } | Event::Finished { text, .. } => text,
            _ => String::new(),
        };
        let reply: String = events(generation).into_iter().map(text).collect();
        assert!(reply.starts_with(start), "{reply}");
    }
}

#[test]
fn a_stored_config_is_read() {
    let stored = json!({
        "model": "m", "device": "Cpu", "quant": "int4", "group_size": 64, "tp": 2, "devices": [0, 1],
        "max_model_len": 9, "max_num_seqs": 8, "max_num_batched_tokens": 7, "kv_cache_tokens": 6,
        "gpu_memory_utilization": 0.5, "kv_cache_dtype": "Fp8", "speculate": "Ngram", "deterministic": true,
        "no_prefix_cache": true, "no_graphs": true, "portable_kernels": true, "no_fp8_activations": true,
        "threads": 5, "chat_template": "t", "max_queue": 4,
        "ranks": {
            "listen": "l", "local_ranks": 1, "timeout": {"secs": 3, "nanos": 0},
            "start_timeout": {"secs": 2, "nanos": 0}, "worker_program": "w", "shard_alone": true,
        },
    });
    assert_eq!(json!(serde_json::from_value::<Config>(stored.clone()).unwrap()), stored);
}
