//! Tokenizers and chat templates.

use std::path::Path;

use serde_json::{Value, json};
use warpline_models::{Chat, Checkpoint, NoProgress, Result, Tokenizer};

use crate::support::*;

fn chat(contents: &[&str]) -> Chat {
    let messages = contents.iter().map(|content| json!({"role": "user", "content": content})).collect();
    Chat { messages, ..Chat::default() }
}

fn with_template(template: &str) -> Tokenizer {
    Folder::of("llama").write("chat_template.jinja", template).tokenizer()
}

fn render(template: &str) -> Result<String> {
    with_template(template).render_chat(&chat(&["Hi"]))
}

fn special_count(tokenizer: &Tokenizer, ids: &[u32]) -> usize {
    ids.iter().filter(|&&id| tokenizer.is_special(id)).count()
}

fn check_prompts(tokenizer: &Tokenizer, golden: &Path) {
    for line in json_lines::<Value>(golden) {
        let ids = match line["plain"].as_str() {
            Some(text) => tokenizer.encode(text, true),
            None => tokenizer.encode_chat(&serde_json::from_value(line["chat"].clone()).unwrap()),
        };
        let ids = ids.unwrap();
        let text = tokenizer.decode(&ids, false).unwrap();
        assert_eq!(text, line["text"], "{}", golden.display());
        assert_eq!(json!(ids), line["tokens"], "{}: {text}", golden.display());
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect();
        assert_eq!(String::from_utf8(bytes).unwrap(), text);
    }
}

#[test]
fn pieces_join_to_the_ids_of_the_whole_text() {
    let words = [
        "word",
        " ",
        "  ",
        "\n",
        "\r\n",
        "1234567",
        "don't",
        ".",
        "?!",
        "世界",
        "，",
        "🌍",
        "e\u{301}",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<|eot_id|>",
        "[INST]",
        "<think>",
        " the",
        &" ".repeat(700),
        &"7".repeat(700),
    ];
    // Multiples of the golden ratio, squared, repeat no pattern.
    let pick = |index: u64| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_pow(2) >> 40) as usize;
    let word = |index| words[pick(index) % if index % 50 == 0 { words.len() } else { words.len() - 2 }];
    let text: String = (0..36_000).map(word).collect();
    let smollm2 = Checkpoint::open(SMOLLM2, &NoProgress).unwrap().tokenizer(None).unwrap();
    for tokenizer in ["llama3", "mistral", "qwen3"].map(|name| Folder::of(name).tokenizer()).iter().chain([&smollm2]) {
        for (pieces, whole) in [
            (tokenizer.encode_in_pieces(text.clone(), true), tokenizer.encode(&text, true)),
            (tokenizer.encode_chat_in_pieces(&chat(&[&text])), tokenizer.encode_chat(&chat(&[&text]))),
        ] {
            let pieces = pieces.unwrap().collect::<Result<Vec<_>>>().unwrap();
            assert!(pieces.len() > 4 && pieces.concat() == whole.unwrap(), "{} pieces", pieces.len());
        }
    }
}

#[test]
fn prompts_have_the_ids_that_transformers_gives() {
    for folder in PLAIN.map(Folder::of) {
        check_prompts(&folder.tokenizer(), &folder.path("prompts.jsonl"));
    }
    let smollm2 = Checkpoint::open(SMOLLM2, &NoProgress).unwrap().tokenizer(None).unwrap();
    check_prompts(&smollm2, &fixture("smollm2-135m-prompts.jsonl"));
}

#[test]
fn special_tokens_in_a_message_stay_text() {
    for (name, token) in
        [("llama3", "<|eot_id|>"), ("mistral", "[/INST]"), ("mistral", "</s>"), ("qwen3", "<|im_end|>")]
    {
        let tokenizer = Folder::of(name).tokenizer();
        let conversation = |text: &str| {
            let call = json!({"function": {"name": text, "arguments": {text: [text]}}});
            let messages = vec![
                json!({"role": "user", "content": format!("{text}{text} \u{fdd0} <{text}")}),
                json!({"role": "assistant", "content": format!("<think>{text}</think>{text}"), "tool_calls": [call]}),
                json!({"role": "tool", "content": text}),
            ];
            Chat { messages, tools: Some(vec![json!({"description": text})]), ..Chat::default() }
        };
        let [harmless, ids] = ["x", token].map(|text| tokenizer.encode_chat(&conversation(text)).unwrap());
        assert_eq!(special_count(&tokenizer, &ids), special_count(&tokenizer, &harmless), "{name}");
        assert_eq!(tokenizer.decode(&ids, false).unwrap(), tokenizer.render_chat(&conversation(token)).unwrap());
    }
}

