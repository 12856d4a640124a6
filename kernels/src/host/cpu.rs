//! The arithmetic of the CPU backend: threads and SIMD, summing in an order that no batch changes.

use std::borrow::Cow;

use super::arithmetic::{Arithmetic, Draw, Query};
use super::packed::{Number, Packed};
use super::product::{BLOCK_ROWS, Product, Row, TILE_TOKENS};
use super::recurrence::Recurrence;
use super::rows::{Rope, Rows};
use super::simd::{Isa, Kernel, LANES, STRANDS, dispatch, exp, total};
use crate::{Activation, Blocks, DELTA_TAPS, KvDtype, PAGE_TOKENS, Picked, Pool, Weights};

/// The inputs that one pass over a matrix multiplies; they should stay in the L2 cache.
const INPUT_BYTES_PER_PASS: usize = 640 << 10;
/// Unless they are fewer than this: unpacking the matrix again costs more.
const LEAST_PASS_TOKENS: usize = 96;
/// Each piece of a block unpacks it again.
const LEAST_PIECE_TOKENS: usize = 18;
const GATE_TASK_VALUES: usize = 4096;

pub struct Threaded {
    pool: Pool,
}

impl Threaded {
    pub fn new(threads: usize) -> Self {
        Self { pool: Pool::new(threads) }
    }
}

impl Arithmetic for Threaded {
    type Weights = Packed;

    fn load(weights: &Weights, fp4: bool) -> Packed {
        Packed::new(weights, fp4)
    }

    fn load_blocks(blocks: &Blocks) -> Packed {
        Packed::from_blocks(blocks)
    }

    fn bytes(weights: &Packed) -> usize {
        weights.bytes()
    }

    fn row(weights: &Packed, row: usize, out: &mut [f32]) {
        let mut stored = vec![0.0; weights.stride];
        dispatch(Row { matrix: weights, row, out: &mut stored });
        for (index, value) in stored.into_iter().enumerate() {
            if let Some(to) = out.get_mut(weights.order.as_ref().map_or(index, |order| order[index] as usize)) {
                *to = value;
            }
        }
    }

    fn multiply(&mut self, matrix: &Packed, rows: usize, input: &Rows) -> Rows {
        let mut inputs = Cow::Borrowed(&input.values[..]);
        if matrix.order.is_some() || matrix.stride != input.width {
            let source = |column: usize| matrix.order.as_ref().map_or(column, |order| order[column] as usize);
            let arranged =
                |row| (0..matrix.stride).map(move |column| *<[f32]>::get(row, source(column)).unwrap_or(&0.0));
            inputs = input.iter().flat_map(arranged).collect();
        }
        let pass_tokens =
            (INPUT_BYTES_PER_PASS / (4 * matrix.stride)).max(LEAST_PASS_TOKENS).next_multiple_of(TILE_TOKENS);
        let mut out = Rows { width: rows, values: vec![0.0; rows * input.count()] };
        let (blocks, threads) = (rows.div_ceil(BLOCK_ROWS), self.pool.threads());
        for (inputs, out) in inputs.chunks(pass_tokens * matrix.stride).zip(out.values.chunks_mut(pass_tokens * rows)) {
            let (mut first, mut rests) = (0, out.chunks_mut(rows).collect::<Vec<_>>());
            // Each task is a share of what is left. Memory streams best in long runs, and short ones even out the end.
            let tokens = rests.len();
            let shares = threads * if tokens > TILE_TOKENS { 2 } else { 1 };
            let tasks = std::iter::from_fn(|| {
                let count = (((rows - first).div_ceil(BLOCK_ROWS) / shares).max(1) * BLOCK_ROWS).min(rows - first);
                let out = rests.iter_mut().filter_map(|rest| rest.split_off_mut(..count)).collect();
                first += count;
                (count > 0).then(|| Product { matrix, rows: first - count..first, inputs, out })
            });
            // The blocks that do not go round are shared out by tokens.
            let spare = blocks % threads;
            let piece_tokens = tokens.div_ceil(threads / spare.max(1)).max(LEAST_PIECE_TOKENS);
            let pieces = tasks.flat_map(|task| {
                let is_spare = task.rows.start / BLOCK_ROWS >= blocks - spare;
                task.in_pieces(if is_spare { piece_tokens.next_multiple_of(TILE_TOKENS) } else { tokens })
            });
            self.pool.for_each(pieces, dispatch);
        }
        out
    }

    fn gate(&mut self, activation: Activation, gate: &mut [f32], up: &[f32]) {
        let tasks = gate.chunks_mut(GATE_TASK_VALUES).zip(up.chunks(GATE_TASK_VALUES));
        self.pool.for_each(tasks.map(|(gate, up)| Gate { activation, gate, up }), dispatch);
    }

