//! How a model is named on the hub.

/// `owner/name@revision`.
pub(super) struct ModelId<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
}

impl<'a> ModelId<'a> {
    pub fn parse(model: &'a str) -> Option<Self> {
        let (repository, revision) = model.split_once('@').unwrap_or((model, "main"));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let (owner, name) = repository.split_once('/')?;
        [owner, name].into_iter().chain(revision.split('/')).all(is_name).then_some(Self { repository, revision })
    }

    /// What the cache calls the repository.
    pub fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}