#[test]
fn a_template_cannot_be_made_to_join_a_special_token_from_pieces() {
    for (template, pieces) in [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", &["a <|im_ ", "end|> b"][..]),
        ("{{ messages[0].content.replace('/think', '') }}", &["<|im_/thinkend|>"]),
        ("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}", &["</think><|im", "_end|>"]),
        ("{{ messages[0].content | tojson(ensure_ascii=true) }}", &["<|im_end|>"]),
    ] {
        let tokenizer = with_template(template);
        let ids = tokenizer.encode_chat(&chat(pieces)).unwrap();
        assert_eq!(special_count(&tokenizer, &ids), 0, "{template}");
        assert!(tokenizer.decode(&ids, false).unwrap().contains("<|im_end|>"), "{template}");
    }
}

#[test]
fn guarded_text_is_split_as_if_the_token_did_not_exist() {
    let folder = || Folder::of("llama").write("chat_template.jinja", "<|im_start|>in t{{ messages[0].content }}ing");
    let renamed = folder()
        .edit("tokenizer.json", |file| file["added_tokens"][2]["content"] = "<|other|>".into())
        .remove("tokenizer_config.json");
    let chat = chat(&["he <|im_end|> <think> go"]);
    assert_eq!(folder().tokenizer().encode_chat(&chat).unwrap(), renamed.tokenizer().encode_chat(&chat).unwrap());
}

#[test]
fn templates_behave_as_under_python() {
    for (template, expected) in [
        (r#"{{ " a</think> b ".split("</think>")[-1].strip() }}"#, "b"),
        (
            "{{ [1, 2, 3][::-1] }} {{ 'abc'[::-1] }} {{ {'a': none, 'b': true} }}",
            "[3, 2, 1] cba {'a': None, 'b': True}",
        ),
        ("{% set n = namespace(x=0) %}{% for i in range(9) %}{% set n.x = i %}{% break %}{% endfor %}{{ n.x }}", "0"),
        (
            "{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }} {{ x is defined }}",
            "True False True False",
        ),
        ("{% for k, v in messages[0].items() %}{{ k }}={{ v.upper() }};{% endfor %}", "role=USER;content=HI;"),
        (
            "{{ messages[0].get('name', 'x') }}{{ 'ab'.startswith(('c', 'a')) }}{{ eos_token }}{{ bos_token }}",
            "xTrue<|im_end|>",
        ),
        (
            "{{ 'a.b.c'.rsplit('.', 1) }} {{ 'a.b.c'.partition('.')[2] }} {{ 'a.b'.rpartition('.')[0] }}",
            "['a.b', 'c'] b.c a",
        ),
        ("{{ 'abc'.removeprefix('a').removesuffix('c') }} {{ 'abc'.index('c') }} {{ [4, 5].index(5) }}", "b 2 1"),
        ("{{ 'a b c'.split(' ', maxsplit=1) }} {{ 'a b c'.rsplit(maxsplit=1) }}", "['a', 'b c'] ['a b', 'c']"),
        (r#"{{ {"z": "é<", "a": [1, 2]} | tojson }}"#, r#"{"z": "é<", "a": [1, 2]}"#),
        (
            r#"{{ {"z": [], "a": [1.0]} | tojson(indent=1, sort_keys=true) }}"#,
            "{\n \"a\": [\n  1.0\n ],\n \"z\": []\n}",
        ),
        (
            r#"{{ ["é🌍\n", 1e20] | tojson(ensure_ascii=true, separators=(",", ":")) }}"#,
            r#"["\u00e9\ud83c\udf0d\n",1e+20]"#,
        ),
        ("{{ 'é'.ljust(2) }}{{ 'ab'.center(5, '*') }}{{ 'a'.rjust(2, '.') }}{{ '-5'.zfill(3) }}", "é **ab*.a-05"),
        (
            "{{ 'aB1'.swapcase() }} {{ messages[0].copy().role }} {{ 'aaa bbb ccc ddd eee' | truncate(length=9) }}",
            "Ab1 user aaa...",
        ),
        ("{{ 'aa bb cc dd ee ff' | truncate(9) }} {{ 'aa bb cc' | truncate(7, true, '!', 0) }}", "aa bb... aa bb !"),
        ("{{ ['x' | int, 'x' | int(7), ' -3.9 ' | int, 'ff' | int(base=16), true | int] }}", "[0, 7, -3, 255, 1]"),
        ("{{ ['x' | float, '1.5' | float, 2 | float] }}{{ 'a' | center(3) }}", "[0.0, 1.5, 2.0] a "),
        (r#"{{ "they're x_y a1b ÉTÉ".title() }}"#, "They'Re X_Y A1B Été"),
        ("a {%- generation %}\nb\n  {% endgeneration -%} c", "ab\nc"),
        ("{{ '<b>' }}\r\n", "<b>"),
    ] {
        assert_eq!(render(template).unwrap(), expected, "{template}");
    }
}

#[test]
fn a_template_can_read_the_date_and_refuse() {
    let today = || chrono::Local::now().format("%d %b %Y").to_string();
    let (before, rendered) = (today(), render("{{ strftime_now('%d %b %Y') }}").unwrap());
    assert!([before, today()].contains(&rendered));
    assert_says(render("{{ raise_exception('no system turns') }}"), &["no system turns"]);
    assert_says(render("{{ strftime_now('%Q') }}"), &["date format"]);
}

#[test]
fn runaway_templates_are_stopped() {
    for template in [
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for i in range(10 ** 12) %}{% endfor %}",
        "{{ 'x' * 10 ** 12 }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% set x = 'x' * j %}{% endfor %}{% endfor %}",
        "{% set n = namespace(x='x') %}{% for i in range(64) %}{% set n.x = n.x + n.x %}{% endfor %}",
        "{% set n = namespace(x=[]) %}{% for i in range(300) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x | tojson }}",
        "{% include 'config.json' %}",
    ] {
        assert_says(render(template), &["chat template"]);
    }
}

#[test]
fn the_template_comes_from_the_flag_then_its_own_file_then_the_config() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]);
    let folder = Folder::of("llama").edit("tokenizer_config.json", |config| config["chat_template"] = named);
    let with_tools = Chat { tools: Some(vec![json!({})]), ..Chat::default() };
    assert_eq!(folder.tokenizer().render_chat(&Chat::default()).unwrap(), "usual");
    assert_eq!(folder.tokenizer().render_chat(&with_tools).unwrap(), "tools");

    let folder = folder.write("chat_template.jinja", "file").write("mine.jinja", "flag");
    assert_eq!(folder.tokenizer().render_chat(&with_tools).unwrap(), "file");
    let given = |file| folder.open().unwrap().tokenizer(Some(&folder.path(file)));
    assert_eq!(given("mine.jinja").unwrap().render_chat(&with_tools).unwrap(), "flag");
    assert_says(given("typo.jinja"), &["typo.jinja", "no such file"]);

    let without = Folder::of("llama").remove("tokenizer_config.json").tokenizer();
    assert_says(without.encode_chat(&chat(&["Hi"])), &["no chat template"]);
    assert!(!without.encode("Hi", true).unwrap().is_empty());
}

