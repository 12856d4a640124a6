//! A checkpoint's tokenizer, together with its chat templates.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::Value;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use super::contain::contained;
use super::gguf::{Built, Vocabulary};
use super::guard::{Prompt, SpecialTexts};
use super::scored::Scores;
use super::settings::Settings;
use super::template::Template;
use super::{Chat, Pieces, TOKENIZER_FILE, vocabulary};
use crate::json::read_text;
use crate::source::gguf;
use crate::{Error, Result};

/// Far beyond any real vocabulary.
const MAX_TOKEN_ID: u32 = 1 << 22;

const PLAIN_TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content or '' }}\n{% endfor %}\
                              {% if add_generation_prompt %}assistant:{% endif %}";

/// Turns text and chats into token ids, and back.
pub struct Tokenizer {
    /// `None` for a random model, where each byte of a text is a token.
    inner: Option<tokenizers::Tokenizer>,
    /// If they, and not the library's model, decide how a word is split.
    scores: Option<Scores>,
    /// The token that llama.cpp puts before a chat whose template leaves it out.
    opening: Option<String>,
    token_bytes: Vec<Box<[u8]>>,
    special_ids: HashSet<u32>,
    special_texts: SpecialTexts,
    named_tokens: BTreeMap<String, String>,
    template: Option<Template>,
    tool_template: Option<Template>,
}

impl Tokenizer {
    pub(crate) fn read(folder: &Path, chat_template: Option<&Path>) -> Result<Self> {
        let path = folder.join(TOKENIZER_FILE);
        let missing = "no such file; other forms of tokenizer are not supported, but transformers can save one as this";
        let text = read_text(&path)?.ok_or_else(|| Error::in_file(&path, missing))?;
        let invalid = |error| invalid(&path, error);
        let mut inner = parse(&text).map_err(invalid)?;

        let settings = Settings::read(folder)?;
        let mut known: HashSet<_> = inner.get_added_vocabulary().get_vocab().keys().cloned().collect();
        let lacking = settings.added_tokens.iter().filter(|token| known.insert(token.content.clone()));
        contained(|| inner.add_tokens(lacking.cloned())).map_err(invalid)?;
        let built = Built { inner, scores: None, opening: None };
        Self::new(&path, built, settings.named_tokens.clone(), templates(chat_template, || settings.templates())?)
    }

    pub(crate) fn of_gguf(file: &gguf::File, chat_template: Option<&Path>) -> Result<Self> {
        let own = Vocabulary::read(file)?;
        Self::new(file.path(), own.build()?, own.named_tokens()?, templates(chat_template, || own.templates())?)
    }

    fn new(
        path: &Path,
        Built { inner, scores, opening }: Built,
        named_tokens: BTreeMap<String, String>,
        [template, tool_template]: [Option<Template>; 2],
    ) -> Result<Self> {
        let invalid = |error| invalid(path, error);
        let last_id = inner.get_vocab(true).into_values().max().filter(|&id| id < MAX_TOKEN_ID);
        let last_id =
            last_id.ok_or_else(|| invalid(format!("it must have tokens, with ids below {MAX_TOKEN_ID}").into()))?;
        let is_named = |text: &String| named_tokens.values().any(|named| named == text);
        let added = inner.get_added_tokens_decoder().into_iter();
        let special = added.filter(|(_, token)| token.special || is_named(&token.content));
        let (special_ids, texts) = special.map(|(id, token)| (id, token.content)).unzip();
        Ok(Self {
            token_bytes: contained(|| Ok(vocabulary::of_tokenizer(&inner, last_id as usize + 1))).map_err(invalid)?,
            inner: Some(inner),
            scores,
            opening,
            special_ids,
            special_texts: SpecialTexts::new(texts),
            named_tokens,
            template,
            tool_template,
        })
    }

    pub(crate) fn of_bytes(size: usize, chat_template: Option<&Path>) -> Result<Self> {
        let plain = || Template::compile(Path::new("the plain template"), PLAIN_TEMPLATE);
        Ok(Self {
            inner: None,
            scores: None,
            opening: None,
            token_bytes: vocabulary::of_bytes(size),
            special_ids: HashSet::new(),
            special_texts: SpecialTexts::default(),
            named_tokens: BTreeMap::new(),
            template: Some(chat_template.map_or_else(plain, given_template)?),
            tool_template: None,
        })
    }

