//! Constrained output, through llguidance: a grammar becomes a mask of allowed tokens at each position.

mod building;
mod constraint;
mod cursor;
mod definitions;
mod endless;
mod expansion;
mod keys;
mod lexers;
mod rehearsal;
mod rewrite;
mod schema;
mod shape;
mod stack;
mod unique;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::{Value, json};
use warpline_models::Tokenizer;

pub(crate) use constraint::Constraint;
use cursor::Cursor;
pub(crate) use lexers::Lexers;
use schema::Survey;

use crate::{Error, Info, Result};

/// How much of llguidance's message a refusal shows. It may quote the whole grammar.
const MAX_MESSAGE_CHARS: usize = 400;
/// Some 150 MB while compiling. No more than 65,000 may be left once the grammar is simplified.
const MAX_SYMBOLS: usize = 250_000;
const RULE_BYTES: usize = 320;

/// What a reply must look like.
///
/// JSON may have a space, or a line break and its indentation, between its tokens, and no more. A schema may have
/// 256 KiB, 64 levels and 5,000 properties, and a Lark grammar 1 MiB. Schemas that would take more than about
/// 100 MB or a second to multiply out are refused.
#[derive(Clone, Debug, PartialEq)]
pub enum GrammarSpec {
    /// Any JSON object.
    JsonObject,
    /// JSON that is valid under this schema. A schema that cannot be enforced in full is refused.
    JsonSchema(Value),
    /// A grammar in llguidance's dialect of Lark. `%json { … }` embeds a schema, under the rules above, and `<name>`
    /// or `<[id]>` stands for a special token.
    Lark(String),
}

/// A [`GrammarSpec`] that is within the limits, for a caller that wants to know its cost before
/// [`Engine::compile`](crate::Engine::compile) spends it.
pub struct GrammarSource {
    grammar: TopLevelGrammar,
    survey: Survey,
    is_lark: bool,
}

impl GrammarSource {
    /// Checks `spec`, or refuses it as [`Error::Invalid`]. That takes a small part of the time that compiling does.
    pub fn new(spec: &GrammarSpec) -> Result<Self> {
        let is_lark = matches!(spec, GrammarSpec::Lark(_));
        on_large_stack(is_lark, || {
            let mut survey = Survey::default();
            let mut from_schema = |schema| schema::prepare(schema, &mut survey).map(TopLevelGrammar::from_json_schema);
            let any_object = json!({"type": "object"});
            let grammar = match spec {
                GrammarSpec::JsonObject => from_schema(&any_object)?,
                GrammarSpec::JsonSchema(schema) => from_schema(schema)?,
                GrammarSpec::Lark(text) => TopLevelGrammar::from_lark(schema::prepare_lark(text, &mut survey)?),
            };
            Ok(Self { grammar, survey, is_lark })
        })
    }

    /// Roughly how long compiling takes, as reckoned from the schemas alone.
    pub fn cost(&self) -> Duration {
        Duration::from_micros(2 * (self.survey.budget.spent + rehearsal::units(self.survey.strings.len())) as u64)
    }
}

impl std::fmt::Debug for GrammarSource {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("GrammarSource").field("cost", &self.cost()).finish_non_exhaustive()
    }
}

/// A compiled [`GrammarSpec`], for any number of requests to the engine that made it. Cheap to clone.
#[derive(Clone)]
pub struct Grammar(Arc<Compiled>);

struct Compiled {
    start: Cursor,
    lexer_bytes: usize,
    rules: usize,
}

impl Grammar {
    /// Roughly the memory that it holds.
    pub fn size_bytes(&self) -> usize {
        // The rules have a copy of the lexer's expressions.
        2 * self.0.lexer_bytes + RULE_BYTES * self.0.rules
    }

