//! What a schema will cost llguidance, reckoned before it is called.
//!
//! llguidance merges `allOf`, and a `$ref` or a list of options with the keywords beside it, by copying one side into
//! each part of the other. It counts the merges but not what they copy, and cannot be interrupted. So the same merges
//! are made here on [outlines](Shape), with each copy charged to a budget.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value};

use super::shape::{Container, Key, Kind, Member, Shape, digits, pattern_effort};

/// For all the schemas of a grammar: about 100 MB, or a second.
const MAX_UNITS: usize = 400_000;
/// Each level takes some 20 KB of the compiler's stack.
const MAX_DEPTH: usize = 4000;
/// llguidance's own limit.
const MAX_MERGE_DEPTH: usize = 128;
/// Of proving that some string fits two rules.
const OVERLAP_EFFORT: usize = 200;

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// The keywords that are merged with whatever stands before them.
const APPLICATORS: [&str; 6] = ["const", "enum", "allOf", "anyOf", "oneOf", "$ref"];
/// The other keywords that llguidance enforces.
const RULES: &str = "type items additionalItems prefixItems minItems maxItems properties additionalProperties \
                     patternProperties required minProperties maxProperties minLength maxLength pattern format \
                     minimum maximum exclusiveMinimum exclusiveMaximum multipleOf";
/// The keywords that it passes over. Any other beside an applicator, even an unknown one, has it merge.
const ANNOTATIONS: &str = "$anchor $defs definitions $schema $id id $comment title description default readOnly \
                           writeOnly examples contentMediaType contentEncoding";

type Result<T> = std::result::Result<T, String>;

/// The units that a grammar has cost so far.
#[derive(Default)]
pub(super) struct Budget {
    pub spent: usize,
}

impl Budget {
    pub fn spend(&mut self, units: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(units);
        if self.spent <= MAX_UNITS {
            return Ok(());
        }
        Err("it is too large once its references and options are multiplied out; leave no keyword beside a `$ref`, \
             and use fewer options, patterns, or optional properties under `minProperties`"
            .into())
    }

    /// For JSON that is parsed and copied.
    pub fn spend_on_text(&mut self, bytes: usize) -> Result<()> {
        self.spend(bytes / 16)
    }
}

/// Charges what compiling `schema` would take. A malformed keyword costs nothing: llguidance will name it.
pub(super) fn reckon(schema: &Value, budget: &mut Budget) -> Result<()> {
    let resource = draft(schema).create_resource(schema.clone());
    let base = resource.id().unwrap_or("json-schema:///").to_owned();
    let registry = Registry::options().draft(draft(schema)).build([(&base, resource)]);
    let registry = registry.map_err(|error| error.to_string())?;
    let scope = registry.try_resolver(&base).map_err(|error| error.to_string())?;
    let root = scope.lookup(&base).map_err(|error| error.to_string())?.contents();

    let mut expansion = Expansion { budget, definitions: HashMap::new(), depth: 0 };
    let root = expansion.schema(root, &scope)?;
    let definitions = expansion.definitions.into_values().flatten();
    definitions.chain([root]).try_for_each(|shape| budget.spend(shape.effort))
}

fn is_among(keyword: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed == keyword)
}

fn draft(schema: &Value) -> Draft {
    Draft::Draft202012.detect(schema).unwrap_or(Draft::Draft202012)
}

struct Expansion<'a, 'b> {
    budget: &'b mut Budget,
    /// `None` while it is being read.
    definitions: HashMap<Rc<str>, Option<Shape<'a>>>,
    /// Of the schema that is being read, through references too.
    depth: usize,
}

/// The keywords of a schema that stand between two of its applicators.
struct Group<'a> {
    schema: &'a Map<String, Value>,
    keywords: Vec<&'a str>,
}

impl<'a> Group<'a> {
    fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.schema.get(keyword).filter(|_| self.keywords.contains(&keyword))
    }

    fn digits(&self, keywords: [&str; 2]) -> usize {
        keywords.into_iter().filter_map(|keyword| self.get(keyword)).map(digits).sum()
    }
}

