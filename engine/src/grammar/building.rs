//! From a grammar's text to llguidance's parser, with a bound on each stage.

use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::panic_utils::catch_unwind;
use llguidance::{ParserFactory, TokenParser};

/// `go_on` is asked between the stages.
pub(super) fn parser(
    factory: &ParserFactory,
    grammar: TopLevelGrammar,
    go_on: impl Fn() -> Result<(), String>,
) -> Result<TokenParser, String> {
    let (tokens, limits) = (Some(factory.tok_env().clone()), factory.limits().clone());
    let read = || GrammarInit::Serialized(grammar).to_internal(tokens, limits);
    let (rules, lexemes) = catch_unwind(AssertUnwindSafe(read)).map_err(|error| error.to_string())?;
    go_on()?;
    if !lexer_starts(factory, lexemes.clone())? {
        return Err("its patterns, lengths and `multipleOf`s need too many states together".into());
    }
    go_on()?;
    factory.create_parser_from_init_default(GrammarInit::Internal(rules, lexemes)).map_err(|error| error.to_string())
}

/// A new lexer follows every first byte with no limit on its fuel, which can take gigabytes where two rules hold for
/// one string or number. This does the same with a limit, and says whether that was enough.
fn lexer_starts(factory: &ParserFactory, mut lexemes: LexerSpec) -> Result<bool, String> {
    let trial = || {
        lexemes.add_extra_lexemes(&factory.extra_lexemes());
        let mut automaton = lexemes.to_regex_vec(&mut factory.limits().clone())?;
        automaton.set_fuel(factory.limits().initial_lexer_fuel);
        let start = automaton.initial_state(&lexemes.all_lexemes());
        Ok((0..=u8::MAX).all(|byte| {
            automaton.transition(start, byte);
            !automaton.has_error()
        }))
    };
    catch_unwind(AssertUnwindSafe(trial)).map_err(|error| error.to_string())
}
