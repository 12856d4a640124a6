//! A custom tool's Lark grammar as one regular expression, which every syntax can hold a string to.
//!
//! Without recursion, Lark's operators are those of a regular expression, so each rule is only written out in its place.

use std::collections::HashMap;

const MAX_BYTES: usize = 16 << 10;
const MAX_DEPTH: usize = 32;
/// Of Lark's `common`.
const COMMON: [(&str, &str); 14] = [
    ("LF", r"\n"),
    ("CR", r"\r"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", "[a-zA-Z_][a-zA-Z0-9_]*"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
];

type Rules<'a> = HashMap<&'a str, Vec<Piece<'a>>>;

enum Piece<'a> {
    Pattern(String),
    Name(&'a str),
}

/// Or why it cannot be one.
pub(super) fn to_regex(grammar: &str) -> Result<String, String> {
    if grammar.len() > MAX_BYTES {
        return Err(too_large());
    }
    let mut rules: Rules = COMMON.iter().map(|&(name, pattern)| (name, vec![Piece::Pattern(pattern.into())])).collect();
    let mut name = "";
    for line in grammar.lines().map(str::trim) {
        let mut rest = line;
        if line.is_empty() || ["//", "#", "%import common"].iter().any(|start| line.starts_with(start)) {
            continue;
        } else if !line.starts_with('|') {
            let (head, body) = line.split_once(':').filter(|_| !line.starts_with('%')).ok_or_else(|| unread(line))?;
            (name, rest) = (head.trim_start_matches(['?', '!']).split('.').next().unwrap_or(head).trim(), body);
            rules.remove(name);
        }
        while !is_end(rest.trim_start()) {
            let (piece, after) = piece(rest.trim_start()).ok_or_else(|| unread(rest.trim_start()))?;
            rules.entry(name).or_default().push(piece);
            rest = after;
        }
    }
    let mut pattern = String::new();
    write_out(&rules, "start", 0, &mut pattern).map(|()| pattern)
}

fn too_large() -> String {
    format!("it is over {} KiB when written out", MAX_BYTES >> 10)
}

fn unread(text: &str) -> String {
    format!("`{text:.40}` is not supported")
}

/// Whether nothing is left of a line but a comment or an alias.
fn is_end(rest: &str) -> bool {
    rest.is_empty() || ["//", "#", "->"].iter().any(|start| rest.starts_with(start))
}

/// The first piece of `text`, and what follows it.
fn piece(text: &str) -> Option<(Piece<'_>, &str)> {
    let run = |text: &str, fits: fn(char) -> bool| text.len() - text.trim_start_matches(fits).len();
    let first = text.chars().next()?;
    let after = &text[first.len_utf8()..];
    let (pattern, rest) = match first {
        '(' | '[' => ("(?:".into(), after),
        ']' => (")?".into(), after),
        ')' | '|' | '?' | '*' | '+' => (first.into(), after),
        '{' => after.split_once('}').map(|(counts, rest)| (format!("{{{}}}", counts.replace(' ', "")), rest))?,
        '~' => {
            let (counts, rest) = after.split_at(run(after, |char| char.is_ascii_digit() || ". ".contains(char)));
            (format!("{{{}}}", counts.replace(' ', "").replace("..", ",")), rest)
        }
        '"' if let Some((low, rest)) = literal(text)
            && let Some(rest) = rest.trim_start().strip_prefix("..") =>
        {
            literal(rest.trim_start()).map(|(high, rest)| (format!("[{low}-{high}]"), rest))?
        }
        '"' | '/' => {
            let (source, rest) =
                if first == '"' { literal(text)? } else { enclosed(text).map(|(it, rest)| (it.into(), rest))? };
            let (flags, rest) = rest.split_at(run(rest, |char| "imsu".contains(char)));
            (format!("(?{flags}:{source})"), rest)
        }
        _ => {
            let (name, rest) = text.split_at(run(text, |char| char.is_ascii_alphanumeric() || char == '_'));
            return (!name.is_empty()).then_some((Piece::Name(name), rest));
        }
    };
    Some((Piece::Pattern(pattern), rest))
}

/// What lies between the first character of `text` and the next such that is not escaped, and what follows.
fn enclosed(text: &str) -> Option<(&str, &str)> {
    let (mark, inside) = text.split_at_checked(1)?;
    let mut is_escaped = false;
    inside.split_once(|char| {
        let was_escaped = is_escaped;
        is_escaped = char == '\\' && !was_escaped;
        !was_escaped && mark.starts_with(char)
    })
}

/// A pattern for the string that `text` starts with.
fn literal(text: &str) -> Option<(String, &str)> {
    let (quoted, rest) = enclosed(text)?;
    let string: String = serde_json::from_str(&format!("\"{quoted}\"")).ok()?;
    Some((regex_syntax::escape(&string), rest))
}

fn write_out(rules: &Rules, name: &str, depth: usize, pattern: &mut String) -> Result<(), String> {
    let pieces = rules.get(name).ok_or_else(|| format!("`{name:.40}` is not defined"))?;
    if depth > MAX_DEPTH {
        return Err(format!("`{name:.40}` is recursive, or over {MAX_DEPTH} rules deep"));
    }
    *pattern += "(?:";
    for piece in pieces {
        match piece {
            _ if pattern.len() > MAX_BYTES => return Err(too_large()),
            Piece::Pattern(text) => *pattern += text,
            Piece::Name(name) => write_out(rules, name, depth + 1, pattern)?,
        }
    }
    *pattern += ")";
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_has_its_twin() {
        for (grammar, expected) in [
            ("start: \"a.\\\"\"i /b\\/\\\\/s // c", r#"(?:(?i:a\.")(?s:b\/\\))"#),
            ("?start: a+ -> x\r\n  | [LF]\n\na.2: \"0\"..\"9\"\n%import common.LF", r"(?:(?:[0-9])+|(?:(?:\n))?)"),
            ("# c\nstart: (INT | \"é\") ~ 2..3 LF{1, 2}\nINT: /1/", r"(?:(?:(?:(?:1))|(?:é)){2,3}(?:\n){1,2})"),
        ] {
            assert_eq!(to_regex(grammar).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn what_is_no_regular_expression_is_named() {
        let doubling: String = (0..30).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)).collect();
        for (grammar, cause) in [
            ("start: \"(\" start? \")\"", "`start` is recursive"),
            ("start: a", "`a` is not defined"),
            ("start: WORD\n%ignore \":\"", "`%ignore"),
            ("start: \"a", "`\"a` is not supported"),
            ("start: é", "`é` is not supported"),
            (&format!("start: r0\n{doubling}r30: \"a\""), "over 16 KiB"),
        ] {
            let error = to_regex(grammar).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
