//! HTTP itself: sockets, bodies, and what applies to every request.

pub(crate) mod body;
pub(crate) mod listener;
pub(crate) mod middleware;
