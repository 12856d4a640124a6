//! Checking a machine: each kernel, then whole tiny models against the reference backend.

use std::sync::Arc;

use serde_json::json;
use warpline_kernels::selftest::{self as kernel_checks, Check};
use warpline_kernels::{Backend, Batch, KvDtype, Pick, Picked, Reference, Sampling, Sequence, StateRun, Token, Work};
use warpline_models::{Model, NoProgress, Scheme, Shard};

use crate::caches::Caches;
use crate::executor::Executor;
use crate::models::Models;
use crate::ranks::{self, Layout, Opened, Rank, Seat, Started};
use crate::{Config, DeviceChoice, Extras, Result};

const VOCABULARY: usize = 1000;
const CONTEXT_TOKENS: usize = 128;
const SEQUENCES: usize = 3;

/// The new tokens of each sequence in each step: prefill on both sides of the switch to tiled GEMM, a mixed step,
/// then decode in batches of three and one. The first sequence crosses a page while it decodes.
const STEPS: [[usize; SEQUENCES]; 8] =
    [[70, 5, 0], [7, 1, 18], [1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 0, 0], [1, 0, 0], [1, 0, 0]];

/// Cases share a shape where they can, since each shape costs a round of compiling.
const CASES: [(&str, &str, Option<Scheme>, KvDtype); 18] = [
    ("llama", "bf16", None, KvDtype::Bf16),
    ("mistral", "bf16", None, KvDtype::Bf16),
    ("qwen2", "bf16", None, KvDtype::Bf16),
    ("qwen3", "bf16", None, KvDtype::Bf16),
    ("llama", "int8", Some(Scheme::Int8), KvDtype::Bf16),
    ("llama", "fp8", Some(Scheme::Fp8), KvDtype::Bf16),
    ("llama", "int4", Some(Scheme::Int4), KvDtype::Bf16),
    ("llama", "fp8 KV", None, KvDtype::Fp8),
    ("qwen3_5_text", "bf16", None, KvDtype::Bf16),
    ("ministral3", "bf16", None, KvDtype::Bf16),
    ("smollm3", "bf16", None, KvDtype::Bf16),
    ("phi3", "bf16", None, KvDtype::Bf16),
    ("gemma3_text", "bf16", None, KvDtype::Bf16),
    ("gemma4_text", "bf16", None, KvDtype::Bf16),
    ("gemma4_unified_text", "bf16", None, KvDtype::Bf16),
    ("qwen3_moe", "fp8", Some(Scheme::Fp8), KvDtype::Bf16),
    ("qwen3_5_moe_text", "bf16", None, KvDtype::Bf16),
    ("gpt_oss", "bf16", None, KvDtype::Bf16),
];

/// The mean and the largest error allowed in a log-probability. A GPU rounds activations to bf16 about ten times on
/// the way to logits of deviation 2, which comes to about 0.01; the CPU keeps f32, and only sums in another order.
const GPU_TOLERANCE: (f32, f32) = (0.04, 0.2);
const CPU_TOLERANCE: (f32, f32) = (0.002, 0.02);

/// Checks the device that `config` chooses. Only the device fields are read.
///
/// A check that fails is reported; the error is for a device that cannot be opened.
pub fn selftest(config: &Config, report: &mut dyn FnMut(Check)) -> Result<()> {
    selftest_with(config, &Extras::default(), report)
}

