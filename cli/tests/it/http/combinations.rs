//! Features in combinations drawn from a seed: a crowded server with all of them answers as a plain one does.
//!
//! `WARPLINE_TEST_DRAWS` sets how many are drawn, and `WARPLINE_TEST_GPU=1` runs them on a GPU.

use std::{env, fs, thread};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::server::{COMPLETIONS, Server};
use crate::support::{tiny, tiny_names};

const DRAWS: u64 = 24;
const WITH_MTP: [&str; 3] = ["../mtp/dense", "../mtp/moe", "../mtp/moe-gguf/model.gguf"];
const GGUF_FILES: [&str; 4] = ["gguf-llama", "gguf-qwen35moe", "gguf-gemma4-moe", "gguf-gpt-oss"];

#[derive(Debug)]
struct Draw {
    model: String,
    /// The flags that change the mathematics, which both servers get.
    shared: Vec<String>,
    /// Those that must change nothing.
    neutral: Vec<String>,
}

fn draw(rng: &mut StdRng) -> Draw {
    let has_mtp = rng.random_bool(0.25);
    let files = GGUF_FILES.map(|name| format!("../blocks/{name}/model.gguf"));
    let names = if has_mtp { WITH_MTP.map(String::from).into() } else { [tiny_names(), files.into()].concat() };
    let model = tiny(names.choose(rng).unwrap());
    let is_plain = fs::read_to_string(format!("{model}/config.json")).is_ok_and(|text| !text.contains("quant_method"));
    let formats: &[_] = if is_plain { &["none", "int8", "int4", "fp8", "fp8-block"] } else { &["none"] };
    let mut flag = |name: &str, values: &[&str]| format!("--{name}={}", values.choose(rng).unwrap());

    let mut shared = vec![flag("quant", formats), flag("kv-cache-dtype", &["auto", "fp8"])];
    let ranks = if env::var_os("WARPLINE_TEST_GPU").is_some() {
        ["--device=cuda".into(), flag("devices", &["0", "0", "0,0"])]
    } else {
        ["--device=cpu".into(), flag("tp", &["1", "1", "2"])]
    };
    shared.extend(ranks.into_iter().chain(["--deterministic".into(), "--max-model-len=128".into()]));
    let mut neutral = vec![
        flag("kv-cache-tokens", &["128", "192", "2048"]),
        flag("max-num-batched-tokens", &["9", "40", "320"]),
        flag("max-num-seqs", &["2", "8"]),
        flag("speculate", if has_mtp { &["mtp"] } else { &["off", "ngram", "draft"] }),
    ];
    if neutral.last().is_some_and(|flag| flag.ends_with("draft")) {
        let can_draft = !model.contains("qwen3_5") && !model.contains("qwen35");
        neutral.push(format!("--draft-model={}", if can_draft { model.clone() } else { tiny("qwen3") }));
    }
    neutral.extend(rng.random_bool(0.3).then(|| "--no-prefix-cache".into()));
    Draw { model, shared, neutral }
}

/// They share prefixes and favor three tokens, so that the cache has hits and some drafts are right.
fn requests(rng: &mut StdRng) -> Vec<Value> {
    let stem: Vec<u32> = (0..60).map(|_| rng.random_range(70..73)).collect();
    let request = |index: usize| {
        let prompt = [&stem[..rng.random_range(0..stem.len())], &[rng.random_range(0..256)]].concat();
        let temperature = [0.0, 0.8, 1.3][index % 3];
        json!({
            "prompt": prompt, "max_tokens": rng.random_range(20..60), "n": 1 + usize::from(index == 4), "seed": index,
            "temperature": temperature, "frequency_penalty": if index % 4 == 1 { 0.2 } else { 0.0 },
            "logit_bias": {"70": 20, "71": 20, "72": 20}, "logprobs": 1, "ignore_eos": true,
        })
    };
    (0..8).map(request).collect()
}

#[test]
fn features_together_change_no_token_and_no_logprob() {
    let metrics = ["preemptions_total", "prefix_cache_hit_tokens_total", "accepted_draft_tokens_total"];
    let mut totals = [0.0; 3];
    for seed in 0..env::var("WARPLINE_TEST_DRAWS").map_or(DRAWS, |count| count.parse().unwrap()) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (draw, requests) = (draw(rng), requests(rng));
        println!("{seed}: {draw:?}");
        let start = |more: &[String]| {
            Server::start(&draw.model, &draw.shared.iter().chain(more).map(String::as_str).collect::<Vec<_>>())
        };
        let plain = start(&["--no-prefix-cache".into(), "--kv-cache-tokens=2048".into()]);
        let expected: Vec<_> = requests.iter().map(|body| plain.ask(COMPLETIONS, body)["choices"].take()).collect();
        drop(plain);

        let crowded = &start(&draw.neutral);
        thread::scope(|scope| {
            for (body, expected) in requests.iter().zip(&expected) {
                scope.spawn(move || assert_eq!(&crowded.ask(COMPLETIONS, body)["choices"], expected, "{body}"));
            }
        });
        totals.iter_mut().zip(metrics).for_each(|(total, name)| *total += crowded.metric(name));
    }
    assert!(totals.iter().all(|&total| total > 20.0), "{metrics:?}: {totals:?}");
}
