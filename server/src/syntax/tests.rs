use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, json};

use super::Part::{Arguments, Call, Content, Reasoning};
use super::gemma::GEMMA;
use super::glm::GLM;
use super::harmony::HARMONY;
use super::hermes::HERMES;
use super::llama::LLAMA3;
use super::mistral::{MISTRAL, MISTRAL_ARGS};
use super::phi::PHI;
use super::xml::XML;
use super::{CONVENTIONS, Calls, Convention, Expect, Offer, Parser, Part, Start, Syntax, close_json};

/// In a test's text, a special token stands between two of these.
const SPECIAL: char = '§';
const TEXT_ID: u32 = u32::MAX;

fn syntax(calls: &'static Convention) -> Arc<Syntax> {
    let thinking = match calls.names[0] {
        "openai" => &super::harmony::ANALYSIS,
        "gemma4" => &super::gemma::THOUGHT,
        "mistral" => &super::mistral::THINK,
        _ => &super::hermes::THINK,
    };
    let marks = [calls.tokens, &[thinking.opening, thinking.closing]].concat();
    let is_token = |mark: &str| !mark.contains("analysis");
    Arc::new(Syntax::new(calls, thinking, |mark| Some(marks.iter().position(|it| *it == mark && is_token(it))? as u32)))
}

fn auto(is_eager: bool) -> Expect {
    let types = json!({"text": {"type": "string"}, "rank": {"type": "integer"}, "tags": {"type": ["array", "null"]}});
    let offers = ["note", "g"].map(|name| Offer::new(name, &json!({"properties": types}), false, false));
    let calls = Calls { offers: offers.into(), parallel: true, is_eager, is_forced: false, may_follow_text: true };
    Expect { start: Start::Fresh, calls: Some(calls), opening: String::new() }
}

/// Reads `text` in tokens of so many characters, and joins the parts.
fn read(calls: &'static Convention, expect: &Expect, text: &str, sizes: &[usize], is_cut: bool) -> Vec<Part> {
    let syntax = syntax(calls);
    let (mut parser, mut parts, mut sizes) =
        (Parser::new(syntax.clone(), expect.clone(), false), Vec::new(), sizes.iter());
    for (index, piece) in text.split(SPECIAL).enumerate() {
        if index % 2 == 1 {
            parts.extend(parser.push(syntax.special_id(piece).expect(piece), String::new()));
            continue;
        }
        let mut rest = piece.chars();
        while !rest.as_str().is_empty() {
            parts.extend(parser.push(TEXT_ID, rest.by_ref().take(*sizes.next().unwrap_or(&usize::MAX)).collect()));
        }
    }
    parts.extend(parser.finish("", is_cut));
    let mut joined = Vec::new();
    parts.into_iter().for_each(|part| part.append_to(&mut joined));
    joined
}

/// The same parts, with arguments in one spelling.
fn normal(parts: Vec<Part>) -> Vec<Part> {
    let respell = |text: String| serde_json::from_str::<Value>(&text).expect(&text).to_string();
    parts.into_iter().map(|part| if let Arguments(text) = part { Arguments(respell(text)) } else { part }).collect()
}

#[track_caller]
fn check(calls: &'static Convention, text: &str, expected: &[Part]) {
    let is_call = expected.iter().any(|part| matches!(part, Call(_)));
    for is_eager in [false, is_call] {
        for sizes in [Vec::new(), vec![1; text.len()]] {
            assert_eq!(normal(read(calls, &auto(is_eager), text, &sizes, false)), expected, "{text}");
        }
    }
}

fn call(name: &str, arguments: Value) -> Vec<Part> {
    vec![Call(name.into()), Arguments(arguments.to_string())]
}

