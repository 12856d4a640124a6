//! Where a reply ends, and what its text is.

use warpline_engine::FinishReason::{Length, Stop};
use warpline_engine::{Engine, Error, Event, GrammarSpec, Request};

use crate::support::{CONTEXT_TOKENS, config, load, request, run};

/// A request whose reply can only be `text`, in whichever tokens the seed prefers.
fn dictated(engine: &Engine, text: &str, seed: u64) -> Request {
    let grammar = engine.grammar(&GrammarSpec::Lark(format!("start: {}", serde_json::json!(text)))).unwrap();
    Request { grammar: Some(grammar), ..request(seed, 100) }
}

#[test]
fn the_text_is_what_the_tokens_add_to_the_prompt() {
    for model in ["llama", "mistral"] {
        let engine = load(config(model));
        let tokenizer = engine.tokenizer();
        for (seed, text) in [" the 🌍 is round", "é€ \u{10ffff}", "  two\n spaces "].iter().cycle().take(24).enumerate()
        {
            let prompt = tokenizer.encode("so", true).unwrap();
            let reply = run(&engine, Request { prompt: prompt.clone(), ..dictated(&engine, text, seed as u64) });
            assert_eq!(reply.text, *text);
            assert_eq!(tokenizer.decode(&[prompt, reply.tokens].concat(), true).unwrap(), format!("so{text}"));
        }
    }
}

#[test]
fn free_text_equals_the_tokenizers_with_special_tokens_or_without() {
    let engine = load(config("llama"));
    let special = engine.tokenizer().token_id("<|im_start|>").unwrap();
    let mut specials_seen = 0;
    for seed in 0..20 {
        let mut request = Request { skip_special_tokens: seed % 2 == 0, ..request(seed, 60) };
        request.sampling.logit_bias = vec![(special, 5.0)];
        let reply = run(&engine, request);
        assert_eq!(reply.text, engine.tokenizer().decode(&reply.tokens, seed % 2 == 0).unwrap());
        specials_seen += usize::from(reply.tokens.contains(&special));
    }
    assert!(specials_seen > 10);
}

#[test]
fn a_stop_string_is_cut_and_a_false_start_is_kept() {
    let engine = load(config("mistral"));
    for (stop, text) in [("c d", "a b "), ("a", ""), ("e f", "a b c d e"), ("", "a b c d e")] {
        let reply = run(&engine, Request { stop: vec![stop.into()], ..dictated(&engine, "a b c d e", 1) });
        assert_eq!((&*reply.text, reply.reason), (text, Some(Stop)));
    }
}

#[test]
fn a_stop_string_ends_a_reply_that_nobody_is_reading() {
    let engine = load(config("llama"));
    let unread = engine.submit(Request { stop: vec!["b".into()], ..dictated(&engine, &"ab".repeat(40), 1) }).unwrap();
    run(&engine, request(1, 50));
    assert!(engine.stats().generated_tokens <= 52);
    drop(unread);
}

#[test]
fn a_stop_token_counts_but_adds_no_text() {
    let engine = load(config("llama"));
    let free = run(&engine, request(3, 20));
    let end = (5..20).find(|&index| !free.tokens[..index].contains(&free.tokens[index])).unwrap();
    let reply = run(&engine, Request { stop_token_ids: vec![free.tokens[end]], ..request(3, end + 1) });
    assert_eq!((&reply.tokens[..], reply.reason), (&free.tokens[..=end], Some(Stop)));
    assert_eq!(reply.text, run(&engine, request(3, end)).text);
}

#[test]
fn the_models_stop_token_yields_to_ignore_eos_and_min_tokens() {
    let engine = load(config("llama"));
    let eos = engine.info().eos_token_ids[0];
    for (ignore_eos, min_tokens, length, stops, reason) in
        [(false, 0, 1, 1, Stop), (true, 0, 9, 9, Length), (false, 4, 5, 1, Stop), (false, 9, 9, 0, Length)]
    {
        let mut request = Request { ignore_eos, min_tokens, ..request(1, 9) };
        request.sampling.logit_bias = vec![(eos, 100.0)];
        let reply = run(&engine, request);
        let stops_seen = reply.tokens.iter().filter(|&&token| token == eos).count();
        assert_eq!((reply.tokens.len(), stops_seen, reply.reason), (length, stops, Some(reason)));
    }
}

#[test]
fn an_exact_fit_is_served_and_one_more_is_refused() {
    let engine = load(warpline_engine::Config { kv_cache_tokens: Some(CONTEXT_TOKENS), ..config("llama") });
    let sized =
        |room: usize, max_tokens| Request { prompt: vec![7; CONTEXT_TOKENS - room], max_tokens, ..request(1, 0) };
    for (room, max_tokens) in [(5, Some(5)), (5, None), (1, None), (0, Some(0))] {
        let reply = run(&engine, sized(room, max_tokens));
        assert_eq!((reply.tokens.len(), reply.reason), (room, Some(Length)));
    }
    for (room, max_tokens) in [(5, Some(6)), (0, None), (5, Some(usize::MAX))] {
        assert!(matches!(engine.submit(sized(room, max_tokens)), Err(Error::ContextLength { .. })));
    }
}

#[test]
fn a_request_with_every_token_banned_fails_alone() {
    let engine = load(config("llama"));
    let mut banned =
        engine.submit(Request { stop_token_ids: (0..384).collect(), min_tokens: 1, ..request(1, 5) }).unwrap();
    let last = std::iter::from_fn(|| banned.blocking_next()).last();
    assert!(matches!(last, Some(Event::Failed(reason)) if reason.contains("banned")));
    assert_eq!(run(&engine, request(1, 5)).tokens.len(), 5);
}
