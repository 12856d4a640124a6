//! The checkpoints that an engine loads: the model, and any that drafts for it.

use warpline_models::{DraftSource, Model, Progress, Tokenizer};

use crate::{DraftWith, Error, Extras, Result};

/// Models of one family pad their tables differently, by up to this many rows.
const MOST_PADDING: usize = 512;

pub(crate) struct Models {
    pub main: Model,
    pub draft: Option<Model>,
    pub extras: Extras,
}

impl Models {
    /// Opens the draft model, and refuses extras that do not suit `main`.
    pub fn new(main: Model, extras: &Extras, progress: &dyn Progress) -> Result<Self> {
        let refuse = |why: &str| Err(Error::Config(why.to_owned()));
        let draft = match &extras.draft_with {
            Some(DraftWith::Model(name)) => Some(Model::open(name, progress)?),
            Some(DraftWith::Mtp) if !main.has_mtp() => {
                return refuse(
                    "--speculate mtp: this checkpoint has no MTP layer\n  try --speculate ngram, or a --draft-model",
                );
            }
            _ => None,
        };
        if draft.as_ref().is_some_and(Model::is_recurrent) {
            return refuse("a --draft-model with recurrent layers is not supported\n  try --speculate mtp, or ngram");
        }
        if extras.quant_head.is_some() && !main.has_plain_head() {
            return refuse("--quant-head would round a head that is already quantized\n  leave it out");
        }
        Ok(Self { main, draft, extras: extras.clone() })
    }

    /// Refuses a draft model whose ids mean other tokens. Rows of padding after the last token do not count.
    pub fn check_vocabulary(&self, tokenizer: &Tokenizer) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        let (own, sizes) = (draft.tokenizer(None)?, [draft.vocabulary(), self.main.vocabulary()]);
        let differs = |&id: &u32| {
            own.token_bytes(id) != tokenizer.token_bytes(id) && !(own.is_special(id) && tokenizer.is_special(id))
        };
        let why = match (0..sizes[0].min(sizes[1]) as u32).find(differs) {
            Some(id) => {
                let [its, ours] = [&own, tokenizer].map(|tokenizer| String::from_utf8_lossy(tokenizer.token_bytes(id)));
                format!("token {id} is {its:?} there and {ours:?} in the model")
            }
            None if sizes[0] > sizes[1] || sizes[1] - sizes[0] > MOST_PADDING => {
                format!("it has {} tokens, and the model {}", sizes[0], sizes[1])
            }
            None => return Ok(()),
        };
        Err(Error::Config(format!(
            "the --draft-model has another vocabulary: {why}\n  take a smaller model of the same family"
        )))
    }

    pub fn draft_source(&self) -> Option<DraftSource<'_>> {
        self.extras
            .draft_with
            .as_ref()
            .map(|_| self.draft.as_ref().map_or(DraftSource::Mtp(&self.main), DraftSource::Model))
    }

    /// See [`Model::identity`].
    pub fn identity(&self) -> String {
        [&self.main].into_iter().chain(&self.draft).map(Model::identity).collect()
    }
}
