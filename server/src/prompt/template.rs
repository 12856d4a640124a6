//! What a chat template can express, found once by trying it, and a conversation in the form that it takes.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use warpline_engine::{Chat, Tokenizer};

use super::history::{self, Takes};
use super::messages::join;
use super::{Call, Message, Role, Tools};
use crate::syntax::{Convention, Syntax};

/// From the least reasoning to the most.
pub(crate) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
const SHORT_ID_CHARS: usize = 9;
const PROBE_ID: &str = "123456789";

/// Where a template reads the definitions of tools.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ToolPlace {
    Variable,
    /// The same, but only if there is a system turn.
    VariableWithSystem,
    /// As JSON text in the system turn's `tools`.
    SystemTurn,
    /// Nowhere, so we describe them.
    Nowhere,
}

/// Where a template reads the reasoning of an earlier turn.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ReasoningPlace {
    Key(&'static str),
    /// In a `thinking` part of the content.
    Part,
}

#[derive(Clone)]
pub(super) struct Template {
    convention: &'static Convention,
    takes: Takes,
    tools: ToolPlace,
    reasoning: ReasoningPlace,
    wants_parts: bool,
    wants_argument_text: bool,
    /// Whether each function must have a description and parameters.
    wants_full_functions: bool,
    efforts: [bool; EFFORTS.len()],
}

impl Template {
    pub fn probe(tokenizer: &Tokenizer, syntax: &Syntax) -> Self {
        let convention = syntax.calls;
        let mut template = Self {
            convention,
            takes: Takes::default(),
            tools: ToolPlace::Nowhere,
            reasoning: ReasoningPlace::Key("reasoning_content"),
            wants_parts: false,
            wants_argument_text: false,
            wants_full_functions: false,
            efforts: [true; EFFORTS.len()],
        };
        let shows = |template: &Self, row: &str| template.shows(tokenizer, row, None);
        template.wants_parts = !shows(&template, "U") && shows(&Self { wants_parts: true, ..template.clone() }, "U");
        template.wants_argument_text =
            !shows(&template, "UCT") && shows(&Self { wants_argument_text: true, ..template.clone() }, "UCT");
        let keys = ["reasoning_content", "thinking", "reasoning"].map(ReasoningPlace::Key);
        let places =
            keys.into_iter().chain([ReasoningPlace::Part]).map(|reasoning| Self { reasoning, ..template.clone() });
        let found = places.into_iter().find(|trial| shows(trial, "URT") || shows(trial, "Ur"));
        template = found.unwrap_or(template);

        let full =
            json!({"name": "probe_tool", "description": "?", "parameters": {"type": "object", "properties": {}}});
        let places = [(ToolPlace::Variable, "U"), (ToolPlace::VariableWithSystem, "SU"), (ToolPlace::SystemTurn, "SU")];
        for (tools, row) in places {
            let trial = Self { tools, ..template.clone() };
            if trial.shows(tokenizer, row, Some(&full)) {
                let wants_full_functions = !trial.shows(tokenizer, row, Some(&json!({"name": "probe_tool"})));
                template = Self { wants_full_functions, ..trial };
                break;
            }
        }
        template.efforts = EFFORTS.map(|effort| {
            let mut chat = Chat { add_generation_prompt: true, ..Chat::default() };
            chat.kwargs.extend([
                ("reasoning_effort".into(), effort.into()),
                ("enable_thinking".into(), (effort != "none").into()),
            ]);
            template.write(&mut chat, vec![Message::new(Role::User, "?")], Vec::new());
            syntax.thinking.efforts.is_none_or(|known| known.contains(&effort)) && tokenizer.render_chat(&chat).is_ok()
        });

        let shows = |row: &str| shows(&template, row);
        let source = tokenizer.template_source().unwrap_or_default();
        let developer = (source.contains("'developer'") || source.contains("\"developer\"")) && shows("DU");
        let with_developer = |row: &str| shows(row) && (!developer || shows(&row.replace("SU", "DU")));
        let tool = Some(&full).filter(|_| template.tools == ToolPlace::Variable);
        let takes = Takes {
            developer,
            system: shows("SU"),
            system_to_the_end: shows("SUA"),
            two_systems: with_developer("SSU"),
            late_system: with_developer("SUASU"),
            two_users: shows("UU"),
            two_assistants: shows("UAAU"),
            assistant_first: shows("AU"),
            no_user: ["S", "A"].into_iter().any(|row| template.shows(tokenizer, row, tool)),
            empty_assistant: shows("UEU"),
            calls: shows("UCT"),
            parallel_calls: shows("UPTt"),
            text_with_call: shows("UXT"),
            text_with_old_call: shows("UXTAU"),
            all_with_call: shows("UYT") || !shows("URT"),
            broken_arguments: shows("UBT"),
            // Gemma's model waits for results in the turn that calls, and nothing else ends that turn.
            unanswered_call: shows("UCU") && !convention.is_exact,
            stray_result: shows("UTA") && shows("UAT"),
            user_after_result: shows("UCTU"),
        };
        Self { takes, ..template }
    }