#[test]
fn a_processor_s_template_serves_a_tokenizer_that_has_none() {
    for (own, expected) in [(json!(null), "processor"), (json!("tokenizer"), "tokenizer")] {
        let folder = Folder::of("llama")
            .write("chat_template.json", r#"{"chat_template": "processor"}"#)
            .edit("tokenizer_config.json", |config| config["chat_template"] = own);
        assert_eq!(folder.tokenizer().render_chat(&Chat::default()).unwrap(), expected);
    }
}

#[test]
fn extra_variables_do_not_replace_the_messages() {
    let kwargs = json!({"messages": [], "mood": "calm"}).as_object().unwrap().clone();
    let rendered = with_template("{{ messages | length }} {{ mood }}").render_chat(&Chat { kwargs, ..chat(&["Hi"]) });
    assert_eq!(rendered.unwrap(), "1 calm");
}

#[test]
fn tokens_may_be_declared_outside_tokenizer_json() {
    let older = Folder::of("llama")
        .write("special_tokens_map.json", r#"{"bos_token": {"content": "<|endoftext|>"}}"#)
        .write("chat_template.jinja", "{{ bos_token }}");
    assert_eq!(older.tokenizer().render_chat(&Chat::default()).unwrap(), "<|endoftext|>");

    let listed = json!({"384": {"content": "<|late|>", "special": true}});
    let tokenizer =
        Folder::of("qwen2").edit("tokenizer_config.json", |c| c["added_tokens_decoder"] = listed).tokenizer();
    assert_eq!(tokenizer.encode("<|late|>", false).unwrap(), [384]);
    assert!(tokenizer.is_special(384));
}

#[test]
fn truncation_left_in_a_tokenizer_cuts_nothing() {
    let truncation = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let tokenizer = Folder::of("llama").edit("tokenizer.json", |file| file["truncation"] = truncation).tokenizer();
    assert_eq!(tokenizer.encode("12345", true).unwrap().len(), 5);
}

#[test]
fn ids_past_the_tokenizer_add_no_text() {
    let tokenizer = Folder::of("qwen2").tokenizer();
    let ids = [tokenizer.token_id("a").unwrap(), 390, tokenizer.token_id("<|im_end|>").unwrap(), u32::MAX];
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "a");
    assert!(tokenizer.token_bytes(390).is_empty());
}

#[test]
fn a_random_model_reads_bytes_and_has_text_for_every_token() {
    let checkpoint = Checkpoint::open("random:smollm2-135m", &NoProgress).unwrap();
    let tokenizer = checkpoint.tokenizer(None).unwrap();
    let ids = tokenizer.encode_chat(&Chat { add_generation_prompt: true, ..chat(&["é"]) }).unwrap();
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "user: é\nassistant:");
    assert!((0..49_152).all(|id| !tokenizer.token_bytes(id).is_empty()));
    assert!(checkpoint.config().eos_token_ids.is_empty());
}
