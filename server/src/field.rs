//! Typed reading of a request's JSON, with errors that name the field.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// A place in a request, which may hold nothing. Null means that the field was left out.
///
/// The typed readers give `Ok(None)` for a field that was left out; [`required`](Self::required) refuses that.
#[derive(Clone, Copy)]
pub(crate) struct Field<'v, 'p> {
    value: Option<&'v Value>,
    parent: Option<&'p Field<'v, 'p>>,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    Key(&'static str),
    Index(usize),
}

impl<'v> Field<'v, '_> {
    pub fn root(value: &'v Value) -> Self {
        Self { value: Some(value), parent: None, step: Step::Key("") }
    }

    /// The member `key`. Anything but an object has no members: check with [`object`](Self::object) first.
    pub fn get(&self, key: &'static str) -> Field<'v, '_> {
        self.child(Step::Key(key), self.value.and_then(|value| value.get(key)))
    }

    fn child(&self, step: Step, value: Option<&'v Value>) -> Field<'v, '_> {
        Field { value: value.filter(|value| !value.is_null()), parent: Some(self), step }
    }

    pub fn value(&self) -> Option<&'v Value> {
        self.value
    }

    /// An error whose message is this field's name followed by `problem`.
    pub fn invalid(&self, problem: impl Display) -> ApiError {
        ApiError::invalid(self.to_string(), format!("`{self}` {problem}"))
    }

    pub fn required<T>(&self, read: impl FnOnce(&Self) -> Result<Option<T>>) -> Result<T> {
        read(self)?.ok_or_else(|| self.invalid("is required"))
    }

    /// Converts the value, or says that it must be `expected`.
    pub fn read<T>(&self, expected: impl Display, convert: impl FnOnce(&'v Value) -> Option<T>) -> Result<Option<T>> {
        self.value.map(|value| convert(value).ok_or_else(|| self.invalid(format!("must be {expected}")))).transpose()
    }

    pub fn boolean(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    /// A boolean that is false unless given.
    pub fn flag(&self) -> Result<bool> {
        Ok(self.boolean()?.unwrap_or(false))
    }

    pub fn string(&self) -> Result<Option<&'v str>> {
        self.read("a string", Value::as_str)
    }

    pub fn object(&self) -> Result<Option<&'v Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    pub fn one_of(&self, choices: &[&'static str]) -> Result<Option<&'static str>> {
        let find = |value: &Value| choices.iter().copied().find(|choice| value == choice);
        self.read(fmt::from_fn(|f| write!(f, "one of: {}", choices.join(", "))), find)
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<Option<f32>> {
        let convert = |value: &Value| value.as_f64().filter(|number| range.contains(number));
        let number = self.read(format_args!("a number from {} to {}", range.start(), range.end()), convert)?;
        Ok(number.map(|number| number as f32))
    }

    pub fn count(&self, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let convert = |value| usize::try_from(as_integer(value)?).ok().filter(|count| range.contains(count));
        match (range.start(), range.end()) {
            (least, &usize::MAX) => self.read(format_args!("an integer of at least {least}"), convert),
            (least, most) => self.read(format_args!("an integer from {least} to {most}"), convert),
        }
    }

    /// Reads each element of an array of at most `most`.
    pub fn list<T>(&self, most: usize, mut read: impl FnMut(&Field<'v, '_>) -> Result<T>) -> Result<Option<Vec<T>>> {
        let Some(items) = self.read("an array", Value::as_array)? else { return Ok(None) };
        if items.len() > most {
            return Err(self.invalid(format!("has {} entries; the limit is {most}", items.len())));
        }
        let items = items.iter().enumerate().map(|(index, item)| read(&self.child(Step::Index(index), Some(item))));
        items.collect::<Result<_>>().map(Some)
    }

    pub fn token_ids(&self, most: usize, vocabulary: usize) -> Result<Option<Vec<u32>>> {
        self.list(most, |id| Ok(id.required(|id| id.count(0..=vocabulary - 1))? as u32))
    }

    /// Refuses members that ask for something we cannot do. False and empty values ask for nothing.
    pub fn refuse(&self, unsupported: &[(&'static str, &str)]) -> Result<()> {
        for (key, advice) in unsupported {
            let field = self.get(key);
            let is_asked = match field.value {
                None | Some(Value::Bool(false)) => false,
                Some(Value::String(text)) => !text.is_empty(),
                Some(Value::Array(items)) => !items.is_empty(),
                Some(_) => true,
            };
            if is_asked {
                let error = field.invalid(format!("is not supported; {advice}"));
                return Err(ApiError { code: Some("unsupported_parameter"), ..error });
            }
        }
        Ok(())
    }
}

/// An integer of any sign, also when written like `5.0`.
pub(crate) fn as_integer(value: &Value) -> Option<i128> {
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(whole)
}

impl Display for Field<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parent = self.parent.map(Field::to_string).unwrap_or_default();
        match self.step {
            Step::Key(key) if parent.is_empty() => f.write_str(key),
            Step::Key(key) => write!(f, "{parent}.{key}"),
            Step::Index(index) => write!(f, "{parent}[{index}]"),
        }
    }
}