/// The same as the card that `extras` name, if any.
pub fn selftest_with(config: &Config, extras: &Extras, report: &mut dyn FnMut(Check)) -> Result<()> {
    let extras = &Extras { as_card: extras.as_card, ..Extras::default() };
    let card = config.devices.iter().flatten().next().copied().unwrap_or(0);
    let mut config = Config {
        device: config.device,
        devices: Some(vec![card]),
        threads: config.threads,
        deterministic: config.deterministic,
        portable_kernels: config.portable_kernels,
        max_model_len: Some(CONTEXT_TOKENS),
        max_num_seqs: Some(SEQUENCES),
        max_num_batched_tokens: Some(CONTEXT_TOKENS),
        kv_cache_tokens: Some(SEQUENCES * CONTEXT_TOKENS),
        ..Config::default()
    };
    // Held to the end, so that the card's context is made once.
    let (opened, reason) = ranks::choose(&config, extras, &Layout::new(&config)?)?;
    let mut report_device =
        |kind, name| report(Check { name: "device".into(), outcome: Ok(format!("{kind} ({name}): {reason}")) });
    match &opened {
        Opened::Cpu(cpu) => {
            report_device("cpu", cpu.device().name);
            config.device = DeviceChoice::Cpu;
            kernel_checks::check_cpu(report);
        }
        Opened::Cuda(gpu) => {
            report_device("cuda", gpu.device().name);
            config.device = DeviceChoice::Cuda;
            kernel_checks::check_cuda_as(card, extras.as_card, report)?;
        }
    }
    for (family, format, quant, kv_cache_dtype) in CASES {
        let outcome = check_model(&Config { quant, kv_cache_dtype, ..config.clone() }, extras, family);
        let outcome = outcome.unwrap_or_else(|error| Err(error.to_string()));
        report(Check { name: format!("model {family}, {format}"), outcome });
    }
    Ok(())
}

type Outcome = std::result::Result<String, String>;

fn check_model(config: &Config, extras: &Extras, family: &str) -> Result<Outcome> {
    let model = Models::new(tiny_model(family)?, extras, &NoProgress)?;
    let seat = Seat::alone(None, None);
    let mut reference = Rank::alone(Reference::default(), config, Shard::WHOLE, seat, &model, &NoProgress)?;
    let Started { mut executor, caches, .. } = ranks::start(config, &model, &NoProgress)?;
    let run = |executor: &mut dyn Executor, feed_back| run(executor, &caches, feed_back);
    let (expected, scored) = (run(&mut reference, false)?, run(&mut *executor, false)?);
    if config.device == DeviceChoice::Cpu {
        return Ok(compare(&scored, &expected, CPU_TOLERANCE));
    }
    let agreement = compare(&scored, &expected, GPU_TOLERANCE);
    let generated = run(&mut *executor, true)?;
    drop(executor);
    let mut eager = ranks::start(&Config { no_graphs: true, ..config.clone() }, &model, &NoProgress)?.executor;
    let tokens = |picks: Vec<Picked>| picks.into_iter().map(|pick| pick.token).collect::<Vec<_>>();
    if tokens(run(&mut *eager, true)?) != tokens(generated) {
        return Ok(Err("the tokens with graphs differ from those without".to_owned()));
    }
    Ok(agreement.map(|errors| format!("{errors}; the same tokens without graphs")))
}

