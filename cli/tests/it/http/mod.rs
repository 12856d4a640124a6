//! The HTTP server, as its clients see it.

mod agents;
mod costs;
mod fuzz;
mod generation;
mod metered;
mod operation;
mod refusals;
mod scripted;
pub mod server;