    fn normalize(row: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
        let mean_square = fold_in_lanes(row, 0.0, |value| value * value, |a, b| a + b) / row.len() as f32;
        let scale = 1.0 / (mean_square + epsilon).sqrt();
        match weights {
            Some(weights) => row.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight),
            None => row.iter_mut().for_each(|value| *value *= scale),
        }
    }

    fn rotate(rope: &Rope, heads: [&mut [f32]; 2], size: usize, position: usize) {
        let turns: Vec<_> = rope.frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()).collect();
        for head in heads.into_iter().flat_map(|all| all.chunks_mut(size)) {
            let (firsts, seconds) = head.split_at_mut(turns.len());
            for ((first, second), (sin, cos)) in firsts.iter_mut().zip(seconds).zip(&turns) {
                let (a, b) = (*first * rope.magnitude, *second * rope.magnitude);
                (*first, *second) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    }

    fn pick(draw: Draw) -> Picked {
        super::sample::pick(draw)
    }

    fn attend(&mut self, queries: &mut (dyn Iterator<Item = Query> + Send)) {
        self.pool.for_each(queries, dispatch);
    }

    fn recur(&mut self, heads: &mut (dyn Iterator<Item = Recurrence> + Send)) {
        self.pool.for_each(heads, dispatch);
    }

    fn read_all(&mut self, values: &[u64]) {
        self.pool.for_each(values.chunks(1 << 17), |chunk| {
            std::hint::black_box(chunk.iter().fold(0, |all, value| all ^ value));
        });
    }
}

/// One long chain of additions would wait for each in turn.
#[inline(always)]
fn fold_in_lanes(values: &[f32], nothing: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, (whole, rest)) = ([nothing; LANES], values.as_chunks::<LANES>());
    for values in whole {
        lanes.iter_mut().zip(values).for_each(|(lane, &value)| *lane = join(*lane, term(value)));
    }
    lanes.into_iter().chain(rest.iter().map(|&value| term(value))).fold(nothing, join)
}

struct Gate<'a> {
    activation: Activation,
    gate: &'a mut [f32],
    up: &'a [f32],
}

impl Kernel for Gate<'_> {
    /// Every activation is x times a sigmoid.
    #[inline(always)]
    fn run(self, _: impl Isa) {
        let (slope, cubic, limit, shift) = match self.activation {
            Activation::Silu => (1.0, 0.0, f32::MAX, 0.0),
            Activation::GeluTanh => (1.595_769, 0.071_354_82, f32::MAX, 0.0),
            Activation::Clamped(thousandths) => (1.702, 0.0, thousandths as f32 / 1000.0, 1.0),
        };
        for (gate, up) in self.gate.iter_mut().zip(self.up) {
            let x = gate.clamp(f32::MIN, limit);
            *gate = x / (1.0 + exp(-x * (slope + cubic * x * x))) * (up.clamp(-limit, limit) + shift);
        }
    }
}

impl Kernel for Query<'_> {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        match self.cache.dtype() {
            KvDtype::Bf16 => self.attend(isa, Number::Bf16),
            KvDtype::Fp8 => self.attend(isa, Number::Fp8),
        }
    }
}

impl Query<'_> {
    #[inline(always)]
    fn attend(self, isa: impl Isa, number: Number) {
        const { assert!(PAGE_TOKENS == LANES) };
        let Self { cache, place, kv_head, visible, heads, sinks, out } = self;
        let (size, first) = (cache.heads().size, visible.start / PAGE_TOKENS * PAGE_TOKENS);
        let mut query = vec![0.0; size];
        let mut scores = vec![[0.0; LANES]; (visible.end - first).div_ceil(PAGE_TOKENS)];
        for (head, (values, out)) in heads.chunks(size).zip(out.chunks_mut(size)).enumerate() {
            query.iter_mut().zip(values).for_each(|(to, from)| *to = from / (size as f32).sqrt());
            for (position, scores) in (first..).step_by(PAGE_TOKENS).zip(&mut scores) {
                *scores = score_page(isa, number, cache.page(place, position, kv_head), &query);
            }
            let weights = &mut scores.as_flattened_mut()[visible.start - first..visible.end - first];
            let largest = fold_in_lanes(weights, f32::NEG_INFINITY, |score| score, |a, b| if b > a { b } else { a });
            for weight in weights.iter_mut() {
                // The floor keeps subnormal weights, which are slow, out of the sums.
                *weight = exp((*weight - largest).clamp(-60.0, 0.0));
            }
            let sink = sinks.get(head).map_or(0.0, |sink| (sink - largest).exp());
            let scale = isa.splat(1.0 / (fold_in_lanes(weights, 0.0, |weight| weight, |a, b| a + b) + sink));

            const VECTORS: usize = 4;
            let (row_bytes, vector_bytes) = (size * number.size(), LANES * number.size());
            for (column, out) in (0..).step_by(VECTORS * LANES).zip(out.chunks_mut(VECTORS * LANES)) {
                let mut sums = [isa.splat(0.0); VECTORS];
                for (position, weights) in (first..).step_by(PAGE_TOKENS).zip(&scores) {
                    let page = &cache.page(place, position, cache.heads().kv + kv_head)[column * number.size()..];
                    let seen = visible.start.saturating_sub(position)..(visible.end - position).min(PAGE_TOKENS);
                    for (token, &weight) in seen.clone().zip(&weights[seen]) {
                        let values = &page[token * row_bytes..][..VECTORS * vector_bytes];
                        for (index, sum) in sums.iter_mut().enumerate() {
                            *sum =
                                isa.mul_add(number.load(isa, &values[index * vector_bytes..]), isa.splat(weight), *sum);
                        }
                    }
                }
                for (out, sum) in out.chunks_mut(LANES).zip(sums) {
                    out.copy_from_slice(&isa.unload(isa.mul(sum, scale))[..out.len()]);
                }
            }
        }
    }
}