fn tiny_model(family: &str) -> Result<Model> {
    let mut config = json!({
        "model_type": family, "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 384,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT_TOKENS, "sliding_window": 24,
        // Every expert is chosen, since a random router near a tie would choose another than the reference.
        "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    });
    let sliding_and_full = ["sliding_attention", "full_attention"];
    let own = match family {
        "qwen3" => json!({"head_dim": 128, "tie_word_embeddings": true}),
        "qwen3_5_text" | "qwen3_5_moe_text" => json!({
            "head_dim": 256, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
        }),
        "smollm3" => json!({"no_rope_layers": [1, 0]}),
        "phi3" => json!({"head_dim": 96, "partial_rotary_factor": 0.5}),
        "gemma3_text" => json!({"head_dim": 256, "layer_types": sliding_and_full, "query_pre_attn_scalar": 200}),
        "gemma4_text" => json!({
            "head_dim": 256, "num_hidden_layers": 4, "layer_types": sliding_and_full.repeat(2),
            "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64,
        }),
        "gemma4_unified_text" => json!({
            "head_dim": 256, "attention_k_eq_v": true, "num_global_key_value_heads": 1, "final_logit_softcapping": 10,
        }),
        _ => json!({}),
    };
    for (key, value) in own.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    Ok(Model::random(&config.to_string())?)
}

/// Runs [`STEPS`], each queued before the last is read, and returns a pick for every token. The tokens are fixed,
/// unless `feed_back` has a sequence that decodes take its last pick from the device.
fn run(executor: &mut dyn Executor, caches: &Caches, feed_back: bool) -> Result<Vec<Picked>> {
    let sampling = Arc::new(Sampling { logprobs: Some(0), ..Sampling::default() });
    let token_at = |sequence: usize, position: usize| ((position * position + 37 * sequence + 11) % VOCABULARY) as u32;
    let (mut lengths, mut last_picks, mut picked) = ([0; SEQUENCES], [0; SEQUENCES], Vec::new());
    for (number, counts) in STEPS.iter().enumerate() {
        let (mut batch, mut states) = (Batch::default(), Vec::new());
        for (index, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
            let positions = lengths[index]..lengths[index] + count;
            let token = |position| match count {
                1 if feed_back => Token::Picked(last_picks[index]),
                _ => Token::Known(token_at(index, position)),
            };
            let pick = |position| Pick { sampling: sampling.clone(), target: Some(token_at(index, position + 1)) };
            let pages = 0..positions.end.div_ceil(warpline_kernels::PAGE_TOKENS);
            batch.sequences.push(Sequence {
                start: positions.start,
                tokens: positions.clone().map(token).collect(),
                pages: pages.map(|page| (page * SEQUENCES + index) as u32).collect(),
                picks: positions.map(pick).collect(),
            });
            states.push(StateRun::new((lengths[index] > 0).then_some(index as u32), index as u32));
            lengths[index] += count;
            last_picks[index] = batch.pick_count() as u32 - 1;
        }
        let mut work = Work::from(batch);
        work.states = states;
        for window in &caches.windows {
            let first_page = |start: usize| (start + 1).saturating_sub(window.tokens) / warpline_kernels::PAGE_TOKENS;
            work.windows
                .push(work.batch.sequences.iter().map(|run| run.pages[first_page(run.start)..].to_vec()).collect());
        }
        executor.forward(&work)?;
        executor.sample(&[])?;
        if number > 0 {
            picked.extend(executor.collect()?);
        }
    }
    picked.extend(executor.collect()?);
    Ok(picked)
}

fn compare(actual: &[Picked], expected: &[Picked], (mean_limit, worst_limit): (f32, f32)) -> Outcome {
    if actual.len() != expected.len() {
        return Err(format!("{} picks came back, not {}", actual.len(), expected.len()));
    }
    let logprob = |pick: &Picked| pick.logprob.unwrap_or(f32::NAN);
    let errors = actual.iter().zip(expected).map(|(actual, expected)| (logprob(actual) - logprob(expected)).abs());
    let (mean, worst) = (errors.clone().sum::<f32>() / actual.len() as f32, errors.fold(0.0, f32::max));
    let found = format!("prefill and decode differ from the reference by {mean:.4} nats, at most {worst:.4}");
    // A NaN reaches the mean, and fails.
    if mean <= mean_limit && worst <= worst_limit {
        Ok(found)
    } else {
        Err(format!("{found}; the limits are {mean_limit} and {worst_limit}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scores(family: &str, quant: Option<Scheme>) -> Vec<Picked> {
        let config = Config { device: DeviceChoice::Cpu, threads: Some(1), quant, ..Config::default() };
        let mut started = ranks::start(
            &config,
            &Models::new(tiny_model(family).unwrap(), &Extras::default(), &NoProgress).unwrap(),
            &NoProgress,
        )
        .unwrap();
        run(&mut *started.executor, &started.caches, false).unwrap()
    }

    #[test]
    fn a_wrong_model_fails_even_at_the_gpu_tolerance() {
        let llama = scores("llama", None);
        assert!(compare(&llama, &llama, GPU_TOLERANCE).is_ok());
        let mut with_nan = llama.clone();
        with_nan[3].logprob = Some(f32::NAN);
        for (fault, wrong) in [
            ("a window", scores("mistral", None)),
            ("a bias", scores("qwen2", None)),
            ("other weights", scores("llama", Some(Scheme::Int4))),
            ("a NaN", with_nan),
        ] {
            let outcome = compare(&wrong, &llama, GPU_TOLERANCE);
            assert!(outcome.is_err(), "{fault}: {outcome:?}");
        }
    }
}
