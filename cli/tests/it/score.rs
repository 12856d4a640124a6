//! `warpline score`, against float32 transformers.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::support::{REAL_MODEL, fixtures, has_gpu, json_lines, refusal, succeed, tiny, tiny_names};

/// transformers in bf16 is about half this far from itself in float32.
const MAX_MEAN_ERROR_NATS: f64 = 0.1;
/// Rounding changes the first choice only at near ties.
const MIN_ARGMAX_AGREEMENT: f64 = 0.85;

fn column(lines: &[Value], name: &str) -> Vec<f64> {
    lines.iter().flat_map(|line| line[name].as_array().unwrap()).map(|value| value.as_f64().unwrap()).collect()
}

/// Scores the golden file's tokens through prefill and through decode.
fn check(model: &str, golden: &Path, device: &str) {
    let input = fs::read_to_string(golden).unwrap();
    let expected = json_lines(&input);
    for path in [&[][..], &["--decode"]] {
        // Tests run side by side, so none may take a card's whole memory for its cache.
        let arguments = [&["score", model, "--json", "--device", device, "--kv-cache-tokens", "16384"], path].concat();
        let scored = json_lines(&succeed(&arguments, &input).0);
        assert_eq!(column(&scored, "tokens"), column(&expected, "tokens"));
        let mean = |name, measure: fn(f64, f64) -> f64| {
            let (ours, theirs) = (column(&scored, name), column(&expected, name));
            assert_eq!(ours.len(), theirs.len());
            ours.iter().zip(&theirs).map(|(&a, &b)| measure(a, b)).sum::<f64>() / ours.len() as f64
        };
        let (error, agreement) = (mean("logprobs", |a, b| (a - b).abs()), mean("argmax", |a, b| (a == b).into()));
        assert!(error < MAX_MEAN_ERROR_NATS, "{arguments:?}: the mean error is {error} nats");
        assert!(agreement > MIN_ARGMAX_AGREEMENT, "{arguments:?}: {agreement} of the first choices agree");
    }
}

fn check_tiny_models(device: &str) {
    for folder in tiny_names().iter().map(|name| tiny(name)) {
        check(&folder, &Path::new(&folder).join("golden.jsonl"), device);
    }
}

#[test]
fn tiny_models_agree_with_transformers() {
    check_tiny_models("cpu");
}

#[test]
fn the_real_model_agrees_with_transformers() {
    check(REAL_MODEL, &fixtures().join("smollm2-135m.jsonl"), "cpu");
}

#[test]
fn the_gpu_agrees_with_transformers() {
    if has_gpu("score::the_gpu_agrees_with_transformers") {
        check_tiny_models("cuda");
        check(REAL_MODEL, &fixtures().join("smollm2-135m.jsonl"), "cuda");
    }
}

#[test]
fn perplexity_weighs_every_token_alike() {
    let arguments = ["score", &tiny("llama"), "--device", "cpu"];
    let input = "{\"text\": \"One short line.\"}\n{\"tokens\": [5]}\n{\"tokens\": [5, 6, 7]}\n";
    let lines = json_lines(&succeed(&[&arguments[..], &["--json"]].concat(), input).0);
    assert_eq!(lines[1], serde_json::json!({"tokens": [5], "logprobs": [], "argmax": []}));
    let logprobs = column(&lines, "logprobs");
    let expected = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();

    let (summary, _) = succeed(&arguments, input);
    let printed: f64 = summary.split(' ').nth(1).unwrap().parse().unwrap();
    assert!((printed / expected - 1.0).abs() < 1e-4, "{summary} is not {expected}");
    assert!(summary.contains(&format!("over {} tokens", logprobs.len())), "{summary}");
}

#[test]
fn a_line_that_cannot_be_scored_is_named() {
    for (line, cause) in [
        ("{\"text\": ".to_owned(), "line 3: not JSON"),
        ("{\"tokens\": []}".to_owned(), "line 3: there are no tokens"),
        ("{\"tokens\": [1, 4000000]}".to_owned(), "line 3: token id 4000000 is outside"),
        (format!("{{\"tokens\": {:?}}}", [1; 33]), "line 3: 33 tokens do not fit the context of 32"),
    ] {
        let arguments = ["score", &tiny("llama"), "--device", "cpu", "--max-model-len", "32"];
        let stderr = refusal(&arguments, &format!("{{\"tokens\": {:?}}}\n\n{line}\n", [1; 32]));
        assert!(stderr.contains(cause), "{stderr}");
    }
}

#[test]
fn gguf_files_agree_with_their_dequantized_weights() {
    for (name, file) in [("qwen3", "model-00001-of-00003.gguf"), ("qwen35", "model.gguf")] {
        let folder = crate::support::fixtures().join(format!("blocks/gguf-{name}"));
        check(folder.join(file).to_str().unwrap(), &folder.join("golden.jsonl"), "cpu");
    }
}

#[test]
fn published_formats_are_made_only_for_random_models() {
    let (folder, line) = (tiny("llama"), r#"{"tokens": [1, 2, 3]}"#);
    let score = |quant| succeed(&["score", &format!("random:{folder}"), "--json", "--device=cpu", quant], line).0;
    assert!(score("--quant=nvfp4") != score("--quant=q4_k_m") && score("--quant=nvfp4") != score("--quant=none"));
    let message = crate::support::refusal(&["score", &folder, "--quant=q4_k_m"], line);
    assert!(message.contains("only for `random:` models"), "{message}");
}
