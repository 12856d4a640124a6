//! A layer's attention on the host: the way of its heads into the cache, and what each query sees.

use super::arithmetic::{Arithmetic, Query};
use super::cache::Cache;
use super::rows::{Norm, Rope, Rows};
use super::step::Step;
use crate::{AttentionForm, Heads, Projected};

pub struct Layer<'a> {
    pub index: usize,
    pub rope: &'a Rope,
    pub qk_norm: Option<(&'a Norm, &'a Norm)>,
    pub window: Option<usize>,
    pub form: AttentionForm,
    /// One for each query head, or none.
    pub sinks: &'a [f32],
}

impl Layer<'_> {
    pub fn attend<A: Arithmetic>(
        &self,
        arithmetic: &mut A,
        step: &Step,
        qkv: &mut Rows,
        kv: &mut Cache,
        out: &mut Rows,
    ) {
        let heads = kv.heads();
        let widths = (self.form.width(heads), heads.query * heads.size);
        assert_eq!((qkv.width, out.width), widths, "buffers fit the heads");
        if self.form.gated {
            qkv.iter_mut().for_each(|row| put_gates_first(&mut row[..2 * out.width], heads.size));
        }
        let first_query = if self.form.gated { out.width } else { 0 };
        let places = || step.places(self.form.group, self.index);
        for ((place, position), row) in places().zip(qkv.iter_mut()) {
            let keys_and_values = self.prepare::<A>(heads, &mut row[first_query..], position);
            kv.store(place, position, &keys_and_values);
        }

        out.reset(qkv.count());
        let (cache, group_width, window) = (&*kv, out.width / heads.kv, self.window);
        let rows = places().zip(qkv.iter().zip(out.iter_mut()));
        arithmetic.attend(&mut rows.flat_map(|((place, position), (row, out))| {
            let groups = row[first_query..].chunks(group_width).zip(out.chunks_mut(group_width)).enumerate();
            groups.map(move |(kv_head, (heads, out))| {
                let visible = window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1;
                let sinks = self.sinks.chunks(group_width / cache.heads().size).nth(kv_head).unwrap_or_default();
                Query { cache, place, kv_head, visible, heads, sinks, out }
            })
        }));
        for (out, row) in out.iter_mut().zip(qkv.iter()) {
            out.iter_mut().zip(&row[..first_query]).for_each(|(out, gate)| *out /= 1.0 + (-gate).exp());
        }
    }

    /// Makes a token's queries ready in place, and returns the keys and values that it adds to the cache, if any.
    fn prepare<A: Arithmetic>(&self, heads: Heads, row: &mut [f32], position: usize) -> Vec<f32> {
        let (queries, rest) = row.split_at_mut(heads.query * heads.size);
        let mut stored = rest.repeat(if self.form.projected == Projected::KeysAsValues { 2 } else { 1 });
        let half = stored.len() / 2;
        let (keys, values) = stored.split_at_mut(half);
        if let Some((query_norm, key_norm)) = self.qk_norm {
            for (all, norm) in [(&mut *queries, query_norm), (&mut *keys, key_norm)] {
                all.chunks_mut(heads.size).for_each(|head| A::normalize(head, Some(&norm.weights), norm.epsilon));
            }
            if self.form.norms_values {
                values.chunks_mut(heads.size).for_each(|head| A::normalize(head, None, key_norm.epsilon));
            }
        }
        A::rotate(self.rope, [queries, keys], heads.size, position);
        let growth = self.form.query_growth.map_or(0.0, |(rate, tokens)| rate * ((position / tokens) as f32).ln_1p());
        queries.iter_mut().for_each(|value| *value *= self.form.query_gain * (1.0 + growth));
        stored
    }
}

/// From queries and gates head by head, to all gates and then all queries.
fn put_gates_first(heads: &mut [f32], size: usize) {
    let sorted: Vec<f32> =
        [1, 0].iter().flat_map(|&first| heads.chunks(size).skip(first).step_by(2)).flatten().copied().collect();
    heads.copy_from_slice(&sorted);
}
