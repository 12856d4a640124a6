//! The HTTP server, as its clients see it.

mod agents;
mod generation;
mod operation;
mod refusals;
mod scripted;
pub mod server;
