//! What commit c30581a released, used as an outside program or script could use it.
//!
//! **These files are never edited.** A change that breaks one breaks somebody's program: add beside the old item
//! instead. They pin what works, not what is refused, and look only for presence in lists that may grow.
//!
//! A module for each crate pins its public items, in `const _` blocks that need only compile, and then runs them.
//! [`commands`], [`environment`] and [`http`] do the same for the binary. Nothing here needs a GPU or a network.

#[macro_use]
mod pins;

mod backend;
mod benches;
mod commands;
mod engine;
mod environment;
mod http;
mod kernels;
mod models;
mod scheduler;
mod server;
mod support;
