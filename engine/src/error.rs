//! Why a model did not load or a request was refused.

/// The result of an engine call.
pub type Result<T> = std::result::Result<T, Error>;

/// A refusal or a failure. Every message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A field of a request or a grammar is at fault.
    #[error("{message}")]
    Invalid {
        /// The field, by its name in OpenAI's API.
        param: &'static str,
        /// What is wrong with it.
        message: String,
    },
    /// The prompt and the reply do not fit the context.
    #[error(
        "the model's maximum context length is {max_model_len} tokens, but the prompt has {prompt_tokens} and the \
         reply needs {reply_tokens}: shorten the prompt or lower max_tokens"
    )]
    ContextLength {
        /// The prompt's length.
        prompt_tokens: usize,
        /// `max_tokens`, or the least that a reply without that limit needs.
        reply_tokens: usize,
        /// The context's length.
        max_model_len: usize,
    },
    /// [`Config::max_queue`](crate::Config::max_queue) requests are already waiting.
    #[error("the queue of waiting requests is full: try again shortly")]
    QueueFull,
    /// The [`Config`](crate::Config) cannot work with this model on this machine.
    #[error("{0}")]
    Config(String),
    /// The checkpoint cannot be found or read.
    #[error(transparent)]
    Model(#[from] warpline_models::Error),
    /// The device is missing, full or at fault.
    #[error(transparent)]
    Device(#[from] warpline_kernels::Error),
    /// A rank or the step loop was lost. The engine serves nothing more.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { param, message: message.into() }
    }
}
