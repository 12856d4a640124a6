//! `warpline run`.

use serde_json::Value;

use crate::support::{REAL_MODEL, json_lines, succeed, tiny};

fn run(model: &str, flags: &[&str]) -> Value {
    json_lines(&succeed(&[&["run", model, "--device", "cpu", "--json"], flags].concat(), "").0).remove(0)
}

#[test]
fn the_real_model_answers_and_stops() {
    let reply = run(REAL_MODEL, &["--prompt", "What is the capital of France?", "--max-tokens", "40"]);
    assert_eq!(reply["text"], "The capital of France is Paris.");
    assert_eq!(reply["finish_reason"], "stop");
    assert_eq!(reply["tokens"].as_array().unwrap().last().unwrap(), 2);
}

#[test]
fn greedy_tokens_are_those_that_score_ranks_first() {
    let model = tiny("qwen3");
    let reply = run(&model, &["--raw", "--prompt", "Once upon a time", "--max-tokens", "12"]);
    let (prompt, tokens) = (reply["prompt_tokens"].as_array().unwrap(), reply["tokens"].as_array().unwrap());
    assert_eq!((tokens.len(), reply["finish_reason"].as_str()), (12, Some("length")));

    let line = serde_json::json!({"tokens": ([&prompt[..], tokens].concat())}).to_string();
    let scored = json_lines(&succeed(&["score", &model, "--device", "cpu", "--json"], &line).0);
    assert_eq!(scored[0]["argmax"].as_array().unwrap()[prompt.len() - 1..], tokens[..]);
}

#[test]
fn a_seed_decides_the_reply() {
    let reply =
        |seed| run(&tiny("llama"), &["--prompt", "Hi", "--max-tokens", "16", "--temperature", "2", "--seed", seed]);
    assert_eq!(reply("1"), reply("1"));
    assert_ne!(reply("1")["tokens"], reply("2")["tokens"]);
}

#[test]
fn the_template_and_the_system_message_reach_the_prompt() {
    let length = |flags: &[&str]| {
        let reply = run(&tiny("qwen2"), &[&["--prompt", "Hi", "--max-tokens", "1"], flags].concat());
        reply["prompt_tokens"].as_array().unwrap().len()
    };
    let (raw, chat) = (length(&["--raw"]), length(&[]));
    assert!(raw < chat && chat < length(&["--system", &"Be brief. ".repeat(20)]));
}
