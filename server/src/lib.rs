//! An OpenAI-style HTTP server over the warpline engine.