impl<'a> Expansion<'a, '_> {
    fn schema(&mut self, value: &'a Value, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        if self.depth == MAX_DEPTH {
            return Err(format!("its references lead more than {MAX_DEPTH} levels deep"));
        }
        self.depth += 1;
        let shape = self.keywords(value, scope);
        self.depth -= 1;
        shape
    }

    fn keywords(&mut self, value: &'a Value, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        let Some(schema) = value.as_object() else {
            return Ok(if *value == false { Shape::NEVER } else { Shape::ANY });
        };
        self.budget.spend(1 + schema.len() / 4)?;
        if !schema.keys().any(|keyword| APPLICATORS.contains(&keyword.as_str()) || is_among(keyword, RULES)) {
            return Ok(Shape::ANY);
        }
        let scope =
            &scope.in_subresource(draft(value).create_resource_ref(value)).map_err(|error| error.to_string())?;
        let (mut whole, mut group) = (Shape::ANY, Group { schema, keywords: Vec::new() });
        for (keyword, value) in schema {
            if APPLICATORS.contains(&keyword.as_str()) {
                whole = self.merge_group(whole, &group, scope)?;
                group.keywords.clear();
                whole = self.apply(whole, keyword, value, scope)?;
            } else if !is_among(keyword, ANNOTATIONS) {
                group.keywords.push(keyword);
            }
        }
        self.merge_group(whole, &group, scope)
    }

    fn apply(&mut self, whole: Shape<'a>, keyword: &str, value: &'a Value, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        let mut items = value.as_array().into_iter().flatten();
        let other = match keyword {
            "const" => Shape::constant(value),
            "enum" => Shape::options(items.map(Shape::constant).collect(), false),
            "$ref" => self.define(value.as_str().unwrap_or_default(), scope)?,
            "allOf" => {
                return items.try_fold(whole, |whole, item| {
                    let part = self.schema(item, scope)?;
                    self.merge(&whole, &part, 0)
                });
            }
            _ => {
                let options = items.map(|item| self.schema(item, scope)).collect::<Result<Vec<_>>>()?;
                let allows_any = keyword == "anyOf" && options.iter().any(|option| matches!(option.kind, Kind::Any));
                let options = self.options(options, keyword == "oneOf")?;
                // What the options cost is charged even where they come to nothing.
                let merged = self.merge(&whole, &options, 0)?;
                return Ok(if allows_any && matches!(whole.kind, Kind::Any) { whole } else { merged });
            }
        };
        self.budget.spend(other.size)?;
        self.merge(&whole, &other, 0)
    }

    /// Each of the options of a `oneOf` is compared with each of the others.
    fn options(&mut self, options: Vec<Shape<'a>>, is_exclusive: bool) -> Result<Shape<'a>> {
        let shape = Shape::options(options, is_exclusive);
        self.budget.spend(if is_exclusive { shape.size * shape.size / 1024 } else { 0 })?;
        Ok(shape)
    }

    fn define(&mut self, reference: &str, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        let Ok(uri) = scope.resolve_against(&scope.base_uri().borrow(), reference) else { return Ok(Shape::ANY) };
        let uri: Rc<str> = uri.normalize().as_str().into();
        if !self.definitions.contains_key(&uri) {
            self.definitions.insert(uri.clone(), None);
            let shape = scope.lookup(&uri).map_or(Ok(Shape::ANY), |found| self.schema(found.contents(), scope))?;
            self.definitions.insert(uri.clone(), Some(shape));
        }
        Ok(Shape::reference(uri))
    }

    fn merge_group(&mut self, whole: Shape<'a>, group: &Group<'a>, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        if group.keywords.is_empty() {
            return Ok(whole);
        }
        let types = match group.schema.get("type") {
            Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
            Some(Value::String(name)) => vec![name.as_str()],
            _ => TYPES.to_vec(),
        };
        let options = types.into_iter().map(|name| self.of_type(name, group, scope)).collect::<Result<_>>()?;
        self.merge(&whole, &Shape::options(options, false), 0)
    }

    fn of_type(&mut self, name: &str, group: &Group<'a>, scope: &Resolver<'a>) -> Result<Shape<'a>> {
        let count = |keywords: &[&str]| keywords.iter().filter(|keyword| group.get(keyword).is_some()).count();
        let shape = match name {
            "object" => self.object(group, scope)?.into(),
            "array" => self.array(group, scope)?.into(),
            "string" => {
                let pattern = group.get("pattern").and_then(Value::as_str);
                let (patterns, lengths) = (count(&["pattern", "format"]), count(&["minLength", "maxLength"]).min(1));
                let format = group.get("format").map_or(0, |format| if format == "uri" { 500 } else { 100 });
                let overlaps = (patterns + lengths).saturating_sub(1) * OVERLAP_EFFORT;
                let effort = 1 + 16 * lengths + format + pattern.map_or(0, pattern_effort) + overlaps;
                Shape::scalar("string", pattern.map_or(0, str::len) + 512 * count(&["format"]), effort)
            }
            "number" | "integer" => {
                let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
                let lengths = bounds.into_iter().filter_map(|bound| group.get(bound)).map(digits);
                let effort: usize = lengths.map(|length| length + length * length / 32).sum();
                Shape::scalar("number", 0, 6 + effort + OVERLAP_EFFORT * group.get("multipleOf").map_or(0, digits))
            }
            "boolean" => Shape::scalar("boolean", 0, 2),
            _ => Shape::scalar("null", 0, 1),
        };
        let own_size = if let Kind::Container(container) = &shape.kind { container.members.len() } else { shape.size };
        self.budget.spend(1 + own_size + group.keywords.len() / 16)?;
        Ok(shape)
    }

    fn object(&mut self, group: &Group<'a>, scope: &Resolver<'a>) -> Result<Container<'a>> {
        let named = |value: Option<&'a Value>| value.and_then(Value::as_object).into_iter().flatten();
        let (mut others, mut patterns) = (Vec::new(), (0, 0));
        for (pattern, value) in named(group.get("patternProperties")) {
            others.push(self.schema(value, scope)?);
            patterns = (patterns.0 + 1, patterns.1 + pattern_effort(pattern));
        }
        let by_pattern = (!others.is_empty()).then(|| Shape::options([&others[..], &[Shape::ANY]].concat(), false));
        let additional = group.get("additionalProperties");
        others.push(additional.map_or(Ok(Shape::ANY), |value| self.schema(value, scope))?);
        let rest = Shape::options(others, false);

        let mut members = BTreeMap::new();
        let is_listed = group.get("properties").is_some();
        for (name, value) in named(group.schema.get("properties").filter(|_| is_listed || additional.is_some())) {
            let mut shape = if is_listed { self.schema(value, scope)? } else { Shape::ANY };
            if let Some(by_pattern) = &by_pattern {
                self.budget.spend(by_pattern.size)?;
                shape = self.merge(&shape, by_pattern, 0)?;
            }
            self.budget.spend(name.len() / 256)?;
            members.insert(Key::Name(name), Member { shape, is_required: false });
        }
        let required = group.get("required").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        for name in required.iter().filter_map(Value::as_str) {
            self.budget.spend(1 + name.len() / 256)?;
            let member = members.entry(Key::Name(name)).or_insert(Member { shape: rest.clone(), is_required: true });
            member.is_required = true;
        }
        let container = Container {
            patterns,
            has_min_properties: group.get("minProperties").is_some_and(|least| least != 0),
            has_max_properties: group.get("maxProperties").is_some(),
            count_digits: group.digits(["minProperties", "maxProperties"]),
            ..Container::new(true, members, rest)
        };
        self.budget.spend(container.matching_effort())?;
        Ok(container)
    }

    fn array(&mut self, group: &Group<'a>, scope: &Resolver<'a>) -> Result<Container<'a>> {
        let (prefix, is_listed, rest) = match group.get("items") {
            items @ Some(Value::Array(_)) => (items, true, group.get("additionalItems")),
            items @ Some(_) => (group.schema.get("prefixItems"), group.get("prefixItems").is_some(), items),
            None => (group.get("prefixItems"), true, None),
        };
        let rest = rest.map_or(Ok(Shape::ANY), |value| self.schema(value, scope))?;
        let mut members = BTreeMap::new();
        for (index, value) in prefix.and_then(Value::as_array).into_iter().flatten().enumerate() {
            let shape = if is_listed { self.schema(value, scope)? } else { Shape::ANY };
            // Older drafts know no `prefixItems`, and then `items` holds here too.
            let both = |shape| Shape::options(vec![shape, rest.clone()], false);
            let shape = if matches!(rest.kind, Kind::Any) { shape } else { both(shape) };
            members.insert(Key::Index(index), Member { shape, is_required: false });
        }
        Ok(Container { count_digits: group.digits(["minItems", "maxItems"]), ..Container::new(false, members, rest) })
    }

    /// What fits both. Where llguidance might find that nothing does, this keeps the part.
    fn merge(&mut self, left: &Shape<'a>, right: &Shape<'a>, depth: usize) -> Result<Shape<'a>> {
        self.budget.spend(1)?;
        if depth > MAX_MERGE_DEPTH {
            return Err(
                "parts of it that refer to themselves cannot be merged; leave no keyword beside a `$ref`".into()
            );
        }
        let (one, other) = match (&left.kind, &right.kind) {
            (Kind::Any, _) => return Ok(right.clone()),
            (_, Kind::Any) => return Ok(left.clone()),
            (Kind::Never, _) | (_, Kind::Never) => return Ok(Shape::NEVER),
            (Kind::Reference(_), _) => (left, right),
            (_, Kind::Reference(_) | Kind::Options { .. }) => (right, left),
            _ => (left, right),
        };
        match (&one.kind, &other.kind) {
            (Kind::Reference(uri), _) => {
                let target = self.definitions[uri].clone().unwrap_or(Shape::ANY);
                self.budget.spend(target.size)?;
                self.merge(&target, other, depth + 1)
            }
            (Kind::Options { options, is_exclusive }, _) => {
                self.budget.spend(options.len() * other.size)?;
                let merged =
                    options.iter().map(|option| self.merge(option, other, depth + 1)).collect::<Result<_>>()?;
                self.options(merged, *is_exclusive)
            }
            (Kind::Scalar(name), Kind::Scalar(other_name)) if name == other_name => {
                // A pattern has an effort of over 32, and any string one of 1.
                let (least, most) = (one.effort.min(other.effort), one.effort.max(other.effort));
                let overlap = if *name == "string" && least > 1 && most > 32 { OVERLAP_EFFORT } else { 0 };
                Ok(Shape {
                    kind: one.kind.clone(),
                    size: one.size + other.size - 1,
                    effort: least + most - 1 + overlap,
                })
            }
            (Kind::Container(one), Kind::Container(other)) if one.is_object == other.is_object => {
                self.merge_containers(one, other, depth + 1).map(Shape::from)
            }
            _ => Ok(Shape::NEVER),
        }
    }

    fn merge_containers(&mut self, left: &Container<'a>, right: &Container<'a>, depth: usize) -> Result<Container<'a>> {
        let mut members = BTreeMap::new();
        for key in left.members.keys().chain(right.members.keys().filter(|key| !left.members.contains_key(key))) {
            let (one, other) = (left.members.get(key), right.members.get(key));
            let is_required = [one, other].into_iter().flatten().any(|member| member.is_required);
            let one = one.map_or(&left.rest, |member| &member.shape);
            let other = other.map_or(&right.rest, |member| &member.shape);
            self.budget.spend(one.size + other.size)?;
            members.insert(*key, Member { shape: self.merge(one, other, depth)?, is_required });
        }
        let container = Container {
            patterns: (left.patterns.0 + right.patterns.0, left.patterns.1 + right.patterns.1),
            has_min_properties: left.has_min_properties || right.has_min_properties,
            has_max_properties: left.has_max_properties || right.has_max_properties,
            count_digits: left.count_digits + right.count_digits,
            ..Container::new(left.is_object, members, self.merge(&left.rest, &right.rest, depth)?)
        };
        self.budget.spend(container.matching_effort())?;
        Ok(container)
    }
}
