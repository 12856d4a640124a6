//! The MTP layer's own log-probabilities, against the PyTorch reference.

use std::sync::Arc;

use serde::Deserialize;
use warpline_kernels::{Batch, Limits, PAGE_TOKENS, Pick, Sampling, Sequence, StateRun, Token, Work};
use warpline_models::{DraftSource, Drafter, Model, NoProgress, Program, Quantize, Scheme, Setup};

use crate::support::{Folder, fixture, json_lines, mean_difference, on_ranks};

/// The reference in bf16 is off by 0.014, and with the least of the faults in `margins.json` by 0.37.
const TOLERANCE_NATS: f32 = 0.03;

#[derive(Deserialize)]
struct Run {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    mtp_logprobs: Vec<f32>,
}

/// The mean error of the layer's log-probability for every token from the third on.
fn error(model: &str, reference: &str, ranks: usize, quantize: Quantize) -> f32 {
    let model = Model::open(fixture("mtp").join(model).to_str().unwrap(), &NoProgress).unwrap();
    let Run { prompt, tokens, mtp_logprobs } =
        json_lines(&fixture("mtp").join(reference).join("drafts.jsonl")).pop().unwrap();
    let (text, count) = ([prompt, tokens].concat(), mtp_logprobs.len());
    let pages = count.div_ceil(PAGE_TOKENS);
    let work = |shift: usize, picks| {
        let tokens = text[shift..][..count].iter().map(|&id| Token::Known(id)).collect();
        Work::from(Batch { sequences: vec![Sequence { start: 0, tokens, pages: (0..pages as u32).collect(), picks }] })
    };
    let sampling = Arc::new(Sampling { logprobs: Some(0), ..Sampling::default() });
    let picked = on_ranks(ranks, |b, shard| {
        let (heads, vocabulary) = (model.split(ranks).unwrap(), model.vocabulary());
        let limits = Limits {
            tokens: count,
            sequences: 1,
            picks: count,
            context_tokens: count,
            vocabulary,
            heads,
            drafts: true,
        };
        let setup = Setup::new(shard, quantize, count);
        let mut main = Program::load(b, &model, &setup, &limits, &NoProgress).unwrap();
        let mut drafter =
            Drafter::load(b, (&main, &setup), DraftSource::Mtp(&model), (&limits, 1), &NoProgress).unwrap();
        main.allocate(b, &[pages], 1).unwrap();
        drafter.allocate(b, &main, pages).unwrap();

        let mut prompt = work(0, Vec::new());
        prompt.states.push(StateRun::new(None, 0));
        main.forward(b, &prompt).unwrap();
        let picks = text[2..].iter().map(|&id| Pick { sampling: sampling.clone(), target: Some(id) }).collect();
        drafter.draft(b, &main, vec![work(1, picks)]).unwrap();
        drafter.collect(b).unwrap().remove(0)
    });
    mean_difference(&picked.iter().map(|pick| pick.logprob.unwrap()).collect::<Vec<_>>(), &mtp_logprobs)
}

#[test]
fn the_mtp_layer_agrees_with_the_reference() {
    for (model, reference) in [("dense", "dense"), ("moe", "moe"), ("moe-gguf/model.gguf", "moe")] {
        for ranks in [1, 2] {
            let error = error(model, reference, ranks, Quantize::default());
            println!("{model} on {ranks}: {error:.4}");
            assert!(error < TOLERANCE_NATS, "{model} on {ranks} ranks is off by {error}");
        }
    }
}

#[test]
fn it_is_quantized_with_the_model() {
    let [plain, int8, int4] = [None, Some(Scheme::Int8), Some(Scheme::Int4)]
        .map(|scheme| error("moe", "moe", 1, Quantize { scheme, group_size: None }));
    assert!(plain < int8 && int8 < 0.1 && int8 < int4, "{plain} {int8} {int4}");
}

#[test]
fn only_its_tensors_show_that_a_checkpoint_has_one() {
    for (name, expected) in [
        ("qwen3_5", true),
        ("qwen3_5-text", false),
        ("llama", false),
        ("../blocks/gguf-qwen35", true),
        ("../blocks/gguf-qwen35moe", false),
    ] {
        assert_eq!(Folder::of(name).open().unwrap().has_mtp(), expected, "{name}");
    }
}
