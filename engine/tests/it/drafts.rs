//! That drafts on the device are the right ones. Equal output cannot show it, since wrong drafts give that too.

use serde_json::Value;
use warpline_engine::{Config, DraftWith, Engine, Extras, NoProgress, Request, SamplingParams, Scheme};

use crate::support::{config, draft_model, drafting, request, run, run_all};

fn load(config: &Config, extras: &Extras) -> Engine {
    Engine::load_with(config, extras, &NoProgress).unwrap()
}

/// The reference's greedy runs: each request, its reply, and the drafts that were right in each round.
fn reference(name: &str) -> Vec<(Request, Vec<u32>, Vec<u64>)> {
    let text = std::fs::read_to_string(config(&format!("../mtp/{name}/drafts.jsonl")).model).unwrap();
    let read = |line| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        let [prompt, tokens] =
            ["prompt", "tokens"].map(|key| serde_json::from_value::<Vec<u32>>(line[key].take()).unwrap());
        let rounds = line["rounds"].as_array().unwrap().iter().map(|round| round["accepted"].as_u64().unwrap());
        (
            Request { prompt, max_tokens: Some(tokens.len()), ignore_eos: true, ..Request::default() },
            tokens,
            rounds.collect(),
        )
    };
    text.lines().map(read).collect()
}

#[test]
fn an_mtp_layer_has_the_references_acceptance_after_every_round() {
    for (model, name) in [("dense", "dense"), ("moe", "moe"), ("moe-gguf/model.gguf", "moe")] {
        let config = Config { no_prefix_cache: true, deterministic: false, ..config(&format!("../mtp/{model}")) };
        let engine = load(&config, &drafting(DraftWith::Mtp, 3));
        let (request, tokens, rounds) = reference(name).swap_remove(1);
        assert!((0..=3).all(|right| rounds.contains(&right)), "{rounds:?}");
        for count in 1..=rounds.len() {
            let (right, before) = (rounds[..count].iter().sum::<u64>(), engine.stats());
            let length = 1 + count + right as usize;
            assert_eq!(run(&engine, Request { max_tokens: Some(length), ..request.clone() }).tokens, tokens[..length]);
            assert_eq!(engine.stats().accepted_draft_tokens - before.accepted_draft_tokens, right, "{model}, {count}");
        }
    }
}

#[test]
fn it_has_the_same_in_a_batch_whose_prompts_come_in_chunks() {
    let config = Config {
        no_prefix_cache: true,
        max_num_batched_tokens: Some(24),
        deterministic: false,
        ..config("../mtp/moe")
    };
    let (engine, runs) = (load(&config, &drafting(DraftWith::Mtp, 3)), reference("moe"));
    let replies = run_all(&engine, &runs.iter().map(|run| run.0.clone()).collect::<Vec<_>>());
    assert!(replies.iter().zip(&runs).all(|(reply, run)| reply.tokens == run.1));
    assert_eq!(engine.stats().accepted_draft_tokens, runs.iter().flat_map(|run| &run.2).sum::<u64>());
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_even_when_it_samples() {
    for (name, tokens) in [("llama", 7), ("gemma4-e", 2), ("qwen3-moe", 1)] {
        let config = Config { max_num_batched_tokens: Some(48), kv_cache_tokens: Some(256), ..config(name) };
        let engine = load(&config, &drafting(draft_model(name), tokens));
        let request = |seed| {
            let sampling = SamplingParams {
                temperature: 1.0,
                top_p: 0.9,
                seed: Some(seed),
                presence_penalty: 0.5,
                ..SamplingParams::default()
            };
            Request { prompt: (seed as u32 % 2..70).collect(), sampling, ..request(seed, 60) }
        };
        run_all(&engine, &(0..5).map(request).collect::<Vec<_>>());
        let stats = engine.stats();
        assert!(stats.preemptions > 0 && stats.cached_tokens > 0 && stats.draft_tokens > 100, "{name}: {stats:?}");
        assert_eq!(stats.accepted_draft_tokens, stats.draft_tokens, "{name}");
    }
}

#[test]
fn an_mtp_layer_samples_with_the_noise_of_the_token_that_it_drafts() {
    // The layer and the model are unrelated here. With other noise, one draft in hundreds would be right.
    let config = config("../mtp/dense");
    let engine = load(&Config { model: format!("random:{}", config.model), ..config }, &drafting(DraftWith::Mtp, 2));
    run(
        &engine,
        Request { sampling: SamplingParams { temperature: 2.0, ..request(1, 0).sampling }, ..request(1, 200) },
    );
    let stats = engine.stats();
    assert!(stats.accepted_draft_tokens > stats.draft_steps / 3, "{stats:?}");
}

#[test]
fn what_cannot_draft_is_refused_with_the_reason() {
    let random = |shape: &str| DraftWith::Model(format!("random:{shape}"));
    for (model, with, says) in [
        ("llama", DraftWith::Mtp, "no MTP layer"),
        ("qwen3_5-text", DraftWith::Mtp, "no MTP layer"),
        ("llama", random("smollm2-135m"), "another vocabulary: token "),
        ("qwen3_5", draft_model("qwen3_5-text"), "recurrent layers"),
    ] {
        let message = Engine::load_with(&config(model), &drafting(with, 3), &NoProgress).unwrap_err().to_string();
        assert!(message.contains(says), "{message}");
    }
    let wider = Config { model: "random:llama-3.2-1b".into(), ..config("") };
    let message = Engine::load_with(&wider, &drafting(random("smollm2-135m"), 3), &NoProgress).unwrap_err().to_string();
    assert!(message.contains("it has 49152 tokens, and the model 128256"), "{message}");
}

#[test]
fn a_quantized_head_is_read_in_fewer_bytes_and_scores_nearly_alike() {
    let with = |quant_head| {
        let mut extras = Extras::default();
        extras.quant_head = quant_head;
        extras
    };
    for name in ["llama", "phi4"] {
        let [(plain_bytes, plain), (bytes, rounded)] = [None, Some(Scheme::Int8)].map(|head| {
            let engine = load(&config(name), &with(head));
            let scores = run(&engine, Request { prompt_logprobs: Some(0), ..request(0, 0) }).prompt_scores.unwrap();
            (engine.info().step_weight_bytes, scores)
        });
        let error = plain.iter().zip(&rounded).map(|(a, b)| (a.logprob - b.logprob).abs()).fold(0.0, f32::max);
        assert!(bytes < plain_bytes && error > 0.0 && error < 0.1, "{name}: {bytes} of {plain_bytes}, {error}");
    }
    let file = config("../blocks/gguf-qwen35/model.gguf");
    let message = Engine::load_with(&file, &with(Some(Scheme::Fp8)), &NoProgress).unwrap_err().to_string();
    assert!(message.contains("already quantized"), "{message}");
}
