//! A tokenizer, its chat templates and its stop tokens, from the keys of a GGUF file.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::BPE;

use super::contain::contained;
use super::scored::Scores;
use super::template::Template;
use crate::json::Fields;
use crate::source::gguf::File;
use crate::{Error, Result, families};

const TOKENS: &str = "tokenizer.ggml.tokens";
const SPACE: &str = "\u{2581}";

/// The texts that end a reply in llama.cpp whether or not a key names them.
const STOPS: [&str; 14] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "</s>",
    "<｜end▁of▁sentence｜>",
];

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ordinary,
    Control,
    /// Found in a text before it is split, but text like any other.
    UserDefined,
}

/// A file's tokens, by id.
pub(crate) struct Vocabulary<'a> {
    file: &'a File,
    model: &'a str,
    tokens: Vec<(Cow<'a, str>, Role)>,
}

/// What a [`Tokenizer`](super::Tokenizer) is made of.
pub(super) struct Built {
    pub inner: tokenizers::Tokenizer,
    pub scores: Option<Scores>,
    /// The token that starts every text.
    pub opening: Option<String>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(file: &'a File) -> Result<Self> {
        let model = file.keys().require("tokenizer.ggml.model", Fields::text)?;
        if !["gpt2", "llama", "gemma4"].contains(&model) {
            return Err(file
                .keys()
                .refuse("tokenizer.ggml.model", "the supported tokenizers are gpt2, llama and gemma4"));
        }
        let texts = file.texts(TOKENS)?;
        let types = file.numbers("tokenizer.ggml.token_type", texts.len())?;
        // The converter marks Gemma 4's tags as text so that llama.cpp prints them. A message must not spell one.
        let is_tag = |text: &str| model == "gemma4" && (text.starts_with("<|") || text.ends_with("|>"));
        let role = |text: &str, kind: f64| match kind as i32 {
            _ if text.is_empty() => Role::Ordinary,
            2 | 3 => Role::Control,
            // Many files fail to mark their stop tokens. But to Gemma and Qwen, `</s>` is a tag of HTML.
            _ if STOPS.contains(&text) && text != "</s>" => Role::Control,
            4 if is_tag(text) => Role::Control,
            4 => Role::UserDefined,
            _ => Role::Ordinary,
        };
        let tokens = texts
            .into_iter()
            .zip(types)
            .map(|(text, kind)| {
                let role = role(&text, kind);
                (text, role)
            })
            .collect();
        Ok(Self { file, model, tokens })
    }

    /// The id that a key gives to `bos` or the like.
    fn named(&self, name: &str) -> Result<Option<usize>> {
        let usual = ["unknown", "bos", "eos"].iter().position(|known| *known == name && self.model == "llama");
        // Some converters write -1 for "none".
        let id = self.file.keys().typed(&format!("tokenizer.ggml.{name}_token_id"), "a token id", Value::as_i64)?;
        Ok(id.map(|id| id as usize).or(usual).filter(|&id| id < self.tokens.len()))
    }

    pub fn stop_ids(&self) -> Result<Vec<u32>> {
        let find = |text: &str| self.tokens.iter().position(|(own, role)| *role == Role::Control && own == text);
        // In Harmony, `<|end|>` closes one message of a reply.
        let is_harmony = find("<|return|>").is_some() && find("<|call|>").is_some();
        let by_text = STOPS.into_iter().filter(|&text| !(is_harmony && text == "<|end|>")).map(find);
        let by_key = [self.named("eos")?, self.named("eot")?, self.named("eom")?];
        Ok(by_text.chain(by_key).flatten().map(|id| id as u32).collect())
    }

