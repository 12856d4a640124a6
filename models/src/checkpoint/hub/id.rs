//! How a model is named on the hub.

/// `owner/name:TYPE@revision`, with the last two in either order or left out.
pub(super) struct ModelId<'a> {
    pub repository: &'a str,
    pub revision: &'a str,
    /// The type of a GGUF file.
    pub kind: Option<&'a str>,
}

impl<'a> ModelId<'a> {
    pub fn parse(model: &'a str) -> Option<Self> {
        let after = |mark, other| model.split_once(mark).and_then(|(_, rest)| rest.split(other).next());
        let repository =
            model.split(['@', ':']).next().filter(|_| ["@", ":"].iter().all(|mark| model.matches(mark).count() < 2))?;
        let (revision, kind) = (after('@', ':').unwrap_or("main"), after(':', '@'));
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let (owner, name) = repository.split_once('/')?;
        [owner, name].into_iter().chain(revision.split('/')).chain(kind).all(is_name).then_some(Self {
            repository,
            revision,
            kind,
        })
    }

    /// What the cache calls the repository.
    pub fn folder_name(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}