    /// The ids of a plain text, in which special tokens count as such. `add_special_tokens` adds BOS and the like.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        match &self.inner {
            Some(inner) if self.scores.is_some() => contained(|| {
                let [before, after] = if add_special_tokens { added_around(inner)? } else { Default::default() };
                Ok([before, self.encode_by_stages(inner, text, None)?, after].concat())
            })
            .map_err(failed),
            Some(inner) => {
                contained(|| Ok(inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec())).map_err(failed)
            }
            None => Ok(text.bytes().map(u32::from).collect()),
        }
    }

    /// The text of `ids`. An id that the tokenizer does not have adds nothing.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        let kept = ids.iter().copied().filter(|&id| !(skip_special && self.is_special(id)));
        let Some(inner) = &self.inner else {
            let bytes: Vec<u8> = kept.flat_map(|id| self.token_bytes(id)).copied().collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        contained(|| inner.decode(&kept.collect::<Vec<_>>(), false)).map_err(failed)
    }

    /// The ids of a chat's prompt. Only the template makes special tokens: in a message, their text stays text.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let Prompt { text, guard } = self.special_texts.render(chat, |chat| self.render_chat(chat))?;
        self.encode_prompt(&text, guard)
    }

    /// The ids that [`encode`](Self::encode) gives, in little memory however long the text is.
    pub fn encode_in_pieces(&self, text: String, add_special_tokens: bool) -> Result<Pieces<'_>> {
        let added = match self.inner.as_ref().filter(|_| add_special_tokens) {
            Some(inner) => contained(|| added_around(inner)).map_err(failed)?,
            None => Default::default(),
        };
        Ok(Pieces::new(self, Prompt { text, guard: None }, added))
    }

    /// The ids that [`encode_chat`](Self::encode_chat) gives, in little memory however long the chat is.
    pub fn encode_chat_in_pieces(&self, chat: &Chat) -> Result<Pieces<'_>> {
        Ok(Pieces::new(self, self.special_texts.render(chat, |chat| self.render_chat(chat))?, Default::default()))
    }

    pub(super) fn encode_prompt(&self, text: &str, guard: Option<char>) -> Result<Vec<u32>> {
        match (&self.inner, guard) {
            (Some(inner), Some(_)) => contained(|| self.encode_by_stages(inner, text, guard)).map_err(failed),
            _ => self.encode(text, false),
        }
    }

    /// The library's own stages, with the guards dropped once it has looked for added tokens.
    fn encode_by_stages(
        &self,
        inner: &tokenizers::Tokenizer,
        text: &str,
        guard: Option<char>,
    ) -> tokenizers::Result<Vec<u32>> {
        let mut pieces = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        guard.map_or(Ok(()), |guard| pieces.normalize(|piece| piece.replace(guard, "")))?;
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| match &self.scores {
            Some(scores) => Ok(scores.tokenize(inner.get_model(), word.get())),
            None => inner.get_model().tokenize(word.get()),
        })?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// The text of a chat's prompt, to show. Its ids come from [`encode_chat`](Self::encode_chat).
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let has_tools = chat.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        let template = self.tool_template.as_ref().filter(|_| has_tools).or(self.template.as_ref());
        let none = "this model has no chat template; give one with --chat-template, or send plain text \
                    (--raw, /v1/completions)";
        let text = template.ok_or_else(|| Error::Prompt(none.to_owned()))?.render(chat, &self.named_tokens)?;
        Ok(match &self.opening {
            Some(opening) if !text.starts_with(opening) => format!("{opening}{text}"),
            _ => text,
        })
    }

    /// The Jinja source of the chat template: the one for tools, if the model has two.
    pub fn template_source(&self) -> Option<&str> {
        self.tool_template.as_ref().or(self.template.as_ref()).map(Template::source)
    }

    /// What the token adds to a text, which may be part of a character. Empty for an id that the tokenizer lacks.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.token_bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    /// Whether this is a control token, which replies leave out.
    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }

    /// The texts of `bos_token` and the like, by those names.
    pub fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named_tokens
    }

    /// The `eos_token` of `tokenizer_config.json`, which is where some fine-tunes alone name their end of turn.
    pub fn eos_token_id(&self) -> Option<u32> {
        self.token_id(self.named_tokens.get("eos_token")?)
    }

    /// The id of the token that is spelled `text` in the vocabulary.
    pub fn token_id(&self, text: &str) -> Option<u32> {
        match (&self.inner, text.as_bytes()) {
            (Some(inner), _) => inner.token_to_id(text),
            (None, &[byte]) => Some(byte.into()),
            (None, _) => None,
        }
    }
}

fn parse(text: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    // The library would panic over bad JSON in some sections, and over a token that is added but not defined.
    serde_json::from_str::<serde::de::IgnoredAny>(text)?;
    let mut inner: tokenizers::Tokenizer = contained(|| text.parse())?;
    check_added_tokens(&serde_json::to_value(inner.get_post_processor())?)?;
    // Both are left over from training in many files, and would silently change prompts.
    inner.with_padding(None).with_truncation(None)?;
    Ok(inner)
}

fn check_added_tokens(processor: &Value) -> tokenizers::Result<()> {
    let items = |key| processor[key].as_array().into_iter().flatten();
    let mut added = items("single").filter_map(|piece| piece["SpecialToken"]["id"].as_str());
    match added.find(|&token| processor["special_tokens"][token].is_null()) {
        Some(token) => Err(format!("its `post_processor` adds {token:?} without defining it").into()),
        None => items("processors").try_for_each(check_added_tokens),
    }
}

fn invalid(path: &Path, error: tokenizers::Error) -> Error {
    Error::damaged(path, format!("this is not a valid tokenizer: {error}"))
}

/// The template in the `given` file, or else the model's `own`.
fn templates(
    given: Option<&Path>,
    own: impl FnOnce() -> Result<[Option<Template>; 2]>,
) -> Result<[Option<Template>; 2]> {
    given.map_or_else(own, |path| Ok([Some(given_template(path)?), None]))
}

fn given_template(path: &Path) -> Result<Template> {
    Template::read(path)?.ok_or_else(|| Error::in_file(path, "no such file; --chat-template takes a Jinja file"))
}

/// The ids that the tokenizer puts before a text, and after it.
fn added_around(inner: &tokenizers::Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    let text = Encoding::from_tokens(vec![Token::new(MAX_TOKEN_ID, "a".into(), (0, 1))], 0);
    let whole = inner.post_process(text, None, true)?;
    let mut sides = whole.get_ids().split(|&id| id == MAX_TOKEN_ID);
    Ok([sides.next(), sides.next()].map(|side| side.unwrap_or_default().to_vec()))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Prompt(format!("the tokenizer failed: {error}"))
}
