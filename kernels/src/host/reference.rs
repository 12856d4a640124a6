//! The arithmetic that kernels are checked against: one thread, dequantized weights, and each definition as it is
//! written, in f64. It shares no formula with the CPU backend.

use std::f64::consts::PI;

use super::arithmetic::{Arithmetic, Draw, Query};
use super::recurrence::Recurrence;
use super::rows::{Rope, Rows};
use crate::numerics::{gumbel, noise_key};
use crate::quantize::Settled;
use crate::{Activation, Blocks, DELTA_TAPS, Picked, Sampling, Weights};

#[derive(Default)]
pub struct Obvious;

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

impl Arithmetic for Obvious {
    type Weights = Rows;

    fn load(weights: &Weights, fp4: bool) -> Rows {
        let (settled, mut out) = (weights.settle(), Rows::new(weights.columns()));
        for row in 0..weights.rows() {
            match &settled {
                Settled::Dense(dense) => out.values.extend(&dense.whole_row(row)[dense.columns.clone()]),
                Settled::Quantized(codes) => {
                    out.values.extend((0..out.width).map(|column| codes.value(row, column, fp4)))
                }
            }
        }
        out
    }

    fn load_blocks(blocks: &Blocks) -> Rows {
        Rows { width: blocks.columns(), values: blocks.widen() }
    }

    fn bytes(weights: &Rows) -> usize {
        size_of_val(&weights.values[..])
    }

    fn row(weights: &Rows, row: usize, out: &mut [f32]) {
        out.copy_from_slice(weights.row(row));
    }

    fn multiply(&mut self, weights: &Rows, rows: usize, input: &Rows) -> Rows {
        let values = input.iter().flat_map(|x| weights.iter().map(|row| dot(row, x) as f32)).collect();
        Rows { width: rows, values }
    }

    fn gate(&mut self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        for (gate, &up) in gate.iter_mut().zip(up) {
            let (x, mut up) = (f64::from(*gate), f64::from(up));
            let activated = match activation {
                Activation::Silu => x / (1.0 + (-x).exp()),
                Activation::GeluTanh => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
                Activation::Clamped(thousandths) => {
                    let limit = f64::from(thousandths) / 1000.0;
                    up = 1.0 + up.max(-limit).min(limit);
                    x.min(limit) / (1.0 + (-1.702 * x.min(limit)).exp())
                }
            };
            *gate = (activated * up) as f32;
        }
    }

    fn normalize(row: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
        let rms = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
        for (i, value) in row.iter_mut().enumerate() {
            *value = (f64::from(*value) / rms * weights.map_or(1.0, |weights| weights[i].into())) as f32;
        }
    }

    fn rotate(rope: &Rope, heads: [&mut [f32]; 2], size: usize, position: usize) {
        let pairs = rope.frequencies.len();
        for head in heads.into_iter().flat_map(|all| all.chunks_mut(size)) {
            for (i, frequency) in rope.frequencies.iter().enumerate() {
                // A pair is a point of the plane.
                let (x, y) = (f64::from(head[i]), f64::from(head[i + pairs]));
                let length = x.hypot(y) * f64::from(rope.magnitude);
                let angle = y.atan2(x) + f64::from(position as f32 * frequency);
                (head[i], head[i + pairs]) = ((length * angle.cos()) as f32, (length * angle.sin()) as f32);
            }
        }
    }

    fn pick(Draw { logits, pick, history, position, mask }: Draw) -> Picked {
        let (sampling, history) = (&*pick.sampling, history.collect::<Vec<u32>>());
        let allowed = |token: usize| {
            mask.is_none_or(|mask| mask.get(token / 32).is_some_and(|word| word & (1 << (token % 32)) != 0))
        };
        let mut scores: Vec<f64> =
            (0..).zip(logits).map(|(token, &logit)| penalized(logit, token, &history, sampling)).collect();
        sampling.bias.iter().for_each(|&(token, bias)| scores[token as usize] += f64::from(bias));
        let mut candidates = ranked(scores);
        candidates.retain(|&(token, score)| allowed(token as usize) && score > f64::NEG_INFINITY);
        let token = drawn(&candidates, sampling, position);
        let Some(alternatives) = sampling.logprobs else { return Picked { token, logprob: None, top: Vec::new() } };

        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let logprob = |token: u32| (f64::from(logits[token as usize]) - log_total) as f32;
        let best = ranked(logits.iter().map(|&logit| logit.into()).collect()).into_iter().take(alternatives);
        let top = best.map(|(token, _)| (token, logprob(token))).collect();
        Picked { token, logprob: pick.target.or(token).map(logprob), top }
    }

