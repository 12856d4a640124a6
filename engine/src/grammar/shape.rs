//! The outline of a schema in llguidance's own form, with what each part costs it.
//!
//! Costs are in *units*: about 256 bytes to hold, or 2 µs to work through.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

/// Where llguidance has copies, outlines share one part. So an outline stays small however large its schema gets.
#[derive(Clone)]
pub(super) struct Shape<'a> {
    pub kind: Kind<'a>,
    /// Of a copy.
    pub size: usize,
    /// Of writing its grammar.
    pub effort: usize,
}

#[derive(Clone)]
pub(super) enum Kind<'a> {
    Any,
    Never,
    /// By its absolute URI.
    Reference(Rc<str>),
    /// Of the JSON type with this name.
    Scalar(&'static str),
    Container(Rc<Container<'a>>),
    Options {
        options: Rc<[Shape<'a>]>,
        is_exclusive: bool,
    },
}

/// An object or an array.
pub(super) struct Container<'a> {
    pub is_object: bool,
    pub members: BTreeMap<Key<'a>, Member<'a>>,
    /// Whatever a key that is not among `members` may hold.
    pub rest: Shape<'a>,
    /// The number of `patternProperties`, and the effort of their keys.
    pub patterns: (usize, usize),
    pub has_min_properties: bool,
    pub has_max_properties: bool,
    /// Of the bounds on the number of members, whose rules grow with their logarithm.
    pub count_digits: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key<'a> {
    Name(&'a str),
    Index(usize),
}

#[derive(Clone)]
pub(super) struct Member<'a> {
    pub shape: Shape<'a>,
    pub is_required: bool,
}

impl<'a> Shape<'a> {
    pub const ANY: Self = Self { kind: Kind::Any, size: 1, effort: 1 };
    pub const NEVER: Self = Self { kind: Kind::Never, size: 1, effort: 1 };

    pub fn scalar(name: &'static str, text_bytes: usize, effort: usize) -> Self {
        Self { kind: Kind::Scalar(name), size: 1 + text_bytes / 256, effort }
    }

    pub fn reference(uri: Rc<str>) -> Self {
        Self { size: 1 + uri.len() / 256, effort: 1 + uri.len() / 256, kind: Kind::Reference(uri) }
    }

    pub fn options(mut options: Vec<Self>, is_exclusive: bool) -> Self {
        options.retain(|option| !matches!(option.kind, Kind::Never));
        if options.len() < 2 {
            return options.pop().unwrap_or(Self::NEVER);
        }
        let (size, effort) = options.iter().fold((1, 1), |sum, option| (sum.0 + option.size, sum.1 + option.effort));
        Self { kind: Kind::Options { options: options.into(), is_exclusive }, size, effort }
    }

    /// The one value that a `const` allows.
    pub fn constant(value: &'a Value) -> Self {
        let member = |value| Member { shape: Self::constant(value), is_required: true };
        let members = match value {
            Value::Null => return Self::scalar("null", 0, 1),
            Value::Bool(_) => return Self::scalar("boolean", 0, 1),
            Value::Number(_) => return Self::scalar("number", 0, 6 + digits(value) / 2),
            Value::String(text) => return Self::scalar("string", text.len(), 2 + text.len() / 8),
            Value::Array(items) => items.iter().enumerate().map(|(at, item)| (Key::Index(at), member(item))).collect(),
            Value::Object(named) => named.iter().map(|(name, item)| (Key::Name(name), member(item))).collect(),
        };
        Container::new(value.is_object(), members, Self::NEVER).into()
    }
}

impl<'a> Container<'a> {
    pub fn new(is_object: bool, members: BTreeMap<Key<'a>, Member<'a>>, rest: Shape<'a>) -> Self {
        Self {
            is_object,
            members,
            rest,
            patterns: (0, 0),
            has_min_properties: false,
            has_max_properties: false,
            count_digits: 0,
        }
    }

    /// Of proving that no key fits two patterns, and of trying each member's name on each.
    pub fn matching_effort(&self) -> usize {
        let (count, effort) = self.patterns;
        count * effort + count * self.members.keys().map(|key| 1 + key.bytes() / 64).sum::<usize>()
    }

    /// Of the rules that put an object's members in order. Each looks up all the members after it.
    fn ordering_effort(&self) -> usize {
        let all = self.members.len();
        let optional = self.members.values().filter(|member| !member.is_required).count();
        // Under a limit on their number, the rules are written anew for each optional member that could be the one.
        let rewritten = match (self.has_min_properties, self.has_max_properties) {
            (_, true) => all - optional + 1,
            (true, false) => all,
            (false, false) => 0,
        };
        all * all / 128 + optional * rewritten * (4 + rewritten / 64)
    }
}

impl<'a> From<Container<'a>> for Shape<'a> {
    fn from(container: Container<'a>) -> Self {
        let (mut size, mut effort) =
            (1 + container.rest.size + container.patterns.1, 8 + 16 * container.count_digits + container.rest.effort);
        for (key, Member { shape, .. }) in &container.members {
            size += shape.size + key.bytes() / 256;
            effort += shape.effort + 6 + key.bytes() / 8;
        }
        if container.is_object {
            effort += container.ordering_effort() + container.matching_effort();
        }
        Self { kind: Kind::Container(Rc::new(container)), size, effort }
    }
}

impl Key<'_> {
    fn bytes(self) -> usize {
        if let Self::Name(name) = self { name.len() } else { 0 }
    }
}

/// The length of a number with no exponent, which is how it goes into a regular expression.
pub(super) fn digits(number: &Value) -> usize {
    number.as_f64().map_or(0, |number| number.to_string().len())
}

/// A Unicode class stands for hundreds of ranges of bytes, and ignoring case in a class visits each of its characters.
/// Parts that may be empty, as any group may, cost their number squared.
pub(super) fn pattern_effort(pattern: &str) -> usize {
    let count = |marks: &[&str]| marks.iter().map(|mark| pattern.matches(mark).count()).sum::<usize>();
    let (wide, named) = (count(&[".", "[^", r"\s", r"\S", r"\D", r"\W"]), count(&[r"\p", r"\P"]));
    let has_flags = pattern.split("(?").skip(1).any(|rest| !rest.starts_with([':', 'P', '<']));
    let is_ascii = pattern.is_ascii() && named + count(&["[^", ":^", r"\x", r"\u", r"\U", r"\S", r"\D", r"\W"]) == 0;
    let folding = match (has_flags, is_ascii) {
        (false, _) => 0,
        (true, true) => 2 * pattern.len(),
        (true, false) => 2 * pattern.len() + 10_000 * (named + count(&["[", "&&", "--", "~~"])),
    };
    let optional = count(&["?", "*", "{0", "("]) - count(&["(?"]);
    32 + pattern.len() / 2 + 8 * wide + 500 * named + folding + optional * optional / 16
}
