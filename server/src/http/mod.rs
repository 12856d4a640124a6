//! HTTP itself: sockets and bodies.

pub(crate) mod body;
pub(crate) mod listener;
