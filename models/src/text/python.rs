//! What templates expect of Python and of transformers, beyond what minijinja has.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::MAX_TEXT_BYTES;
use super::guard::GUARDS;

const MAX_JSON_DEPTH: usize = 200;

pub(super) fn install(environment: &mut Environment) {
    minijinja_contrib::add_to_environment(environment);
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    environment.add_filter("center", |state: &State, text: &str, width: Option<i64>| {
        pad(state, text, "center", &[width.unwrap_or(80).into()])
    });
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    // Python can index and iterate over strings and dicts, and not over None.
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("sequence", is_collection);
    environment.add_test("iterable", is_collection);
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid("unknown directive in a date format"))?;
    Ok(text)
}

fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let needle = || from_args::<(&str,)>(args).map(|(needle,)| needle);
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(needle()?).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(needle()?).unwrap_or(text).into()),
        (Some(text), "partition") => {
            let separator = needle()?;
            Ok(text
                .split_once(separator)
                .map_or([text, "", ""], |(head, tail)| [head, separator, tail])
                .into_iter()
                .collect())
        }
        (Some(text), "rpartition") => {
            let separator = needle()?;
            Ok(text
                .rsplit_once(separator)
                .map_or(["", "", text], |(head, tail)| [head, separator, tail])
                .into_iter()
                .collect())
        }
        (Some(text), "split" | "rsplit") => split(state, text, method == "rsplit", args),
        (Some(text), "ljust" | "rjust" | "center" | "zfill") => pad(state, text, method, args),
        (Some(text), "swapcase") => {
            let swap =
                |c: char| if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() };
            Ok(text.chars().map(swap).collect::<String>().into())
        }
        (Some(text), "title") => {
            let is_cased = |c: char| c.is_uppercase() || c.is_lowercase();
            let pairs = [' '].into_iter().chain(text.chars()).zip(text.chars());
            let change = |(before, c): (char, char)| {
                if is_cased(before) { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() }
            };
            Ok(pairs.map(change).collect::<String>().into())
        }
        // Values never change, so each is its own copy.
        (None, "copy") if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) => Ok(value.clone()),
        (Some(_), "index" | "rindex") => {
            let found = call_method(state, value, &method.replace("index", "find"), args)?;
            if found == Value::from(-1) { Err(invalid("substring not found")) } else { Ok(found) }
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            value
                .try_iter()?
                .position(|item| item == *wanted)
                .map(Value::from)
                .ok_or_else(|| invalid("not in the list"))
        }
        _ => unknown_method_callback(state, value, method, args),
    }
}

fn pad(state: &State, text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    let gap = usize::try_from(width).unwrap_or(0).saturating_sub(text.chars().count());
    state.consume_fuel(gap as u64)?;
    let (sign, fill) = match method {
        "zfill" => (usize::from(text.starts_with(['+', '-'])), '0'),
        _ => (0, fill.unwrap_or(' ')),
    };
    let left = match method {
        "ljust" => 0,
        // Python puts the odd one on the left if the width is odd too.
        "center" => gap / 2 + (gap & width as usize & 1),
        _ => gap,
    };
    let run = |count| fill.to_string().repeat(count);
    Ok([&text[..sign], &run(left), &text[sign..], &run(gap - left)].concat().into())
}

/// The arguments of a Python function, each given by place or by name. One that was left out is none.
fn arguments<const N: usize>(args: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(args)?;
    let mut values = names.map(|_| Value::from(()));
    for (place, name) in names.into_iter().enumerate() {
        if let Some(value) = named.get::<Option<Value>>(name)?.or_else(|| positional.get(place).cloned()) {
            values[place] = value;
        }
    }
    named.assert_all_used().map(|()| values)
}

/// Splitting from the right is splitting the mirror image from the left.
fn split(state: &mut State, text: &str, from_right: bool, args: &[Value]) -> Result<Value, Error> {
    let mirror = |value: Value| if from_right && !value.is_none() { value.reverse() } else { Ok(value) };
    let [separator, limit] = arguments(args, ["sep", "maxsplit"])?;
    let pieces = unknown_method_callback(state, &mirror(text.into())?, "split", &[mirror(separator)?, limit])?;
    mirror(pieces)?.try_iter()?.map(mirror).collect()
}

