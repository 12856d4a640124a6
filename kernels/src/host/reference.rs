//! The arithmetic that kernels are checked against: one thread, dequantized weights, sums in f64.

use super::{Arithmetic, Query, Rows};
use crate::Weights;
use crate::quantize::Settled;

#[derive(Default)]
pub struct Obvious;

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

impl Arithmetic for Obvious {
    type Weights = Rows;

    fn load(weights: &Weights) -> Rows {
        let (settled, mut out) = (weights.settle(), Rows::new(weights.columns()));
        for row in 0..weights.rows() {
            match &settled {
                Settled::Dense(dense) => out.values.extend(&dense.whole_row(row)[dense.columns.clone()]),
                Settled::Quantized(codes) => out.values.extend((0..out.width).map(|column| codes.value(row, column))),
            }
        }
        out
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

    fn attend(&mut self, queries: &mut (dyn Iterator<Item = Query> + Send)) {
        for Query { cache, place, kv_head, visible, heads, out } in queries {
            let size = cache.heads().size;
            let mut cached = vec![0.0; size];
            for (query, out) in heads.chunks(size).zip(out.chunks_mut(size)) {
                let mut scores = Vec::new();
                for position in visible.clone() {
                    cache.key(place, position, kv_head, &mut cached);
                    scores.push(dot(query, &cached) / (size as f64).sqrt());
                }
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

    fn read_all(&mut self, values: &[u64]) {
        std::hint::black_box(values.iter().fold(0, |all, value| all ^ value));
    }
}
