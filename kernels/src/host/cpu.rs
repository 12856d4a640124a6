//! The arithmetic of the CPU backend: threads and SIMD, summing in an order that no batch changes.

use super::arithmetic::{Arithmetic, Draw, Query};
use super::delta::Recurrence;
use super::packed::{Packed, Product, TILE_ROWS};
use super::rows::{Rope, Rows};
use super::simd::{Isa, Kernel, LANES, dispatch, dots};
use crate::{Activation, DELTA_TAPS, Picked, Pool, Weights};

/// The inputs that one pass over a matrix multiplies; they should stay in the L2 cache.
const INPUT_BYTES_PER_PASS: usize = 256 << 10;
/// Enough tasks that a thread which starts late or runs slowly evens out.
const TASKS_PER_THREAD: usize = 6;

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

    fn bytes(weights: &Packed) -> usize {
        weights.bytes()
    }

    fn row(weights: &Packed, row: usize, out: &mut [f32]) {
        let mut stored = vec![0.0; weights.stride];
        weights.widen(row, &mut stored);
        for (index, value) in stored.into_iter().enumerate() {
            if let Some(to) = out.get_mut(weights.order.as_ref().map_or(index, |order| order[index] as usize)) {
                *to = value;
            }
        }
    }

    fn multiply(&mut self, matrix: &Packed, rows: usize, input: &Rows) -> Rows {
        let mut inputs = vec![0.0; input.count() * matrix.stride];
        for (to, from) in inputs.chunks_mut(matrix.stride).zip(input.iter()) {
            match &matrix.order {
                None => to[..from.len()].copy_from_slice(from),
                Some(order) => {
                    to.iter_mut().zip(order).for_each(|(to, &at)| *to = from.get(at as usize).copied().unwrap_or(0.0));
                }
            }
        }
        let task_rows = rows.div_ceil(self.pool.threads() * TASKS_PER_THREAD).next_multiple_of(TILE_ROWS);
        let pass_tokens = (INPUT_BYTES_PER_PASS / (4 * matrix.stride)).max(12).next_multiple_of(3);
        let mut out = Rows::new(rows);
        for inputs in inputs.chunks(pass_tokens * matrix.stride) {
            let tokens = inputs.len() / matrix.stride;
            let mut by_row = vec![0.0; rows.next_multiple_of(TILE_ROWS) * tokens];
            self.pool.for_each(by_row.chunks_mut(task_rows * tokens).enumerate(), |(task, out)| {
                dispatch(Product { matrix, first_row: task * task_rows, inputs, out });
            });
            for token in 0..tokens {
                out.values.extend(by_row[token..].iter().step_by(tokens).take(rows));
            }
        }
        out
    }

    fn gate(activation: Activation, gate: &mut [f32], up: &[f32]) {
        for (x, mut up) in gate.iter_mut().zip(up.iter().copied()) {
            // Every activation is x times a sigmoid.
            let opening = match activation {
                Activation::Silu => *x,
                Activation::GeluTanh => *x * (1.595_769 + 0.071_354_82 * *x * *x),
                Activation::Clamped(thousandths) => {
                    let limit = thousandths as f32 / 1000.0;
                    (*x, up) = (x.clamp(f32::NEG_INFINITY, limit), up.clamp(-limit, limit) + 1.0);
                    1.702 * *x
                }
            };
            *x = *x / (1.0 + (-opening).exp()) * up;
        }
    }

    fn normalize(row: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
        let mean_square = row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32;
        let scale = 1.0 / (mean_square + epsilon).sqrt();
        match weights {
            Some(weights) => row.iter_mut().zip(weights).for_each(|(value, weight)| *value *= scale * weight),
            None => row.iter_mut().for_each(|value| *value *= scale),
        }
    }

    fn rotate(rope: &Rope, heads: &mut [f32], size: usize, position: usize) {
        let half = rope.frequencies.len();
        for (i, frequency) in rope.frequencies.iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            for head in heads.chunks_mut(size) {
                let (a, b) = (head[i] * rope.magnitude, head[i + half] * rope.magnitude);
                (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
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

impl Kernel for Query<'_> {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        let size = self.cache.heads().size;
        let padded = size.next_multiple_of(LANES);
        let mut queries = vec![0.0; self.heads.len() / size * padded];
        for (to, from) in queries.chunks_mut(padded).zip(self.heads.chunks(size)) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from / (size as f32).sqrt());
        }

        let length = self.visible.len();
        let mut cached = vec![0.0; padded];
        let mut weights = vec![0.0; self.heads.len() / size * length];
        for (index, position) in self.visible.clone().enumerate() {
            self.cache.key(self.place, position, self.kv_head, &mut cached);
            for (head, query) in queries.chunks_exact(padded).enumerate() {
                weights[head * length + index] = dots(isa, [&cached[..]], [query])[0][0];
            }
        }
        for (head, weights) in weights.chunks_mut(length).enumerate() {
            let largest = weights.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            // The floor keeps subnormal weights, which are slow, out of the sums.
            weights.iter_mut().for_each(|weight| *weight = (*weight - largest).max(-60.0).exp());
            let total = weights.iter().sum::<f32>() + self.sinks.get(head).map_or(0.0, |sink| (sink - largest).exp());
            weights.iter_mut().for_each(|weight| *weight /= total);
        }
        for (index, position) in self.visible.enumerate() {
            self.cache.value(self.place, position, self.kv_head, &mut cached);
            for (head, out) in self.out.chunks_exact_mut(size).enumerate() {
                let weight = weights[head * length + index];
                for (sum, value) in out.iter_mut().zip(&cached) {
                    *sum += weight * value;
                }
            }
        }
    }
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
