//! The sampling flags of `run`, `chat` and `bench`.

use warpline_engine::SamplingParams;

use crate::values::{positive, share, within};

/// How tokens are drawn.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// From 0, always the likeliest token, to 2 [default: 0.6 in chat, otherwise 0]
    #[arg(long, value_name = "T", value_parser = |text: &str| within(text, 0.0, 2.0), allow_negative_numbers = true)]
    pub temperature: Option<f32>,
    /// Draw from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = share)]
    pub top_p: Option<f64>,
    /// Draw from this many of the likeliest tokens
    #[arg(long, value_name = "K", value_parser = positive)]
    pub top_k: Option<usize>,
    /// Leave out tokens less than this share as likely as the likeliest
    #[arg(long, value_name = "P", value_parser = |text: &str| within(text, 0.0, 1.0))]
    pub min_p: Option<f32>,
    /// Make the draws repeatable
    #[arg(long)]
    pub seed: Option<u64>,
}

impl SamplingFlags {
    /// The parameters that the flags give, with `temperature` where they name none.
    pub fn params(&self, temperature: f32) -> SamplingParams {
        let default = SamplingParams::default();
        SamplingParams {
            temperature: self.temperature.unwrap_or(temperature),
            top_p: self.top_p.map_or(default.top_p, |top_p| top_p as f32),
            top_k: self.top_k.map(|top_k| top_k as u32),
            min_p: self.min_p.unwrap_or(default.min_p),
            seed: self.seed,
            ..default
        }
    }
}
