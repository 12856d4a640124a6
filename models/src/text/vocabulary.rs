//! The bytes that each token adds to a text.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::Decoder;

/// Indexed by token id.
pub(super) fn of_tokenizer(tokenizer: &tokenizers::Tokenizer, size: usize) -> Vec<Box<[u8]>> {
    let decoder = tokenizer.get_decoder();
    let description = serde_json::to_value(decoder).unwrap_or_default();
    let (byte_level, byte_fallback) = (has_stage(&description, "ByteLevel"), has_stage(&description, "ByteFallback"));
    let alphabet = byte_level_alphabet();
    let bytes_of = |token: String| -> Vec<u8> {
        if byte_level {
            let bytes: Option<_> = token.chars().map(|c| alphabet.get(&c).copied()).collect();
            return bytes.unwrap_or_else(|| token.into_bytes());
        }
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
        if let (true, Some(Ok(byte))) = (byte_fallback, hex.map(|hex| u8::from_str_radix(hex, 16))) {
            return vec![byte];
        }
        // Decoders strip the space from a text's first token, so this one goes second.
        let text = match decoder {
            Some(decoder) => decoder.decode(vec!["a".to_owned(), token]).unwrap_or_default(),
            None => format!("a {token}"),
        };
        text.strip_prefix('a').unwrap_or(&text).into()
    };
    (0..size as u32).map(|id| tokenizer.id_to_token(id).map(bytes_of).unwrap_or_default().into()).collect()
}

/// Single bytes, then made-up words, so that whatever a random model picks shows in its reply.
pub(super) fn of_bytes(size: usize) -> Vec<Box<[u8]>> {
    let word = |id: usize| {
        let digits = std::iter::successors(Some(id), |rest| Some(rest / 26).filter(|&rest| rest > 0));
        [b' '].into_iter().chain(digits.map(|rest| b'a' + (rest % 26) as u8)).collect()
    };
    (0..size).map(|id| u8::try_from(id).map_or_else(|_| word(id), |byte| [byte].into())).collect()
}

fn has_stage(decoder: &Value, kind: &str) -> bool {
    decoder["type"] == kind || decoder["decoders"].as_array().is_some_and(|all| all.iter().any(|d| has_stage(d, kind)))
}

/// Byte-level BPE writes a printable byte as its Latin-1 character, and the others as U+0100 onwards.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
