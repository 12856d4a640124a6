//! `warpline chat`, from a pipe.

use std::fs;
use std::io::{Read, Write};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::scripted;
use crate::support::{REAL_MODEL, succeed, tiny, warpline};

/// The stdout and stderr of a greedy chat.
fn chat(model: &str, flags: &[&str], input: &str) -> (String, String) {
    succeed(&[&["chat", model, "--device", "cpu", "--temperature", "0"], flags].concat(), input)
}

/// For each reply, the length of its prompt and how much of that was cached.
fn prompts(stderr: &str) -> Vec<(usize, usize)> {
    let counts =
        stderr.lines().filter_map(|line| line.split_once("prompt of ")?.1.split_once(" cached")?.0.split_once(", "));
    counts.map(|(length, cached)| (length.parse().unwrap(), cached.parse().unwrap())).collect()
}

#[test]
fn a_later_turn_remembers_and_reuses_the_earlier_ones() {
    let (stdout, stderr) = chat(REAL_MODEL, &["--max-tokens", "12"], "My name is Ada.\nWhat is my name?\n");
    assert!(stdout.lines().last().unwrap().contains("Ada"), "{stdout}");
    let [(first, 0), (_, cached)] = prompts(&stderr)[..] else { panic!("{stderr}") };
    assert!(cached >= first / 16 * 16 && cached > 0, "{stderr}");
    assert!(stderr.contains("tokens/s"), "{stderr}");
}

#[test]
fn reasoning_is_shown_apart_from_the_answer() {
    for (template, special, script) in [
        ("A", &[][..], "<think>¦Hm.¦</think>¦Yes."),
        ("{# <|channel> #}A", &["<|channel>", "<channel|>"], "<|channel>¦thought\nHm.¦<channel|>¦Yes."),
        (
            "{# <|channel|><|message|> #}A",
            &["<|end|>"],
            "<|channel|>analysis<|message|>Hm.¦<|end|>¦<|channel|>final<|message|>Yes.",
        ),
    ] {
        let folder = scripted::reciting(template, special, script);
        let (stdout, stderr) = chat(folder.path().to_str().unwrap(), &[], "Hi\n");
        assert!(stdout == "Yes.\n" && stderr.contains("[thinking]\nHm.\n[answer]\n"), "{stdout} {stderr}");
    }
}

#[test]
fn commands_change_the_prompt_and_are_not_sent() {
    let system = "Be brief. ".repeat(20);
    let input = format!("Hi\r\n\nHi\n/reset\nHi\n/reset\n/system {system}\nHi\n/nope\n/exit\nHi\n");
    let (_, stderr) = chat(&tiny("qwen2"), &["--max-tokens", "4"], &input);
    let [(first, _), (second, _), (after_reset, _), (with_system, _)] = prompts(&stderr)[..] else {
        panic!("{stderr}")
    };
    assert!(second > first && after_reset == first && with_system > first, "{stderr}");
    assert!(stderr.contains("there is no command /nope"), "{stderr}");
}

#[test]
fn a_piped_line_that_is_not_utf8_is_not_sent() {
    let flags = ["chat", &tiny("qwen2"), "--device=cpu", "--max-tokens=1"];
    let mut child = warpline(&flags).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"caf\xe9\rH\0i\0\rHi\r").unwrap();
    let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(stderr.contains("line 1 is not UTF-8") && stderr.contains("line 2 is not UTF-8"), "{stderr}");
    assert_eq!(prompts(&stderr), prompts(&succeed(&flags, "Hi\n").1));
}

#[test]
fn a_saved_conversation_goes_on_where_it_was() {
    let (folder, model) = (TempDir::new().unwrap(), tiny("qwen2"));
    let file = folder.path().join("my chat.json").display().to_string();
    let (_, stderr) = chat(&model, &["--max-tokens", "4", "--system", "Brief."], &format!("Hi\n/save {file}\nHo\n"));
    let (mut saved, expected): (Value, _) =
        (serde_json::from_slice(&fs::read(&file).unwrap()).unwrap(), prompts(&stderr)[1].0);
    assert_eq!(
        [&saved[0], &saved[1]],
        [&json!({"role": "system", "content": "Brief."}), &json!({"role": "user", "content": "Hi"})]
    );
    let go_on = || chat(&model, &["--max-tokens", "4"], &format!("Forget this.\n/load '{file}'\nHo\n")).1;
    assert_eq!(prompts(&go_on())[1].0, expected);

    saved[1]["content"] = json!([{"type": "text", "text": "Hi"}]);
    fs::write(&file, format!("\u{feff}{}\r\n", json!({"model": "m", "messages": saved}))).unwrap();
    assert_eq!(prompts(&go_on())[1].0, expected);

    for (text, cause) in [
        ("Hi", "is not one JSON value"),
        ("{}", "must hold a list"),
        (r#"[{"role": "user", "content": "a"}, {"role": "tool", "content": "b"}]"#, "message 2 of"),
        (r#"[{"role": "user", "content": [{"type": "image_url"}]}]"#, "all text"),
    ] {
        fs::write(&file, text).unwrap();
        let stderr = go_on();
        assert!(stderr.contains("[not loaded: ") && stderr.contains(cause), "{stderr}");
        assert!(prompts(&stderr)[1].0 > prompts(&stderr)[0].0, "the conversation is kept: {stderr}");
    }
    let (_, stderr) = chat(&model, &[], "/save\n/save /no/such/folder/a.json\n");
    assert!(stderr.contains("name a file") && stderr.contains("cannot write /no/such"), "{stderr}");
}

#[test]
fn a_full_context_forgets_old_turns_and_goes_on() {
    let input = format!("{}{}\nBye\n", "Tell me more about that.\n".repeat(8), "word ".repeat(200));
    let (_, stderr) = chat(&tiny("qwen2"), &["--max-tokens", "8", "--max-model-len", "128"], &input);
    assert_eq!(prompts(&stderr).len(), 9, "{stderr}");
    assert!(stderr.contains("oldest turns forgotten") && stderr.contains("[not sent: this message alone"), "{stderr}");
}

#[test]
fn ctrl_c_stops_the_reply_and_not_the_chat() {
    // Random weights have no stop token, so this reply is far from over when the signal comes.
    let mut child = warpline(&["chat", "random:smollm2-135m", "--device", "cpu", "--seed", "1"]).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Hi\n/reset\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && stderr.contains("; stopped]\n[the conversation is forgotten]"), "{stderr}");
}

#[test]
fn control_characters_from_the_model_are_spelled_out() {
    let flags = ["--device", "cpu", "--temperature", "2", "--seed", "1", "--max-tokens", "50"];
    let (stdout, _) =
        succeed(&[&["chat", &tiny("llama")], &flags[..]].concat(), &"Hi\n/reset\nHo\n/reset\nHa\n".repeat(2));
    assert!(stdout.contains("\\x0") || stdout.contains("\\x1"), "the model wrote no control character: {stdout}");
    assert!(!stdout.contains(|character: char| character.is_control() && !"\n\t".contains(character)), "{stdout:?}");
}
