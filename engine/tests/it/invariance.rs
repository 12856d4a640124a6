//! A request's output is the same whatever the batch, chunking, preemption, prefix cache or speculation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{iter, thread};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;
use warpline_engine::{
    Config, DraftWith, Engine, Extras, FinishReason, Grammar, GrammarSpec, NoProgress, Request, SamplingParams,
    Speculate, Stats,
};

use crate::support::{config, draft_model, drafting, load, request, run, run_all};

/// Requests of every kind. Most favor three letters, so that their replies repeat themselves, and drafts are made
/// that are partly right.
fn requests(engine: &Engine) -> Vec<Request> {
    let rng = &mut StdRng::seed_from_u64(1);
    let letters = ["a", "b", "c"].map(|letter| engine.tokenizer().token_id(letter).unwrap());
    let stem: Vec<u32> = (0..70).map(|_| *letters.choose(rng).unwrap()).collect();
    let grammars = [
        GrammarSpec::Lark("start: /(abc|aab|c){25,40}/".into()),
        GrammarSpec::JsonSchema(json!({"type": "array", "items": {"enum": ["abc", "abb"]}, "minItems": 9})),
    ]
    .map(|spec| engine.grammar(&spec).unwrap());
    let request = |index: usize| {
        let mut prompt = stem[..rng.random_range(0..stem.len())].to_vec();
        prompt.extend((0..rng.random_range(1..6)).map(|_| rng.random_range(0..384u32)));
        let max_tokens = rng.random_range(20..90);
        let sampling = SamplingParams {
            temperature: [0.0, 0.7, 1.5][index % 3],
            top_p: if rng.random() { 0.9 } else { 1.0 },
            seed: Some(index as u64),
            frequency_penalty: if index % 4 == 1 { 0.1 } else { 0.0 },
            repetition_penalty: if index % 4 == 2 { 1.1 } else { 1.0 },
            logit_bias: letters.map(|letter| (letter, if index.is_multiple_of(7) { 0.0 } else { 20.0 })).to_vec(),
            ..SamplingParams::default()
        };
        let plain = Request { prompt, max_tokens: Some(max_tokens), sampling, logprobs: Some(2), ..Request::default() };
        match index % 8 {
            1 => Request { stop: vec!["aaaaaaaaa".into(), "abca".into(), "bbbbbbb".into()], ..plain },
            2 => Request { stop_token_ids: vec![letters[1]], min_tokens: 17, ..plain },
            3 => Request { prompt_logprobs: Some(1), ..plain },
            4 => Request { prompt_logprobs: Some(0), prefill_by_token: true, ..plain },
            kind @ (5 | 6) => Request { grammar: Some(grammars[kind - 5].clone()), ..plain },
            _ => plain,
        }
    };
    (0..32).map(request).collect()
}

/// Runs the requests together under `changed`, compares them with lone runs, and returns the figures.
fn check(model: &str, changed: Config) -> Stats {
    check_with(model, changed, &Extras::default())
}

fn check_with(model: &str, changed: Config, extras: &Extras) -> Stats {
    let plain = load(Config { no_prefix_cache: true, ..config(model) });
    let alone: Vec<_> = requests(&plain).into_iter().map(|request| run(&plain, request)).collect();
    for reason in [FinishReason::Stop, FinishReason::Length] {
        assert!(alone.iter().filter(|reply| reply.reason == Some(reason)).count() > 3);
    }
    let engine = Engine::load_with(&changed, extras, &NoProgress).unwrap();
    for (index, reply) in run_all(&engine, &requests(&engine)).into_iter().enumerate() {
        assert_eq!(reply, alone[index], "request {index}");
    }
    let stats = engine.stats();
    assert_eq!(stats.generated_tokens, plain.stats().generated_tokens);
    stats
}

#[test]
fn in_one_batch_with_shared_prefixes() {
    let stats = check("llama", config("llama"));
    assert!(stats.cached_tokens > 0 && stats.steps < 200, "{stats:?}");
}

#[test]
fn in_small_chunks() {
    check("mistral", Config { max_num_batched_tokens: Some(7), ..config("mistral") });
}

#[test]
fn under_preemption() {
    for no_prefix_cache in [false, true] {
        let stats = check("qwen3", Config { kv_cache_tokens: Some(256), no_prefix_cache, ..config("qwen3") });
        assert!(stats.preemptions > 10, "{stats:?}");
    }
}

