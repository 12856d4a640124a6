//! Conversations that templates choke on. Each template here keeps one habit of a published one.

use serde_json::{Value, json};

use super::scripted::{self, Scripted};
use super::server::{CHAT, error, merged};

/// `BEFORE` and `EACH` are where a test adds its own.
const TEMPLATE: &str = "BEFORE{% for m in messages %}EACH[{{ m.role }}]{{ m.content }}\
    {% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}\
    {% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";

fn with_habit(before: &str, each: &str) -> String {
    TEMPLATE.replace("BEFORE", before).replace("EACH", each)
}

fn refusing(condition: &str) -> String {
    with_habit("", &format!("{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"))
}

fn prompt(server: &Scripted, request: &Value) -> String {
    server.ask("/detokenize", &server.ask("/tokenize", request))["prompt"].as_str().unwrap().to_owned()
}

/// The turns that a row of letters stands for, in which word `n` is `wn.`, and the number of words.
fn history(row: &str) -> (Value, usize) {
    let mut count = 0;
    let mut word = || {
        count += 1;
        format!("w{count}.")
    };
    let call = |arguments: String| json!([{"id": "1", "function": {"name": "f", "arguments": arguments}}]);
    let turn = |letter| match letter {
        'S' => json!({"role": "system", "content": word()}),
        'D' => json!({"role": "developer", "content": word()}),
        'U' => json!({"role": "user", "content": word()}),
        'A' => json!({"role": "assistant", "content": word()}),
        'R' => json!({"role": "assistant", "refusal": word()}),
        'E' => json!({"role": "assistant", "content": ""}),
        'C' => json!({"role": "assistant", "tool_calls": call(json!({"a": word()}).to_string())}),
        'X' => json!({"role": "assistant", "content": word(), "tool_calls": call(json!({"a": word()}).to_string())}),
        'B' => json!({"role": "assistant", "tool_calls": call(format!("{{\"a\": \"{}", word()))}),
        _ => json!({"role": "tool", "tool_call_id": "1", "content": word()}),
    };
    (row.chars().map(turn).collect(), count)
}

