//! gpt-oss's Harmony. A reply is a row of messages, `HEADER<|message|>TEXT<|end|>`, whose headers name a channel and
//! perhaps a function: `<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json`.

use super::grammar::{Answer, Goal, Writer};
use super::read::{Attempt, Frame, Head, Headed, Marks, Outcome, Output, Part, Unit};
use super::{Arguments, Convention, Headers, Start, Thinking, Unmarked, is_name_char};

pub(super) const NAME: &str = "openai";
const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
const TOKENS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];
const ENDS: &[&str] = &[END, CALL, RETURN, START, CHANNEL];
const TO: &str = " to=functions.";

const HEAD: Head = Head { prefix: "", marks: &[], quote: &[] };

pub(super) const HARMONY: Convention = Convention {
    names: &[NAME],
    is_in: |source| source.contains(CHANNEL) && source.contains(MESSAGE),
    marker: CHANNEL,
    lead: "commentary to=functions.",
    after_name: " <|constrain|>json<|message|>",
    gap: "",
    separator: "<|call|><|start|>assistant<|channel|>commentary to=functions.",
    closing: "",
    arguments: Arguments::Json,
    openers: &[],
    after_call: &[],
    unmarked: Unmarked::Never,
    tokens: TOKENS,
    is_exact: true,
    reader: |_| Box::new(Headed::new(&HEAD)),
    has_short_ids: false,
    headers: Some(Headers { end: MESSAGE, frame: |start| Box::new(Messages::new(start)), write_reply }),
};

pub(super) const ANALYSIS: Thinking = Thinking {
    names: &[NAME, "openai_gptoss"],
    opening: "<|channel|>analysis<|message|>",
    label: "",
    closing: END,
    skipped: "<|end|><|start|>assistant",
    efforts: Some(&["low", "medium", "high"]),
};

/// Reads a reply's messages.
enum Messages {
    /// The header so far, with a space for each mark, and whether it had any.
    Header(String, bool),
    Analysis,
    Text,
    Call(Attempt),
    AfterCall,
}

impl Messages {
    fn new(start: Start) -> Self {
        match start {
            Start::Fresh => Self::Header(String::new(), false),
            Start::Thinking => Self::Analysis,
            Start::Answer | Start::Verbatim => Self::Text,
        }
    }

    fn body(header: &str, out: &mut Output) -> Self {
        let recipient = header.split_once("to=").and_then(|(_, rest)| rest.split(|char| !is_name_char(char)).next());
        let reader = Box::new(Headed::named(&HEAD));
        match recipient.and_then(|name| Attempt::of(name, reader, out)) {
            Some(attempt) => Self::Call(attempt),
            None if header.split_whitespace().any(|word| word == "analysis") => Self::Analysis,
            None => Self::Text,
        }
    }

    /// A model that writes no header at all has still said something.
    fn end_header(header: &str, has_marks: bool, out: &mut Output) {
        let start = header.trim_start();
        if !has_marks && !start.starts_with("to=") && !"to=".starts_with(start) {
            out.say(Part::Content, header);
        }
    }
}

impl Frame for Messages {
    fn marks(&self) -> Marks {
        [if matches!(self, Self::Header(..)) { TOKENS } else { ENDS }, &[]]
    }

    fn read(&mut self, unit: Unit, out: &mut Output) -> bool {
        match (&mut *self, unit) {
            (Self::Header(header, _), Unit::Mark(MESSAGE)) => *self = Self::body(header, out),
            (Self::Header(header, has_marks), Unit::Mark(mark)) => {
                if [END, CALL, RETURN].contains(&mark) {
                    Self::end_header(&std::mem::take(header), *has_marks, out);
                }
                header.push(' ');
                *has_marks = true;
            }
            (Self::Header(header, _), Unit::Char(char)) => header.push(char),
            (_, Unit::Mark(mark)) if ENDS.contains(&mark) => {
                self.finish(false, out);
                *self = Self::Header(String::new(), true);
            }
            (Self::Call(attempt), _) => match attempt.read(unit, out) {
                Outcome::Open => {}
                Outcome::Called { .. } => *self = Self::AfterCall,
                Outcome::Failed => {
                    *self = Self::Text;
                    return false;
                }
            },
            (_, Unit::Mark(_)) => {}
            (Self::AfterCall, _) if unit.is_space() => {}
            (Self::AfterCall, _) => {
                *self = Self::Text;
                return false;
            }
            (Self::Analysis, _) => out.say(Part::Reasoning, unit.text(&mut [0; 4])),
            (Self::Text, _) => out.say(Part::Content, unit.text(&mut [0; 4])),
        }
        true
    }

    fn finish(&mut self, is_cut: bool, out: &mut Output) {
        match self {
            Self::Header(header, has_marks) => Self::end_header(header, *has_marks, out),
            Self::Call(attempt) => attempt.finish(is_cut, out),
            _ => {}
        }
    }

    fn is_thinking(&self) -> bool {
        matches!(self, Self::Analysis)
    }

    fn drops_cut_marks(&self) -> bool {
        matches!(self, Self::Header(..) | Self::AfterCall)
    }

    fn held_bytes(&self) -> usize {
        match self {
            Self::Header(header, _) => header.len(),
            Self::Call(attempt) => attempt.held_bytes(),
            _ => 0,
        }
    }
}

/// The rules of a whole reply. `<|call|>` stops the model, so it has one call at most.
fn write_reply(writer: &mut Writer, goal: &Goal, arguments: &[String]) {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|mark| writer.literal(mark));
    let mut last = Vec::new();
    match &goal.answer {
        Answer::None => {}
        Answer::Text => last.push(format!("{channel} \"final\" {message} TEXT?")),
        Answer::Rule(rule) => {
            last.push(format!("{channel} \"final\" (\" \"? {constrain} /[a-zA-Z]{{1,16}}/)? {message} {rule}"));
        }
    }
    if !arguments.is_empty() {
        let header =
            writer.rule(&format!("({channel} \"commentary\")? (\" \"? {constrain} \"json\" | \" json\")? {message}"));
        let calls = goal.functions.iter().zip(arguments);
        let calls: Vec<_> = calls.map(|(it, rule)| format!("{} {header} {rule}", writer.literal(it.name))).collect();
        last.push(format!("({channel} (\"commentary\" | \"analysis\"))? \"{TO}\" ({})", calls.join(" | ")));
    }
    let rest = format!("{} {}", writer.up_to("TEXT", END), writer.literal("<|start|>assistant"));
    let before = match (goal.start, &goal.answer) {
        (Start::Thinking, _) => rest,
        (Start::Fresh, Answer::Text) => format!("({channel} (\"analysis\" | \"commentary\") {message} {rest})*"),
        (Start::Fresh, _) if goal.may_think => format!("({channel} \"analysis\" {message} {rest})?"),
        _ => String::new(),
    };
    writer.start(&format!("{before} ({})", last.join(" | ")));
}