    /// Whether the template shows all that is said in a row of turns, each given by a letter, and any `function`.
    fn shows(&self, tokenizer: &Tokenizer, row: &str, function: Option<&Value>) -> bool {
        let mut words = Vec::new();
        let mut word = || {
            words.push(format!("probe_{}_", words.len()));
            words[words.len() - 1].clone()
        };
        let mut turn = |letter| {
            let role = match letter {
                'S' => Role::System,
                'D' => Role::Developer,
                'U' => Role::User,
                'T' | 't' => Role::Tool,
                _ => Role::Assistant,
            };
            let mut turn = Message::new(role, if "ECPRB".contains(letter) { String::new() } else { word() });
            turn.reasoning = "RrY".contains(letter).then(&mut word);
            turn.call_id = (role == Role::Tool).then(|| if letter == 'T' { PROBE_ID } else { "987654321" }.into());
            let calls = if letter == 'P' { 2 } else { usize::from("CRXYB".contains(letter)) };
            for id in [PROBE_ID, "987654321"].into_iter().take(calls) {
                let (name, value) = (word(), word());
                let arguments = if letter == 'B' { value.into() } else { json!({"key": value}) };
                turn.calls.push(Call { id: id.into(), name, arguments });
            }
            turn
        };
        let turns: Vec<_> = row.chars().map(&mut turn).collect();
        let mut chat = Chat { add_generation_prompt: !row.ends_with(['A', 'r']), ..Chat::default() };
        self.write(&mut chat, turns, Vec::from_iter(function.map(|it| json!({"type": "function", "function": it}))));
        words.extend(function.map(|_| "probe_tool".to_owned()));
        // A template that prints a list of parts as it is has not understood it.
        let is_dump = |text: &str| ["'text'", "\"text\""].iter().any(|key| text.contains(key));
        let has_parts = self.wants_parts || self.reasoning == ReasoningPlace::Part && row.contains(['R', 'r', 'Y']);
        let is_shown = |text: String| words.iter().all(|word| text.contains(word)) && !(has_parts && is_dump(&text));
        let is_in_order = |text: &String| !row.contains('X') || text.find(&words[1]) < text.find(&words[4]);
        tokenizer.render_chat(&chat).ok().filter(is_in_order).is_some_and(is_shown)
    }

    /// A prompt with an earlier call of `name`, if the template has its own way to write that.
    pub fn sample_call(&self, tokenizer: &Tokenizer, name: &str) -> Option<String> {
        let calls = vec![Call { id: PROBE_ID.into(), name: name.into(), arguments: json!({"key": "value"}) }];
        let asks = Message { calls, ..Message::new(Role::Assistant, "") };
        let result = Message { call_id: Some(PROBE_ID.into()), ..Message::new(Role::Tool, "?") };
        let mut chat = Chat::default();
        self.write(&mut chat, vec![Message::new(Role::User, "?"), asks, result], Vec::new());
        tokenizer.render_chat(&chat).ok().filter(|_| self.takes.calls)
    }

    /// Whether it has its own way to list tools or to write calls.
    pub fn has_tools(&self) -> bool {
        self.takes.calls || self.tools != ToolPlace::Nowhere
    }

    /// The same template, taken to know nothing of tools. `None` if that is so anyway.
    pub(super) fn plainest(&self) -> Option<Self> {
        let takes = Takes { calls: false, ..self.takes };
        self.has_tools().then(|| Self { takes, tools: ToolPlace::Nowhere, ..self.clone() })
    }