#[test]
fn with_windows_and_recurrent_states() {
    for model in ["gemma4-e", "qwen3_5-text", "gpt-oss"] {
        let tight = Config { kv_cache_tokens: Some(256), max_num_batched_tokens: Some(40), ..config(model) };
        let stats = check(model, tight);
        assert!(stats.preemptions > 10 && stats.cached_tokens > 0, "{model}: {stats:?}");
    }
}

#[test]
fn with_speculation_in_windows() {
    let stats = check("phi3", Config { speculate: Speculate::Ngram, kv_cache_tokens: Some(256), ..config("phi3") });
    assert!(stats.accepted_draft_tokens > 100, "{stats:?}");
}

#[test]
fn with_speculation() {
    for (max_num_seqs, kv_cache_tokens) in [(Some(1), Some(4096)), (Some(6), Some(256))] {
        let changed = Config { speculate: Speculate::Ngram, max_num_seqs, kv_cache_tokens, ..config("llama") };
        let stats = check("llama", changed);
        assert!(stats.accepted_draft_tokens > 100, "{stats:?}");
        assert!(stats.draft_tokens > stats.accepted_draft_tokens + 100, "{stats:?}");
    }
}

#[test]
fn with_speculation_on_recurrent_states() {
    let tight = |model| Config { kv_cache_tokens: Some(256), max_num_batched_tokens: Some(40), ..config(model) };
    for stats in [
        check("qwen3_5-text", Config { speculate: Speculate::Ngram, ..tight("qwen3_5-text") }),
        check_with("../mtp/moe", tight("../mtp/moe"), &drafting(DraftWith::Mtp, 3)),
        check_with("../mtp/dense", tight("../mtp/dense"), &drafting(draft_model("qwen3"), 5)),
    ] {
        assert!(stats.preemptions > 10 && stats.cached_tokens > 0 && stats.kv_pages_in_use == 0, "{stats:?}");
        assert!((100..stats.draft_tokens - 100).contains(&stats.accepted_draft_tokens), "{stats:?}");
    }
}

#[test]
fn with_a_draft_model_whose_drafts_follow_the_pace() {
    let mut extras = drafting(draft_model("llama"), 4);
    extras.fixed_drafts = false;
    let stats = check_with("qwen3", Config { max_num_seqs: Some(2), ..config("qwen3") }, &extras);
    assert!(stats.draft_tokens > 0, "{stats:?}");
}

fn costly_grammar(engine: &Engine) -> Grammar {
    let options: Vec<_> = (1..=40).map(|gap| format!("/[a-z]*[a-m][a-z]{{{gap}}}!/")).collect();
    engine.grammar(&GrammarSpec::Lark(format!("start: {}", options.join(" | ")))).unwrap()
}

#[test]
fn while_replies_with_costly_masks_sit_out_steps() {
    let engine = load(Config { speculate: Speculate::Ngram, kv_cache_tokens: Some(256), ..config("llama") });
    let costly = costly_grammar(&engine);
    let requests: Vec<_> = (0..8)
        .map(|seed| Request {
            grammar: (seed % 2 == 1).then(|| costly.clone()),
            ..request(seed, if seed % 2 == 1 { 24 } else { 90 })
        })
        .collect();
    let alone: Vec<_> = requests.iter().map(|request| run(&engine, request.clone())).collect();
    assert_eq!(engine.stats().costly_masks, 0);
    assert_eq!(run_all(&engine, &requests), alone);
    let stats = engine.stats();
    assert!(stats.costly_masks > 0 && stats.preemptions > 0 && stats.kv_pages_in_use == 0, "{stats:?}");
}

#[test]
fn a_reply_that_has_sat_out_steps_has_a_mask_for_each_draft() {
    let engine = load(Config { speculate: Speculate::Ngram, ..config("llama") });
    let grammar = Some(costly_grammar(&engine));
    let logit_bias = [("7", 100.0), ("a", 50.0)].map(|(text, bias)| (engine.tokenizer().token_id(text).unwrap(), bias));
    let sampling = SamplingParams { temperature: 0.0, logit_bias: logit_bias.into(), ..SamplingParams::default() };
    let is_done = AtomicBool::new(false);
    let reply = thread::scope(|scope| {
        for seed in 0..2 {
            let others = iter::repeat(request(seed, 200)).take_while(|_| !is_done.load(Ordering::Relaxed));
            scope.spawn(|| others.for_each(|other| _ = run(&engine, other)));
        }
        let reply = scope.spawn(|| run(&engine, Request { grammar, sampling, ..request(0, 120) })).join();
        is_done.store(true, Ordering::Relaxed);
        reply.unwrap()
    });
    assert_eq!(reply.text, "a".repeat(120));
    assert!(engine.stats().costly_masks > 0);
}