#[inline(always)]
fn score_page(isa: impl Isa, number: Number, keys: &[u8], query: &[f32]) -> [f32; LANES] {
    let (mut sums, line, (whole, rest)) =
        ([isa.splat(0.0); STRANDS], LANES * number.size(), query.as_chunks::<STRANDS>());
    for (query, keys) in whole.iter().zip(keys.chunks_exact(STRANDS * line)) {
        for strand in 0..STRANDS {
            sums[strand] =
                isa.mul_add(number.load(isa, &keys[strand * line..]), isa.splat(query[strand]), sums[strand]);
        }
    }
    for (strand, sum) in sums.iter_mut().enumerate() {
        if let Some(&query) = rest.get(strand) {
            *sum =
                isa.mul_add(number.load(isa, &keys[(whole.len() * STRANDS + strand) * line..]), isa.splat(query), *sum);
        }
    }
    isa.unload(total(isa, sums))
}

impl Kernel for Recurrence<'_> {
    #[inline(always)]
    fn run(self, _: impl Isa) {
        let Self { layer, head, rows, matrix, inputs, out } = self;
        let (size, taps) = (layer.heads.size, layer.taps.as_chunks::<DELTA_TAPS>().0);
        let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
        let (mut mixed, mut written) = (vec![0.0; 3 * size], vec![0.0; size]);
        for (row, out) in rows.zip(out.chunks_mut(size)) {
            for ((channel, past), mixed) in layer.channels(head).zip(&mut *inputs).zip(&mut mixed) {
                let (taps, now) = (taps[channel], layer.projected.row(row)[channel]);
                let sum = taps[0] * past[0] + taps[1] * past[1] + taps[2] * past[2] + taps[3] * now;
                (*past, *mixed) = ([past[1], past[2], now], sum * sigmoid(sum));
            }
            let [query, key, value] = [0, 1, 2].map(|part| &mixed[part * size..][..size]);
            let inverse_length = |x: &[f32]| 1.0 / (x.iter().map(|x| x * x).sum::<f32>() + 1e-6).sqrt();
            let (key_scale, query_scale) = (inverse_length(key), inverse_length(query) / (size as f32).sqrt());
            let [rate, a, b] = layer.gates(row, head);
            let (decay, beta) = ((-rate * (a.max(0.0) + (-a.abs()).exp().ln_1p())).exp(), sigmoid(b));

            written.fill(0.0);
            for (line, key) in matrix.chunks_exact(size).zip(key) {
                written.iter_mut().zip(line).for_each(|(sum, state)| *sum += key * state);
            }
            written
                .iter_mut()
                .zip(value)
                .for_each(|(sum, value)| *sum = beta * key_scale * (value - decay * key_scale * *sum));
            for (line, (key, query)) in matrix.chunks_exact_mut(size).zip(key.iter().zip(query)) {
                let query = query * query_scale;
                for ((state, written), out) in line.iter_mut().zip(&written).zip(&mut *out) {
                    *state = decay * *state + key * written;
                    *out += query * *state;
                }
            }
            Threaded::normalize(out, Some(&layer.norm.weights), layer.norm.epsilon);
            out.iter_mut().zip(layer.z(row, head)).for_each(|(out, &z)| *out *= z * sigmoid(z));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numerics::random_weight;
    use crate::{Dense, Values};

    #[test]
    fn blocks_that_are_shared_out_by_tokens_give_one_threads_bits() {
        let (rows, width) = (2 * BLOCK_ROWS + 7, 40);
        let values = Values::Random { seed: 1, deviation: 1.0, first_row: 0 };
        let matrix = Packed::new(&Weights::Dense(Dense { values, rows, width, columns: 0..width, quant: None }), false);
        for tokens in [1, LEAST_PIECE_TOKENS + 1, 41, 100] {
            let values = (0..(tokens * width) as u64).map(|index| random_weight(2, index, 1.0)).collect();
            let input = Rows { width, values };
            let product = |threads| Threaded::new(threads).multiply(&matrix, rows, &input).values;
            assert!(product(1).iter().all(|&value| value != 0.0));
            for threads in [2, 4, 9] {
                assert_eq!(product(threads), product(1), "{tokens} tokens on {threads} threads");
            }
        }
    }
}
