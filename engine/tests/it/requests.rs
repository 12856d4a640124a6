//! Refusals, scores, the prefix cache and the figures.

use warpline_engine::{Error, Event, MAX_STOP_BYTES, MAX_STOP_STRINGS, Request};

use crate::support::{config, load, request, run, run_all};

#[test]
fn a_bad_field_is_refused_by_name_and_nothing_of_its_batch_runs() {
    type Spoil = fn(&mut Request);
    let cases: [(&str, Spoil); 16] = [
        ("prompt", |request| request.prompt.clear()),
        ("prompt", |request| request.prompt.push(384)),
        ("min_tokens", |request| request.min_tokens = 6),
        ("stop_token_ids", |request| request.stop_token_ids.push(u32::MAX)),
        ("stop", |request| request.stop = vec!["a".into(); MAX_STOP_STRINGS + 1]),
        ("stop", |request| request.stop.push("a".repeat(MAX_STOP_BYTES + 1))),
        ("logprobs", |request| request.logprobs = Some(21)),
        ("prompt_logprobs", |request| request.prompt_logprobs = Some(21)),
        ("temperature", |request| request.sampling.temperature = f32::NAN),
        ("top_p", |request| request.sampling.top_p = 1.1),
        ("min_p", |request| request.sampling.min_p = -0.1),
        ("repetition_penalty", |request| request.sampling.repetition_penalty = 0.0),
        ("frequency_penalty", |request| request.sampling.frequency_penalty = 2.5),
        ("presence_penalty", |request| request.sampling.presence_penalty = f32::NEG_INFINITY),
        ("logit_bias", |request| request.sampling.logit_bias.push((384, 1.0))),
        ("logit_bias", |request| request.sampling.logit_bias.push((1, 101.0))),
    ];
    let engine = load(config("llama"));
    for (field, spoil) in cases {
        let mut bad = request(1, 5);
        spoil(&mut bad);
        let error = engine.submit_all(vec![request(1, 5), bad]).unwrap_err();
        assert!(matches!(&error, Error::Invalid { param, message } if *param == field && message.contains(field)));
    }
    run(&engine, request(1, 5));
    assert_eq!(engine.stats().generated_tokens, 5);
}

#[test]
fn settings_at_their_extremes_are_greedy_and_unseeded_replies_differ() {
    let engine = load(config("llama"));
    let with = |temperature, top_p, top_k, seed| {
        let mut request = request(0, 20);
        request.sampling = warpline_engine::SamplingParams { temperature, top_p, top_k, seed, ..request.sampling };
        run(&engine, request).tokens
    };
    let greedy = with(0.0, 1.0, None, None);
    assert_eq!(with(1e-40, 1.0, None, None), greedy);
    assert_eq!(with(2.0, 0.0, None, None), greedy);
    assert_eq!(with(2.0, 1.0, Some(1), None), greedy);
    assert_eq!(with(2.0, 1.0, Some(0), Some(1)), with(2.0, 1.0, None, Some(1)));
    assert_ne!(with(2.0, 1.0, None, None), with(2.0, 1.0, None, None));
}

#[test]
fn scoring_a_reply_as_a_prompt_gives_its_own_scores() {
    let engine = load(config("llama"));
    let first = request(1, 40);
    let reply = run(&engine, first.clone());
    let prompt = [&first.prompt[..], &reply.tokens].concat();
    for prefill_by_token in [false, true] {
        let scored = Request { prompt: prompt.clone(), prompt_logprobs: Some(2), prefill_by_token, ..request(1, 0) };
        let scores = run(&engine, scored).prompt_scores.unwrap();
        assert_eq!(scores[first.prompt.len() - 1..], reply.scores);
    }
    for max_tokens in [0, 1] {
        let lone = Request { prompt: vec![7], prompt_logprobs: Some(0), ..request(1, max_tokens) };
        assert_eq!(run(&engine, lone).prompt_scores, Some(Vec::new()));
    }
}

#[test]
fn prompts_fed_by_token_share_their_steps() {
    let engine = load(config("llama"));
    let line = Request { prompt: (0..50).collect(), prompt_logprobs: Some(1), prefill_by_token: true, ..request(1, 0) };
    run_all(&engine, &vec![line; 8]);
    assert_eq!(engine.stats().steps, 49);
}

#[test]
fn a_prefix_is_paid_for_once_until_a_profile_overwrites_it() {
    let engine = load(config("llama"));
    let long = |seed| Request { prompt: (0..100).collect(), ..request(seed, 30) };
    let replies = run_all(&engine, &[long(1), long(2), long(3)]);
    let stats = engine.stats();
    assert_eq!((stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens, stats.steps), (300, 192, 90, 30));
    assert_eq!((stats.running, stats.waiting, stats.kv_pages_in_use), (0, 0, 0));

    assert!(!engine.profile(4, 1, 100).unwrap().is_empty());
    assert!(matches!(engine.profile(64, 1, 100), Err(Error::Invalid { .. })));
    assert_eq!(run(&engine, long(1)), replies[0]);
    assert_eq!(engine.stats().cached_tokens, 192);

    let prompt = [&long(1).prompt[..], &replies[0].tokens, &[7]].concat();
    let mut second_turn = engine.submit(Request { prompt, ..request(1, 1) }).unwrap();
    assert!(matches!(second_turn.blocking_next(), Some(Event::Started { cached_tokens: 128, .. })));
}

#[test]
fn bytes_moved_leave_out_what_a_sliding_window_hides() {
    let file = std::fs::read_to_string(config("mistral").model + "/config.json").unwrap();
    let window = serde_json::from_str::<serde_json::Value>(&file).unwrap()["sliding_window"].as_u64().unwrap() as usize;
    for (model, seen_by_second_step) in [("llama", 201), ("mistral", window)] {
        let engine = load(config(model));
        run(&engine, Request { prompt: vec![20; 200], ..request(0, 2) });
        let info = engine.info();
        let expected = 2 * info.step_weight_bytes + (200 + seen_by_second_step) * info.kv_bytes_per_token;
        assert_eq!(engine.stats().bytes_moved, expected as u64, "{model}");
    }
}