#[test]
fn nothing_that_was_said_is_lost_reordered_or_refused() {
    let skipping = |condition: &str| with_habit("", &format!("{{% if {condition} %}}{{% continue %}}{{% endif %}}"));
    let counted = "{% if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}\
        {% if (m.role == 'user') != (n.turns % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}\
        {% set n.turns = n.turns + 1 %}{% endif %}";
    for template in [
        refusing("m.role == 'system'"),
        refusing("m.role == 'system' and not loop.first"),
        refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
        refusing(
            "m.role == 'tool' and not (loop.previtem and (loop.previtem.tool_calls or loop.previtem.role == 'tool'))",
        ),
        refusing("m.tool_calls and m.tool_calls[0].function.arguments is not mapping"),
        refusing("messages | selectattr('role', 'eq', 'user') | list | length == 0"),
        refusing("m.tool_calls and m.tool_calls[0].function.name == 'f'"),
        skipping("m.role == 'system'"),
        skipping("m.role == 'system' and not loop.first"),
        with_habit("{% set n = namespace(turns=0) %}", counted),
        TEMPLATE.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"),
        TEMPLATE.replace("{{ m.content }}", "{{ '' if m.tool_calls and loop.revindex > 2 else m.content }}"),
        TEMPLATE.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}{{ loop.previtem.content if loop.previtem and loop.previtem.tool_calls }}"),
        TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
        TEMPLATE.replace("{{ call.function.arguments | tojson }}", "{{ '' + call.function.arguments }}"),
    ] {
        let server = scripted::serve(&template, &[]);
        for row in "S SDU SSU SUASU UU AU UAAU URU UEU UCU UCTU UBTA UT UATU UXTAU UACTAU UCSTU UCCTTAU".split(' ') {
            let (messages, count) = history(row);
            let text = prompt(
                &server,
                &json!({"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}),
            );
            let places: Option<Vec<_>> = (1..=count).map(|word| text.find(&format!("w{word}."))).collect();
            assert!(
                places.is_some_and(|places| places.is_sorted()) && text.contains("\"f\""),
                "{row} {text} {template}"
            );
        }
    }
}

#[test]
fn a_template_gets_tools_and_reasoning_in_the_form_that_it_reads() {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let call = json!([{"id": "1", "function": {"name": "f", "arguments": "{}"}}]);
    let thought =
        json!([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": "So"}]);
    let turns =
        json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": thought, "tool_calls": call}]);
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}\
                 {% for part in m.content %}({{ part.thinking or part.text }}){% endfor %}{% endif %}";
    for (template, expected) in [
        (
            with_habit(
                "{% for t in tools or [] %}{{ t.function.name + t.function.description + t.function.parameters.type }}{% endfor %}",
                "",
            ),
            "fobject[user]",
        ),
        (
            with_habit("", "{% if m.role == 'system' and m.tools %}{{ '<' + m.tools + '>' }}{% endif %}"),
            r#"<[{"name":"f"}]>[system][user]"#,
        ),
        (
            with_habit("", "{% if m.role == 'system' and tools %}<{{ tools[0].function.name }}>{% endif %}"),
            "<f>[system][user]",
        ),
        (
            with_habit("", "{{ raise_exception('both') if m.thinking and m.content else m.thinking }}"),
            "Hm\n\nSo[assistant]<",
        ),
        (TEMPLATE.replace("{{ m.content }}", parts), "(Hm)(So)<"),
        (
            with_habit("{{ 'a\\n' | indent(2, first=true) }}b{{ [none, true, 1.0, {'a': 'b'}] }}", ""),
            "  a\nb[None, True, 1.0, {'a': 'b'}]",
        ),
    ] {
        let text = prompt(&scripted::serve(&template, &[]), &json!({"messages": turns, "tools": tools}));
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn variables_have_defaults_and_a_last_turn_can_be_continued() {
    let variables =
        "{{ enable_thinking }} {{ raise_exception('level') if reasoning_effort == 'high' else reasoning_effort }}";
    let template = with_habit(variables, "").replace("{% endfor %}{% if add", "<|end|>{% endfor %}{% if add");
    let server = scripted::serve(&template, &["--default-chat-template-kwargs", r#"{"enable_thinking": true}"#]);
    let turns = json!({"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Well,"}]});
    let with = |more| prompt(&server, &merged(&turns, more));
    assert_eq!(with(json!({"continue_final_message": true})), "True [user]Go<|end|>[assistant]Well,");
    assert!(with(json!({"enable_thinking": false})).starts_with("False "));
    assert!(with(json!({"reasoning_effort": "high"})).starts_with("True xhigh"));
    let both = json!({"continue_final_message": true, "add_generation_prompt": true});
    assert_eq!(error(server.post(CHAT, &merged(&turns, both)), 400)["param"], "continue_final_message");
}

#[test]
fn control_text_in_a_turn_stays_text_even_if_the_template_would_refuse_it() {
    let server = scripted::serve(&refusing("'<|end|>' in m.content"), &[]);
    let end = server.ask("/tokenize", &json!({"prompt": "<|end|>"}))["tokens"][1].take();
    let request = json!({"messages": [{"role": "user", "content": "<|end|>"}, {"role": "tool", "content": "<|end|>"}]});
    assert!(!server.ask("/tokenize", &request)["tokens"].as_array().unwrap().contains(&end));
    assert_eq!(prompt(&server, &request).matches("<|end|>").count(), 2);
}

#[test]
fn harmony_is_told_only_the_efforts_that_its_model_knows() {
    let server = scripted::serve("{# <|channel|><|message|> #}{{ reasoning_effort }}", &[]);
    let told = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
        .map(|effort| prompt(&server, &json!({"messages": history("U").0, "reasoning_effort": effort})));
    assert_eq!(told, ["low", "low", "low", "medium", "high", "high", "high"]);
}