    /// For the replies of one submission. One of `stop_tokens` may end a reply wherever the grammar allows an end.
    pub(crate) fn lexers(&self, stop_tokens: Arc<[u32]>, vocabulary: usize) -> Arc<Lexers> {
        Arc::new(Lexers::new(self.clone(), stop_tokens, vocabulary))
    }
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// Compiles grammars for one vocabulary, which is indexed when the first is asked for.
#[derive(Default)]
pub(crate) struct Compiler(OnceLock<std::result::Result<ParserFactory, String>>);

impl Compiler {
    pub fn compile(
        &self,
        GrammarSource { grammar, survey, is_lark }: GrammarSource,
        tokenizer: &Tokenizer,
        info: &Info,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Grammar> {
        let go_on = || if is_wanted() { Ok(()) } else { Err("it is no longer wanted".to_owned()) };
        on_large_stack(is_lark, || {
            let factory = self.0.get_or_init(|| index_vocabulary(tokenizer, info)).as_ref().map_err(String::clone)?;
            go_on()?;
            keys::try_out(&survey.keys)?;
            let mut parser = building::parser(factory, grammar, go_on)?;
            let endless = "a part of it must contain itself, so no text can finish it; make the recursion optional";
            let rules = endless::rules_if_finite(parser.parser.grammar()).ok_or(endless)?;
            if let Some(warning) = parser.grammar_warnings().into_iter().next() {
                return Err(warning);
            }
            go_on()?;
            // The first mask shows up what is too costly or allows nothing, and warms the lexer for every reply.
            let mut start = Cursor::new(parser);
            start.mask()?;
            rehearsal::rehearse(factory, &survey.strings, is_wanted)?;
            go_on()?;
            Ok(Grammar(Arc::new(Compiled { lexer_bytes: start.lexer_bytes()?, rules, start })))
        })
    }
}

/// Runs a stage of compiling, and makes an error of its reason to refuse.
fn on_large_stack<T: Send>(is_lark: bool, stage: impl FnOnce() -> std::result::Result<T, String> + Send) -> Result<T> {
    let outcome = stack::run(stage)?.unwrap_or_else(|_| Err("it cannot be compiled".into()));
    let (param, what) = if is_lark { ("grammar", "grammar") } else { ("response_format", "schema") };
    outcome.map_err(|reason| Error::invalid(param, format!("the {what} cannot be enforced: {}", brief(&reason))))
}

/// Builds llguidance's trie of token bytes.
///
/// Which tokens end a reply differs between requests, and some models have none. So the trie gets a token of its own
/// for that, just past the vocabulary, and [`Constraint`] puts the request's stop tokens in its place.
fn index_vocabulary(tokenizer: &Tokenizer, info: &Info) -> std::result::Result<ParserFactory, String> {
    const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let end = info.vocabulary as u32;
    let word = |id: u32| match tokenizer.token_bytes(id) {
        _ if id == end || info.eos_token_ids.contains(&id) => Vec::new(),
        bytes if tokenizer.is_special(id) => [&[MARKER], bytes].concat(),
        [MARKER, ..] => Vec::new(),
        bytes => bytes.to_vec(),
    };
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &(0..=end).map(word).collect::<Vec<_>>());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
    // Verbose errors quote the reply so far.
    factory.quiet().limits_mut().verbose_errors = false;
    factory.limits_mut().max_grammar_size = MAX_SYMBOLS;
    Ok(factory)
}

/// The start of one of llguidance's messages, on one line and without its jargon.
fn brief(message: &str) -> String {
    let message = message.split_once("<backtrace>").map_or(message, |(start, _)| start);
    let message = message
        .replace("panic: assertion failed: grammar.symbols.len() < u16::MAX as usize - 10", "it needs too many rules")
        .replace("<non-verbose/>", "")
        .replace("NoExtensionBias", "no text can match it")
        .replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Where options overlap, use anyOf");
    let words = message.split_whitespace().flat_map(|word| std::iter::once(' ').chain(word.chars()));
    words.skip(1).take(MAX_MESSAGE_CHARS).collect()
}