    /// Puts the turns and the tools into `chat`, and fits its variables to the template.
    pub(super) fn fill(&self, chat: &mut Chat, mut messages: Vec<Message>, tools: &Tools) {
        let definitions: Vec<_> = tools.offered().iter().map(|tool| tool.definition.clone()).collect();
        if !definitions.is_empty() && self.tools != ToolPlace::Variable {
            if messages[0].role != Role::System {
                messages.insert(0, Message::new(Role::System, ""));
            }
            if self.tools == ToolPlace::Nowhere {
                let list: String = definitions.iter().map(|tool| format!("{}\n", tool["function"])).collect();
                let example = self.convention.write("NAME", &"{...}");
                let description = format!("You can call these functions:\n{list}\nTo call one, write:\n{example}");
                join(&mut messages[0].content, "\n\n", &description);
            }
        }
        let as_text = Some(self.convention).filter(|convention| !definitions.is_empty() && !convention.is_exact);
        let mut messages = history::fit(messages, &self.takes, as_text);
        for message in messages.iter_mut().filter(|_| self.convention.has_short_ids) {
            if message.role == Role::Tool {
                message.call_id.get_or_insert_default();
            }
            message.calls.iter_mut().map(|call| &mut call.id).chain(&mut message.call_id).for_each(shorten_id);
        }
        if let Some(effort) = chat.kwargs.get_mut("reasoning_effort")
            && let Some(asked) = EFFORTS.iter().position(|known| effort == known)
        {
            // A model may lack the level. Of two as near, the higher is taken.
            let taken = (0..EFFORTS.len()).rev().filter(|&level| self.efforts[level] && (level > 0 || asked == 0));
            *effort = EFFORTS[taken.min_by_key(|level| level.abs_diff(asked)).unwrap_or(asked)].into();
        }
        self.write(chat, messages, definitions);
    }

    fn write(&self, chat: &mut Chat, messages: Vec<Message>, mut definitions: Vec<Value>) {
        for tool in definitions.iter_mut().filter(|_| self.wants_full_functions) {
            let function = tool["function"].as_object_mut().expect("a function is an object");
            function.entry("description").or_insert("".into());
            let parameters = function.entry("parameters").or_insert(json!({"type": "object"}));
            parameters.as_object_mut().map(|parameters| parameters.entry("properties").or_insert(json!({})));
        }
        chat.messages = messages.into_iter().map(|message| self.turn(message)).collect();
        chat.tools = match self.tools {
            _ if definitions.is_empty() => None,
            ToolPlace::Variable | ToolPlace::VariableWithSystem => Some(definitions),
            ToolPlace::SystemTurn => {
                let functions: Value = definitions.into_iter().map(|mut tool| tool["function"].take()).collect();
                chat.messages[0]["tools"] = functions.to_string().into();
                None
            }
            ToolPlace::Nowhere => None,
        };
    }

    fn turn(&self, Message { role, content, name, mut reasoning, calls, call_id }: Message) -> Value {
        let part = |kind: &str, text: String| Value::from_iter([("type", Value::from(kind)), (kind, text.into())]);
        let (key, thought) = match self.reasoning {
            ReasoningPlace::Key(key) => (key, None),
            ReasoningPlace::Part => ("", reasoning.take().filter(|text| role == Role::Assistant && !text.is_empty())),
        };
        let mut json = json!({"role": role.name()});
        json["content"] = match thought {
            None if !self.wants_parts => content.into(),
            _ => thought.map(|text| part("thinking", text)).into_iter().chain([part("text", content)]).collect(),
        };
        for (key, text) in [("name", name), (key, reasoning), ("tool_call_id", call_id)] {
            if let Some(text) = text {
                json[key] = text.into();
            }
        }
        if !calls.is_empty() {
            let call = |Call { id, name, arguments }| {
                let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
                let as_text = self.wants_argument_text && !arguments.is_string();
                call["function"]["arguments"] = if as_text { python_json(&arguments).into() } else { arguments };
                call
            };
            json["tool_calls"] = calls.into_iter().map(call).collect();
        }
        json
    }
}

/// JSON with a space after each comma and colon, as models are trained to write it.
fn python_json(value: &Value) -> String {
    let join = |items: Vec<String>| items.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(python_json).collect())),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| format!("{}: {}", Value::from(&key[..]), python_json(value));
            format!("{{{}}}", join(members.iter().map(member).collect()))
        }
        _ => value.to_string(),
    }
}

fn shorten_id(id: &mut String) {
    if id.len() != SHORT_ID_CHARS || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        *id = Sha256::digest(&id).iter().take(SHORT_ID_CHARS).map(|byte| char::from(b'a' + byte % 26)).collect();
    }
}
