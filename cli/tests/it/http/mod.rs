//! The HTTP server, as its clients see it.

mod agents;
mod combinations;
mod costs;
mod families;
mod fuzz;
mod generation;
mod histories;
mod messages;
mod metered;
mod operation;
mod published;
mod refusals;
pub mod scripted;
pub mod server;
mod vllm;