/// Jinja's keeps a last line break, and takes text as the indentation too.
fn indent(state: &State, text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [width, first, blank] = arguments(&args.into_values(), ["width", "first", "blank"])?;
    let margin = match width {
        none if none.is_none() => " ".repeat(4),
        text if text.kind() == ValueKind::String => text.to_string(),
        spaces => " ".repeat(spaces.as_usize().filter(|&n| n <= 256).ok_or_else(|| invalid("bad indent"))?),
    };
    let mut indented = String::new();
    for (number, line) in format!("{text}\n").lines().enumerate() {
        state.consume_fuel(1 + (margin.len() + line.len()) as u64 / 64)?;
        let is_indented = if number == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        indented.extend([if number == 0 { "" } else { "\n" }, if is_indented { &margin } else { "" }, line]);
    }
    Ok(indented)
}

/// Jinja's takes its arguments by place too.
fn truncate(text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [length, killwords, end, leeway] = arguments(&args.into_values(), ["length", "killwords", "end", "leeway"])?;
    let (length, end) = (length.as_usize().unwrap_or(255), end.as_str().unwrap_or("..."));
    if text.chars().count() <= length.saturating_add(leeway.as_usize().unwrap_or(5)) {
        return Ok(text.to_owned());
    }
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    let words = kept.rsplit_once(' ').filter(|_| !killwords.is_true()).map_or(&*kept, |(words, _)| words);
    Ok([words, end].concat())
}

/// What is no number becomes the default.
fn int(value: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let [default, base] = arguments(&args.into_values(), ["default", "base"])?;
    let base = base.as_usize().filter(|base| (2..=36).contains(base)).unwrap_or(10) as u32;
    let exact = match value.as_str() {
        Some(text) => i128::from_str_radix(text.trim(), base).ok(),
        None => i128::try_from(value.clone()).ok(),
    };
    let whole = exact.or_else(|| number(value).filter(|number| number.is_finite()).map(|number| number as i128));
    Ok(whole.map_or(if default.is_none() { 0.into() } else { default }, Value::from))
}

fn float(value: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let [default] = arguments(&args.into_values(), ["default"])?;
    Ok(number(value).map_or(if default.is_none() { 0.0.into() } else { default }, Value::from))
}

fn number(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::Bool => Some(u8::from(value.is_true()).into()),
        ValueKind::Number | ValueKind::String => value.to_string().trim().parse().ok(),
        _ => None,
    }
}

/// `json.dumps`, with the arguments and defaults that transformers gives it.
fn tojson(state: &State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ascii, indent, separators, sort_keys] =
        arguments(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent {
        none if none.is_none() => None,
        text if text.kind() == ValueKind::String => Some(text.to_string()),
        spaces => Some(" ".repeat(spaces.as_usize().filter(|&n| n <= 256).ok_or_else(|| invalid("bad JSON indent"))?)),
    };
    let separators = match separators {
        none if none.is_none() => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
        pair => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
    };
    let (ascii, sort_keys) = (ascii.is_true(), sort_keys.is_true());
    let mut writer = JsonWriter { state, text: String::new(), ascii, indent, separators, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct JsonWriter<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    ascii: bool,
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

impl JsonWriter<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.state.consume_fuel(1)?;
        if depth > MAX_JSON_DEPTH {
            return Err(invalid("a value is nested too deeply for JSON"));
        }
        match value.kind() {
            ValueKind::None => self.push("null"),
            ValueKind::Bool => self.push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.push(&value.to_string()),
            ValueKind::Number => self.push(&float_repr(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.items(["[", "]"], value.try_iter()?, None, depth),
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.items(["{", "}"], keys.into_iter(), Some(value), depth)
            }
            kind => Err(invalid(format!("a value of type {kind} cannot be written as JSON"))),
        }
    }

    /// The items of a list, or the keys of `map` with their values.
    fn items(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        map: Option<&Value>,
        depth: usize,
    ) -> Result<(), Error> {
        self.push(open)?;
        let mut empty = true;
        for mut item in items {
            if !std::mem::take(&mut empty) {
                self.text.push_str(&self.separators[0]);
            }
            self.new_line(depth + 1)?;
            if let Some(map) = map {
                self.string(&item.to_string())?;
                self.text.push_str(&self.separators[1]);
                item = map.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.push(close)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.push("\n")?;
        (0..depth).try_for_each(|_| self.push(&indent))
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return self.push(&quoted);
        }
        quoted.chars().try_for_each(|c| match c {
            c if c <= '~' || GUARDS.contains(&c) => self.push(c.encode_utf8(&mut [0; 4])),
            c => c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| self.push(&format!("\\u{unit:04x}"))),
        })
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        if self.text.len() + text.len() > MAX_TEXT_BYTES {
            return Err(invalid("a value is too large for JSON"));
        }
        self.text.push_str(text);
        Ok(())
    }
}

/// Python picks the same digits and notation as Rust, but writes an exponent with a sign and at least two digits.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.replace("inf", "Infinity"),
    }
}
