//! The warpline inference engine.