#[test]
fn thinking_goes_to_reasoning() {
    let split = [Reasoning("a < b".into()), Content("Yes. ".into())];
    check(&HERMES, "<think>\na < b\n</think>\n\nYes. ", &split);
    check(&MISTRAL_ARGS, "§[THINK]§a < b§[/THINK]§Yes. ", &split);
    check(&GEMMA, "§<|channel>§thought\na < b§<channel|>§Yes. ", &split);
    check(&GEMMA, "§<|channel>§thought\n§<channel|>§Yes. ", &split[1..]);
    check(&HERMES, "<think>\n\n</think>\n\nYes. ", &split[1..]);
    check(&HERMES, " <think>cut </thi", &[Reasoning("cut </thi".into())]);
    check(&HERMES, "Write <think>x</think>", &[Content("Write <think>x</think>".into())]);
    let opened = Expect { start: Start::Thinking, ..Expect::default() };
    assert_eq!(read(&HERMES, &opened, "a < b</think>Yes. ", &[], false), split);
    assert_eq!(read(&HERMES, &Expect::default(), "<think>", &[], false), [Content("<think>".into())]);
}

#[test]
fn a_reply_that_ends_in_its_reasoning_with_a_call_has_made_it() {
    let made = "<tool_call>\n<function=note>\n<parameter=rank>\n3\n</parameter>\n</function>\n</tool_call>";
    let calls = |calls, expect: &Expect, text: &str, is_cut| {
        let mut parts = normal(read(calls, expect, text, &[3; 99], is_cut));
        parts.retain(|part| !matches!(part, Reasoning(_) | Content(_)));
        parts
    };
    let note = call("note", json!({"rank": 3}));
    assert_eq!(
        calls(&XML, &auto(true), &format!("<think>Use <tool_call> tags.\n{made}\n{made}\n"), false),
        [&note[..], &note].concat()
    );
    assert_eq!(calls(&MISTRAL_ARGS, &auto(false), r#"§[THINK]§Hm.§[TOOL_CALLS]§note§[ARGS]§{"rank": 3}"#, false), note);
    for (rest, is_cut) in [("", true), (" Or not.", false), ("</think>No.", false)] {
        assert_eq!(calls(&XML, &auto(true), &format!("<think>{made}{rest}"), is_cut), []);
    }
    let mut strict = auto(false);
    strict.calls.as_mut().unwrap().offers = [Offer::new("note", &json!({}), true, true)].into();
    assert_eq!(calls(&XML, &strict, &format!("<think>{made}"), false), []);
}

#[test]
fn no_word_of_a_harmony_header_is_sent_wherever_the_reply_is_cut() {
    let text = "§<|channel|>§analysis§<|message|>§A§<|end|>§§<|start|>§assistant§<|channel|>§final§<|message|>§B";
    let whole = [Reasoning("A".into()), Content("B".into())];
    check(&HARMONY, text, &whole);
    let ends = text.char_indices().map(|(end, _)| &text[..end]).filter(|cut| cut.matches(SPECIAL).count() % 2 == 0);
    for cut in ends {
        assert!(whole.starts_with(&read(&HARMONY, &auto(false), cut, &[], true)), "{cut}");
    }
    check(&HARMONY, "§<|channel|>§commentary§<|message|>§Write <|end|>.", &[Content("Write <|end|>.".into())]);
    check(&HARMONY, "§<|channel|>§commentary to=functions.other§<|message|>§{}", &[Content("{}".into())]);
}

#[test]
fn calls_are_read_with_the_slips_whose_meaning_is_plain() {
    for (calls, text) in [
        (
            &XML,
            "<tool_call>\n<function=note>\n<parameter=text>\n12\n</parameter>\n<parameter=rank>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        (&XML, "<function=note>\n<parameter=text>\n12\n<parameter=rank>\n3\n</function>\n</tool_call>"),
        (&XML, "<tool_call><function=note><parameter=text>12</parameter><parameter=rank>3</parameter>"),
        (&XML, r#"<tool_call>{"name": "note", "arguments": {"text": "12", "rank": 3}}</tool_call>"#),
        (
            &GLM,
            "<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n<arg_key>rank</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
        ),
        (
            &HARMONY,
            r#"§<|channel|>§commentary to=functions.note §<|constrain|>§json§<|message|>§{"text":"12","rank":3}§<|call|>§"#,
        ),
        (&HARMONY, r#" to=functions.note§<|channel|>§commentary json§<|message|>§{"text":"12","rank":3}"#),
        (&GEMMA, "§<|tool_call>§call:note{text:§<|\"|>§12§<|\"|>§,rank:3}§<tool_call|>§"),
        (&PHI, r#"functools[{"name": "note", "arguments": {"text": "12", "rank": 3}}]"#),
        (&MISTRAL_ARGS, r#"[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS] {"text": "12", "rank": 3}"#),
        (&LLAMA3, r#" {"type": "function", "name": "note", "parameters": {"text": "12", "rank": 3}}"#),
        (&HERMES, r#"{"name": "note", "arguments": {"text": "12", "rank": 3}}"#),
        (&HERMES, "```json\n{\"name\": \"note\", \"arguments\": {\"text\": \"12\", \"rank\": 3}}\n```\n"),
        (&HERMES, "<tool_call>{'name': 'functions.note', 'arguments': {text: '12', 'rank': 3,},}}</tool_call>"),
        (&HERMES, r#"<tool_call>{"name": "note", "arguments": {"text": "12", "rank": 3}</tool_call>"#),
        (
            &HERMES,
            "<tool_call>{\"arguments\": \"{\\\"text\\\": \\\"12\\\", \\\"rank\\\": 3}\", \"name\": \"note\"}\n</tool",
        ),
    ] {
        check(calls, text, &call("note", json!({"text": "12", "rank": 3})));
    }
    let loose = "<tool_call>{\"name\": \"g\", \"arguments\": {\"a\": \"\\d\nC:\\users\", \"b\": [True, None]}}";
    check(&HERMES, loose, &call("g", json!({"a": "\\d\nC:\\users", "b": [true, null]})));
    let tags = "<function=g>\n<parameter=text>\n a</parameter>b\n\n</parameter>\n<parameter=rank>\nhigh\n</parameter>\n</function>";
    check(&XML, tags, &call("g", json!({"text": " a</parameter>b\n", "rank": "high"})));
}

#[test]
fn what_is_no_call_stays_text() {
    for (calls, text) in [
        (&HERMES, r#"<tool_call>{"name": "g", "arguments": {"x": }}</tool_call>"#),
        (&HERMES, r#"<tool_call>{"name": "g", "arguments": {"x": "cut"#),
        (&HERMES, r#"<tool_call>{"name": "unknown", "arguments": {}}</tool_call>"#),
        (&HERMES, r#"<tool_call>{"name": "g", "arguments": [1]}</tool_call>"#),
        (&HERMES, r#"{"name": "g", "arguments": {}} is how to call"#),
        (&HERMES, r#"{"name": "g"}"#),
        (&HERMES, "```python\nprint(1)\n```"),
        (&HERMES, "<tool_call> is a tag, and so is <tool_"),
        (&LLAMA3, r#"{"name": "Ada", "age": 36} is JSON"#),
        (&LLAMA3, r#"{"parameters": {"name": 1}, "name": "g"}"#),
        (&LLAMA3, r#"Write {"name": "g", "parameters": {}}"#),
        (&MISTRAL, "[TOOL_CALLS][]"),
        (&MISTRAL, r#"[TOOL_CALLS][["g", {}]]"#),
        (&MISTRAL_ARGS, "[TOOL_CALLS]unknown[ARGS]{}"),
        (&MISTRAL_ARGS, "[TOOL_CALLS]g[ARGS][1]"),
        (&MISTRAL_ARGS, "[TOOL_CALLS]g[ARGS]{"),
        (&XML, "<tool_call>\n<function=g>\n<parameter=text>\ncut"),
        (&GEMMA, "<|tool_call>call:g{}<tool_call|> is spelled in ordinary tokens"),
    ] {
        check(calls, text, &[Content(text.into())]);
    }
}

#[test]
fn an_eager_call_is_announced_at_once_and_its_arguments_as_they_come() {
    let mut parser = Parser::new(syntax(&XML), auto(true), false);
    let mut push = |text: &str| parser.push(TEXT_ID, text.into());
    assert_eq!(push("<tool_call>\n<function=note>"), [Call("note".into())]);
    assert_eq!(push("\n<parameter=text>\nline \"1\"\n"), [Arguments(r#"{"text": "line \"1\""#.into())]);
    assert_eq!(push("2"), [Arguments(r"\n2".into())]);
    assert!(parser.finish("", true).is_empty() && !parser.has_whole_calls());
}

#[test]
fn cut_arguments_are_closed_after_their_last_whole_value() {
    for (cut, closed) in
        [("", "{}"), (r#"{"a": [1, {"b": "c"#, r#"{"a": [1, {}]}"#), (r#"{"a": 1, "b""#, r#"{"a": 1}"#)]
    {
        assert_eq!(close_json(cut), closed);
    }
}

/// Time that grew with the square of these would take hours.
#[test]
fn long_runs_of_what_never_settles_are_read() {
    for calls in CONVENTIONS {
        for (start, unit) in
            [("", " "), ("a", "\n"), (calls.marker, " "), (calls.marker, "a"), ("", calls.marker), ("", "<")]
        {
            let text = format!("{start}{}", unit.repeat(100_000 / unit.len()));
            let parts = read(calls, &auto(false), &text, &vec![1; text.len()], true);
            assert!(calls.names == HARMONY.names || parts == [Content(text)]);
        }
    }
}

const WORDS: &str = "<|</|[TOOL|{|}|[|]|\"|'|\\|;|,|:| |\n|\u{3000}|é|🌍|word|12|null|`|```|{}|g|note|>|call:|text";

/// Text with no mark in it.
fn words() -> impl Strategy<Value = String> {
    prop::collection::vec(select(WORDS.split('|').collect::<Vec<_>>()), 0..12).prop_map(|words| words.concat())
}

/// Words, marks as text and as tokens, and pieces of calls.
fn jumble(calls: &'static Convention) -> impl Strategy<Value = String> {
    let syntax = syntax(calls);
    let mut all: Vec<String> = WORDS.split('|').map(From::from).collect();
    all.extend(syntax.specials.iter().flat_map(|(_, mark)| [mark.to_string(), format!("§{mark}§")]));
    let whole = write_call(calls, "note", &json!({"text": "a", "rank": 1}));
    all.extend(whole.split_inclusive(['\n', ' ']).chain([&*whole, calls.lead, calls.closing]).map(From::from));
    all.extend(["final", "analysis"].map(From::from));
    prop::collection::vec(select(all), 0..16).prop_map(|pieces| pieces.concat())
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..9usize, 0..200)
}

fn with_tokens(calls: &'static Convention, text: &str) -> String {
    syntax(calls)
        .specials
        .iter()
        .map(|it| it.1)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .fold(text.to_owned(), |text, mark| text.replace(mark, &format!("§{mark}§")))
}

fn gemma_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            format!(
                "{{{}}}",
                members.iter().map(|(key, it)| format!("{key}:{}", gemma_value(it))).collect::<Vec<_>>().join(",")
            )
        }
        _ => value.to_string(),
    }
}

/// A call as its family's template writes it.
fn write_call(calls: &'static Convention, name: &str, arguments: &Value) -> String {
    let bare = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let members = arguments.as_object().unwrap().iter();
    let text: String = match calls.names[0] {
        "qwen3_xml" => members.map(|(key, it)| format!("<parameter={key}>\n{}\n</parameter>\n", bare(it))).collect(),
        "glm45" => {
            members.map(|(key, it)| format!("<arg_key>{key}</arg_key><arg_value>{}</arg_value>", bare(it))).collect()
        }
        "gemma4" => gemma_value(arguments),
        _ => arguments.to_string(),
    };
    with_tokens(calls, &calls.write(name, &text))
}

fn arguments() -> impl Strategy<Value = Value> {
    let tags = words().prop_map(|text| json!([text, {"deep": [-1.5, true, null]}]));
    let values = (prop::option::of(words()), prop::option::of(any::<i32>()), prop::option::of(tags));
    values.prop_map(|(text, rank, tags)| {
        let members = [("text", text.map(Value::from)), ("rank", rank.map(Value::from)), ("tags", tags)];
        members.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect::<Map<_, _>>().into()
    })
}

fn any_jumble() -> impl Strategy<Value = (usize, String)> {
    (0..CONVENTIONS.len()).prop_flat_map(|family| (Just(family), jumble(CONVENTIONS[family])))
}

proptest! {
    #![proptest_config(crate::seeded_cases(4000))]

    #[test]
    fn what_is_written_is_read_back(
        family in 0..CONVENTIONS.len(),
        (thought, said) in (prop::option::of(words()), prop::option::of(words())),
        made in prop::collection::vec((select(&["note", "g"]), arguments()), 0..4),
        (sizes, is_eager) in (sizes(), any::<bool>()),
    ) {
        let (calls, mut pieces, mut expected) = (CONVENTIONS[family], Vec::new(), Vec::new());
        let (syntax, mut text) = (syntax(calls), String::new());
        if let Some(thought) = thought.map(|text| format!("So {text}.")) {
            let way = syntax.thinking;
            let closing = if syntax.has_headers() { "" } else { way.closing };
            pieces.push(with_tokens(calls, &format!("{}{}{thought}{closing}", way.opening, way.label)));
            expected.push(Reasoning(thought));
        }
        if let Some(said) = said.map(|text| format!("Well {text}.")) {
            let header = if syntax.has_headers() { "§<|channel|>§commentary§<|message|>§" } else { "" };
            pieces.push(format!("{header}{said}"));
            expected.push(Content(said));
        }
        for (name, arguments) in made {
            pieces.push(write_call(calls, name, &arguments));
            expected.extend(call(name, arguments));
        }
        text += &pieces.join(if syntax.has_headers() { "§<|end|>§§<|start|>§assistant" } else { "\n" });
        prop_assert_eq!(normal(read(calls, &auto(is_eager), &text, &sizes, false)), expected, "{}", text);
    }

    #[test]
    fn parts_do_not_depend_on_the_tokens(
        (family, text) in any_jumble(),
        (sizes, is_eager, is_cut) in (sizes(), any::<bool>(), any::<bool>()),
    ) {
        let parts = read(CONVENTIONS[family], &auto(is_eager), &text, &sizes, is_cut);
        prop_assert_eq!(&parts, &read(CONVENTIONS[family], &auto(is_eager), &text, &[], is_cut));
        for (index, part) in parts.iter().enumerate() {
            let Arguments(text) = part else { continue };
            prop_assert!(matches!(parts[index - 1], Call(_)));
            prop_assert!(serde_json::from_str::<Map<_, _>>(&if is_eager { close_json(text) } else { text.clone() }).is_ok(), "{}", text);
        }
    }

    #[test]
    fn without_a_call_no_text_is_lost((family, text) in any_jumble(), sizes in sizes()) {
        let (calls, text) = (CONVENTIONS[family], format!("So{}", text.replace(SPECIAL, "")));
        let header = if calls.names == HARMONY.names { "§<|channel|>§final§<|message|>§" } else { "" };
        let parts = read(calls, &auto(false), &format!("{header}{text}"), &sizes, false);
        prop_assert!(parts.iter().any(|part| matches!(part, Call(_))) || parts == [Content(text)], "{:?}", parts);
    }
}
