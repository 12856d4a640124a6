//! Gated DeltaNet through chunks, short runs and mixes of them, with states that are saved and taken up again,
//! and tokens that wait in their logs.

use std::fmt;

use super::{Block, noise, norm_weights};
use crate::inspect::Inspect;
use crate::numerics::hash;
use crate::{DELTA_TAPS, Delta, Heads, Limits, Result, Sequence, StateRun, Token, Work};

const SLOTS: usize = 12;
const TOKENS: usize = 400;

pub struct Case(Heads);

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "DeltaNet {}/{}x{}", self.0.query, self.0.kv, self.0.size)
    }
}

/// With `real_shapes`, also the heads of Qwen3.8-27B.
pub fn cases(real_shapes: bool) -> Vec<Case> {
    let heads = [(2, 2), (10, 2), (48, 16)].into_iter().take(2 + usize::from(real_shapes));
    heads.map(|(query, kv)| Case(Heads { query, kv, size: 128 })).collect()
}

/// Which inputs a run has, its positions, the slots that it goes from and to, and the states that it saves.
type Run = (u64, std::ops::Range<usize>, Option<u32>, u32, &'static [(usize, u32)]);

/// Slots 0 and 1 see the same inputs, cut up differently; 5, 6 and 7 go on from what was saved of them.
const STEPS: [&[Run]; 6] = [
    &[(0, 0..201, None, 0, &[(48, 8), (144, 9), (201, 10)]), (0, 0..2, None, 1, &[]), (1, 0..9, None, 2, &[(1, 11)])],
    &[(0, 201..202, Some(0), 0, &[])],
    &[(0, 2..66, Some(1), 1, &[(3, 4)]), (0, 48..53, Some(8), 5, &[(50, 3)]), (0, 144..177, Some(9), 6, &[])],
    &[(0, 66..67, Some(1), 1, &[(67, 8)]), (0, 201..202, Some(10), 7, &[]), (1, 1..2, Some(11), 2, &[])],
    &[(0, 50..70, Some(3), 5, &[]), (0, 3..11, Some(4), 6, &[]), (0, 67..68, Some(8), 7, &[])],
    &[(2, 0..1, None, 0, &[]), (0, 70..71, Some(5), 5, &[]), (0, 11..12, Some(6), 6, &[])],
];

/// Then slot 5 verifies drafts and slot 6 puts off its writes. With each run come the tokens that it redoes and logs.
/// Slot 0 saw the same tokens with no log.
const LOGGING_STEPS: [&[(Run, usize, usize)]; 6] = [
    &[((0, 71..79, Some(5), 5, &[(74, 7)]), 0, 7), ((0, 12..13, Some(6), 6, &[]), 0, 1)],
    &[((0, 79..83, Some(5), 5, &[]), 7, 3), ((0, 13..14, Some(6), 6, &[(14, 4)]), 1, 1)],
    &[((0, 81..83, Some(5), 5, &[]), 1, 1), ((0, 14..15, Some(6), 6, &[]), 2, 1), ((0, 74..82, Some(7), 8, &[]), 0, 0)],
    &[((0, 82..83, Some(5), 5, &[]), 0, 1), ((0, 15..16, Some(6), 6, &[]), 3, 0), ((0, 14..17, Some(4), 9, &[]), 0, 0)],
    &[((0, 83..84, Some(5), 5, &[]), 1, 0), ((0, 16..17, Some(6), 6, &[]), 0, 0), ((0, 82..84, Some(8), 8, &[]), 0, 0)],
    &[((0, 84..90, Some(5), 5, &[]), 0, 0)],
];

impl Case {
    pub fn run<B: Inspect>(&self, backend: &mut B) -> Result<Vec<Block>> {
        let heads = self.0;
        let (width, channels) = (heads.query * heads.size, heads.qkv_width());
        let attention = Heads { query: 1, kv: 1, size: 64 };
        let limits = Limits {
            tokens: TOKENS,
            sequences: 4,
            picks: 4,
            context_tokens: TOKENS,
            vocabulary: 1,
            heads: attention,
            drafts: false,
        };
        let mut step = backend.new_grouped_step(&limits, &[], true)?;
        let mut states = backend.new_sums(SLOTS, backend.state_width(heads))?;
        // Heads remember from a token or two to hundreds.
        let rates = (0..heads.query).map(|head| [0.005, 0.7, 0.05][head % 3]);
        let decays = backend.load_sums(&rates.chain(noise(1, heads.query, 0.5)).collect::<Vec<_>>())?;
        let taps = backend.load_sums(&noise(2, DELTA_TAPS * channels, 0.5))?;
        let norm = backend.load_norm(&norm_weights(3, heads.size), 1e-6)?;
        let mut projected = backend.new_buffer(TOKENS, channels + width)?;
        let (mut gates, mut out) = (backend.new_sums(TOKENS, 2 * heads.query)?, backend.new_buffer(TOKENS, width)?);

        let mut blocks = Vec::new();
        let plain = STEPS.map(|runs| runs.iter().map(|run| (run.clone(), 0, 0)).collect());
        for runs in plain.into_iter().chain(LOGGING_STEPS.map(<[_]>::to_vec)) {
            let (mut work, mut tokens) = (Work::default(), Vec::new());
            for ((input, positions, from, to, saves), redone, logged) in runs {
                let (start, known) = (positions.start, vec![Token::Known(0); positions.len()]);
                work.batch.sequences.push(Sequence { start, tokens: known, pages: vec![0; TOKENS], picks: Vec::new() });
                work.states.push(StateRun { from, to, saves: saves.to_vec(), redone, logged });
                tokens.extend(positions.map(|position| (input, position)));
            }
            let rows = |salt: u64, width: usize| {
                let row = |&(input, position): &(u64, usize)| noise(hash(input + salt, position as u64), width, 1.1);
                tokens.iter().flat_map(row).collect::<Vec<_>>()
            };
            backend.write_buffer(&mut projected, &rows(10, channels + width))?;
            backend.write_sums(&mut gates, &rows(20, 2 * heads.query))?;
            backend.write_buffer(&mut out, &vec![f32::NAN; tokens.len() * width])?;
            backend.load_work(&mut step, &work)?;
            backend.delta(
                &step,
                &projected,
                &gates,
                Delta::new(heads, &taps, &decays, &norm),
                &mut states,
                &mut out,
            )?;
            for ((input, position), row) in tokens.iter().zip(backend.read_buffer(&out)?.chunks(width)) {
                blocks.push(Block {
                    label: format!("input {input} at position {position}"),
                    width,
                    values: row.to_vec(),
                });
            }
        }
        Ok(blocks)
    }
}