    /// `bos_token` and the like, which templates use as variables.
    pub(super) fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let mut named = BTreeMap::new();
        for (variable, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            named.extend(self.named(key)?.map(|id| (format!("{variable}_token"), self.tokens[id].0.to_string())));
        }
        Ok(named)
    }

    /// The usual template, and the one for chats with tools if the model has a separate one.
    pub(super) fn templates(&self) -> Result<[Option<Template>; 2]> {
        let [usual, for_tools] = ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"].map(|key| {
            let source = self.file.keys().text(key)?.filter(|source| !source.is_empty());
            source.map(|source| Template::compile(self.file.path(), source)).transpose()
        });
        Ok([usual?, for_tools?])
    }

    pub(super) fn build(&self) -> Result<Built> {
        let keys = self.file.keys();
        let flag =
            |name: &str, usual: bool| Ok::<_, Error>(keys.flag(&format!("tokenizer.ggml.{name}"))?.unwrap_or(usual));
        let (mut stages, mut whole_words) = (json!({"version": "1.0", "model": BPE::default()}), false);
        let mut normalizers = Vec::new();
        if self.model == "gpt2" {
            let byte_level =
                json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
            let patterns;
            (patterns, whole_words) = words(&keys)?;
            let splits: Vec<_> = patterns.iter().map(|pattern| split(pattern)).chain([byte_level.clone()]).collect();
            (stages["pre_tokenizer"], stages["decoder"]) =
                (json!({"type": "Sequence", "pretokenizers": splits}), byte_level);
        } else {
            let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
            let prefix = self.model == "llama" && flag("add_space_prefix", true)?;
            normalizers.extend(prefix.then(|| json!({"type": "Prepend", "prepend": " "})));
            normalizers.push(replace(" ", SPACE));
            let strip = json!({"type": "Strip", "content": " ", "start": usize::from(prefix), "stop": 0});
            let decoders = [replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip];
            stages["decoder"] = json!({"type": "Sequence", "decoders": decoders});
            stages["pre_tokenizer"] = (self.model == "gemma4").then(|| split(r"\n+")).into();
        }
        stages["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});

        // Gemma 4 needs its first token, which early files do not ask for.
        let adds_bos = flag("add_bos_token", self.model == "llama" || whole_words)? || self.model == "gemma4";
        let (bos, eos) = (self.named("bos")?.filter(|_| adds_bos), self.named("eos")?);
        let eos = if flag("add_eos_token", false)? { eos } else { None };
        stages["post_processor"] = self.adding(bos, eos);

        let (merges, scores) = match self.model {
            "llama" => (Vec::new(), Some(Scores::new(&self.file.numbers("tokenizer.ggml.scores", self.tokens.len())?))),
            _ => (self.merges()?, None),
        };
        let added = self.added_tokens()?;
        let inner = contained(|| {
            let ids = (0..).zip(&self.tokens).map(|(id, (text, _))| (text.to_string(), id));
            let bpe = BPE::builder().vocab_and_merges(ids.collect::<tokenizers::models::bpe::Vocab>(), merges);
            let mut inner: tokenizers::Tokenizer = stages.to_string().parse()?;
            inner.with_model(bpe.ignore_merges(whole_words).byte_fallback(self.model != "gpt2").build()?);
            inner.add_tokens(added)?;
            Ok(inner)
        });
        let inner =
            inner.map_err(|error| Error::damaged(self.file.path(), format!("its tokenizer is not valid: {error}")))?;
        Ok(Built { inner, scores, opening: bos.map(|id| self.tokens[id].0.to_string()) })
    }

    fn merges(&self) -> Result<Vec<(String, String)>> {
        const KEY: &str = "tokenizer.ggml.merges";
        let pair = |merge: &str| {
            let (at, _) = merge.match_indices(' ').find(|&(at, _)| at > 0)?;
            Some((merge[..at].to_owned(), merge[at + 1..].to_owned()))
        };
        let pairs = self.file.texts(KEY)?.iter().map(|merge| pair(merge)).collect::<Option<_>>();
        pairs.ok_or_else(|| self.file.keys().refuse(KEY, "each must be two tokens with a space between them"))
    }

    fn added_tokens(&self) -> Result<Vec<AddedToken>> {
        let name = self.file.keys().text("general.name")?.unwrap_or_default();
        let added = self.tokens.iter().filter(|(_, role)| *role != Role::Ordinary).map(|(text, role)| {
            let swallows = families::swallows_space(name, text);
            AddedToken::from(&**text, *role == Role::Control).normalized(false).rstrip(swallows)
        });
        Ok(added.collect())
    }

    /// The stage that puts these tokens around a text.
    fn adding(&self, bos: Option<usize>, eos: Option<usize>) -> Value {
        let token = |id: usize| json!({"SpecialToken": {"id": id.to_string(), "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let single: Vec<_> = bos.map(token).into_iter().chain([text]).chain(eos.map(token)).collect();
        let define =
            |id: usize| (id.to_string(), json!({"id": id.to_string(), "ids": [id], "tokens": [self.tokens[id].0]}));
        let defined: Value = bos.into_iter().chain(eos).map(define).collect();
        json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": defined})
    }
}

fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// The patterns that split a text into words, one after the other, and whether a word that is a token skips the merges.
/// Those that do also start a text with BOS unless a key says otherwise.
fn words(keys: &Fields) -> Result<(Vec<String>, bool)> {
    const KEY: &str = "tokenizer.ggml.pre";
    let (ending, lead) = (r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])", r"[^\r\n\p{L}\p{N}]?");
    let spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+";
    let plain = |letter: &str, digits: &str| {
        vec![format!(r"{ending}|{lead}[{letter}]+|\p{{N}}{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{spaces}")]
    };
    // llama.cpp knows the case of ASCII letters alone.
    let (upper, lower) = (r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]");
    let cased = |end: &str, digits: &str| {
        let word = format!("{lead}{upper}*{lower}+{end}|{lead}{upper}+{lower}*{end}");
        vec![format!(r"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}")]
    };
    let gpt2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+".to_owned();
    Ok(match keys.text(KEY)?.unwrap_or_default() {
        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => (plain(r"\p{L}", "{1,3}"), true),
        "smaug-bpe" | "dbrx" => (plain(r"\p{L}", "{1,3}"), false),
        "qwen2" | "deepseek-r1-qwen" => (plain(r"\p{L}", ""), false),
        "qwen35" => (plain(r"\p{L}\p{M}", ""), false),
        "gpt-4o" => (cased(&format!("{ending}?"), "{1,3}"), false),
        "tekken" | "pixtral" => (cased("", ""), true),
        "smollm" => (vec![r"\p{N}".to_owned(), gpt2], false),
        "gpt-2" => (vec![gpt2], false),
        _ => {
            let known = "llama-bpe, qwen2, qwen35, gpt-4o, tekken, smollm, smaug-bpe, dbrx and gpt-2";
            return Err(keys.refuse(KEY, format!("the supported pre-tokenizers are {known}")));
        }
    })
}
