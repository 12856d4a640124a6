//! Streams one reply: `cargo run --release --example generate`.

use serde_json::json;
use warpline_engine::{Chat, Config, Engine, Event, NoProgress, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config { model: "HuggingFaceTB/SmolLM2-135M-Instruct".into(), ..Config::default() };
    let engine = Engine::load(&config, &NoProgress)?;

    let messages = vec![json!({"role": "user", "content": "Why is the sky blue?"})];
    let prompt = engine.tokenizer().encode_chat(&Chat { messages, add_generation_prompt: true, ..Chat::default() })?;
    let mut generation = engine.submit(Request { prompt, max_tokens: Some(100), ..Request::default() })?;
    while let Some(event) = generation.blocking_next() {
        match event {
            Event::Token { text, .. } => print!("{text}"),
            Event::Finished { text, .. } => println!("{text}"),
            Event::Failed(reason) => return Err(reason.into()),
            Event::Started { .. } | Event::PromptScores(_) => {}
        }
    }
    Ok(())
}