    fn attend(&mut self, queries: &mut (dyn Iterator<Item = Query> + Send)) {
        for Query { cache, place, kv_head, visible, heads, sinks, out } in queries {
            let size = cache.heads().size;
            let mut cached = vec![0.0; size];
            for (head, (query, out)) in heads.chunks(size).zip(out.chunks_mut(size)).enumerate() {
                let mut scores = Vec::new();
                for position in visible.clone() {
                    cache.key(place, position, kv_head, &mut cached);
                    scores.push(dot(query, &cached) / (size as f64).sqrt());
                }
                scores.extend(sinks.get(head).map(|&sink| f64::from(sink)));
                let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
                let mut sums = vec![0.0; size];
                for (position, score) in visible.clone().zip(scores) {
                    cache.value(place, position, kv_head, &mut cached);
                    let weight = (score - largest).exp() / total;
                    sums.iter_mut().zip(&cached).for_each(|(sum, &value)| *sum += weight * f64::from(value));
                }
                out.iter_mut().zip(sums).for_each(|(to, sum)| *to = sum as f32);
            }
        }
    }

    fn recur(&mut self, heads: &mut (dyn Iterator<Item = Recurrence> + Send)) {
        for Recurrence { layer, head, rows, matrix, inputs, out } in heads {
            let size = layer.heads.size;
            for (row, out) in rows.zip(out.chunks_mut(size)) {
                let mut mixed = Vec::new();
                for (channel, past) in layer.channels(head).zip(&mut *inputs) {
                    let window = [&past[..], &[layer.projected.row(row)[channel]]].concat();
                    past.copy_from_slice(&window[1..]);
                    let sum = dot(&window, &layer.taps[channel * DELTA_TAPS..][..DELTA_TAPS]);
                    mixed.push(sum / (1.0 + (-sum).exp()));
                }
                let unit = |x: &[f64]| {
                    let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
                    x.iter().map(|x| x / length).collect::<Vec<_>>()
                };
                let (query, key) = (unit(&mixed[..size]), unit(&mixed[size..2 * size]));
                let [rate, a, b] = layer.gates(row, head).map(f64::from);
                let (decay, beta) = ((1.0 + a.exp()).powf(-rate), 1.0 / (1.0 + (-b).exp()));
                for column in 0..size {
                    let mut state: Vec<f64> = (0..size).map(|i| decay * f64::from(matrix[i * size + column])).collect();
                    let along = |state: &[f64], x: &[f64]| state.iter().zip(x).map(|(s, x)| s * x).sum::<f64>();
                    let update = beta * (mixed[2 * size + column] - along(&state, &key));
                    for i in 0..size {
                        state[i] += key[i] * update;
                        matrix[i * size + column] = state[i] as f32;
                    }
                    out[column] = (along(&state, &query) / (size as f64).sqrt()) as f32;
                }
                Self::normalize(out, Some(&layer.norm.weights), layer.norm.epsilon);
                let mut z = layer.z(row, head).to_vec();
                Obvious.gate(Activation::Silu, &mut z, out);
                out.copy_from_slice(&z);
            }
        }
    }

    fn read_all(&mut self, values: &[u64]) {
        std::hint::black_box(values.iter().fold(0, |all, value| all ^ value));
    }
}

fn penalized(logit: f32, token: u32, history: &[u32], sampling: &Sampling) -> f64 {
    let mut score = f64::from(logit);
    if !history.contains(&token) {
        return score;
    }
    score *= f64::from(sampling.repetition_penalty).powi(if score > 0.0 { -1 } else { 1 });
    match history.iter().skip(sampling.prompt_tokens).filter(|&&earlier| earlier == token).count() {
        0 => score,
        times => score - f64::from(sampling.presence_penalty) - times as f64 * f64::from(sampling.frequency_penalty),
    }
}

/// Tokens with their scores, best first, and among equals lowest first.
fn ranked(scores: Vec<f64>) -> Vec<(u32, f64)> {
    let mut tokens: Vec<(u32, f64)> = (0..).zip(scores).filter(|(_, score)| !score.is_nan()).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens
}

fn drawn(ranked: &[(u32, f64)], sampling: &Sampling, position: usize) -> Option<u32> {
    let &(best, largest) = ranked.first()?;
    if sampling.temperature == 0.0 || largest.is_infinite() {
        return Some(best);
    }
    let weight = |&(_, score): &(u32, f64)| ((score - largest) / f64::from(sampling.temperature)).exp();
    let with_ties = |count: usize| &ranked[..ranked.partition_point(|token| token.1 >= ranked[count.max(1) - 1].1)];
    let kept = with_ties(ranked.iter().filter(|token| weight(token) >= sampling.min_p.into()).count());
    let kept = with_ties(sampling.top_k.map_or(kept.len(), |top_k| kept.len().min(top_k as usize)));
    let wanted = f64::from(sampling.top_p) * kept.iter().map(weight).sum::<f64>();
    let mass_above = kept.iter().scan(0.0, |mass, token| Some(std::mem::replace(mass, *mass + weight(token))));
    let kept = with_ties(mass_above.filter(|&mass| mass < wanted).count());
    let noisy =
        |token: &(u32, f64)| weight(token).ln() + f64::from(gumbel(noise_key(sampling.seed, position), token.0));
    kept.iter().max_by(|a, b| noisy(a).total_cmp(&noisy(b))).map(|token| token.0)
}
