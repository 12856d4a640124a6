//! Tests of the real `warpline` binary.

mod batch;
mod bench;
mod chat;
mod commands;
mod gpu_libraries;
mod http;
mod hub;
mod run;
mod score;
mod selftest;
mod support;
mod tensor_parallel;
