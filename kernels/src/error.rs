//! What can go wrong on a device.

/// The result of a backend call.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of a backend. Every message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no driver or no card: the one case in which falling back to the CPU is reasonable.
    #[error("{0}")]
    NoGpu(String),
    /// A card is there, but a library that it needs is not.
    #[error("{0}")]
    MissingLibrary(String),
    /// The card, a shape or a format is outside what the kernels handle.
    #[error("{0}")]
    Unsupported(String),
    /// An allocation failed.
    #[error("out of memory: {:.2} GiB more are needed and {:.2} GiB are free", gib(*.needed_bytes), gib(*.free_bytes))]
    OutOfMemory { needed_bytes: usize, free_bytes: usize },
    /// The driver, the compiler or a collective failed. The backend cannot be used afterwards.
    #[error("{0}")]
    Fault(String),
}

fn gib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
