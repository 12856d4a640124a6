//! Attention over scattered pages, through prefill chunks, drafts, decode steps and mixes of them.

use std::collections::HashMap;
use std::fmt;

use super::{Block, noise, norm_weights};
use crate::inspect::Inspect;
use crate::numerics::hash;
use crate::{
    Attend, Attention, AttentionForm, CacheGroup, Dense, Heads, Input, KvDtype, KvShape, Limits, PAGE_TOKENS, Part,
    Projected, Quant, Result, Sequence, Stacking, Token, Values, Weights, Work,
};

const SEQUENCES: usize = 40;
/// Enough for a product to be split.
const PRODUCT_COLUMNS: usize = 1536;

pub struct Case {
    heads: Heads,
    dtype: KvDtype,
    window: Option<usize>,
    qk_norm: bool,
    /// The length of the longest prompt.
    prompt: usize,
    /// The values of a head that turn.
    rotated: usize,
    /// In the second group, a step names only the pages that it sees.
    form: AttentionForm,
    sinks: bool,
    /// Whether the heads come from a linear layer, whose queries have a format of their own.
    from_product: bool,
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { heads: Heads { query, kv, size }, dtype, prompt, .. } = self;
        let window = self.window.map_or(String::new(), |window| format!(", window {window}"));
        let norm = if self.qk_norm { ", QK-norm" } else { "" };
        write!(formatter, "attention {query}/{kv}x{size} {dtype:?} over {prompt} tokens{window}{norm}")?;
        if self.from_product {
            write!(formatter, ", from a product")?;
        }
        match self.form.projected {
            _ if self.sinks => write!(formatter, ", sinks"),
            _ if self.form.gated => write!(formatter, ", gated"),
            Projected::KeysAndValues => Ok(()),
            Projected::KeysAsValues => write!(formatter, ", keys as values"),
            Projected::QueriesOnly => write!(formatter, ", shared keys"),
        }
    }
}

pub fn cases() -> Vec<Case> {
    let case = |(query, kv, size), dtype, window, qk_norm, prompt| Case {
        heads: Heads { query, kv, size },
        dtype,
        window,
        qk_norm,
        prompt,
        rotated: size,
        form: AttentionForm::default(),
        sinks: false,
        from_product: false,
    };
    let windowed = AttentionForm { group: 1, ..AttentionForm::default() };
    let gated = AttentionForm { gated: true, ..AttentionForm::default() };
    let normed = |form, projected| AttentionForm { projected, norms_values: true, query_gain: 0.8, ..form };
    let growing = AttentionForm { query_growth: Some((0.1, 50)), ..AttentionForm::default() };
    vec![
        case((32, 8, 128), KvDtype::Bf16, None, false, 607),
        case((2, 2, 64), KvDtype::Bf16, None, true, 2559),
        case((9, 3, 64), KvDtype::Bf16, Some(37), false, 400),
        case((12, 1, 128), KvDtype::Bf16, Some(500), true, 800),
        case((7, 1, 128), KvDtype::Fp8, None, false, 700),
        case((4, 2, 64), KvDtype::Fp8, Some(200), true, 400),
        Case { sinks: true, ..case((16, 2, 64), KvDtype::Bf16, None, false, 400) },
        // The heads of Phi-3-mini, Phi-4-mini, Qwen3.5, and Gemma 4's two kinds of layer.
        Case { form: windowed, ..case((4, 4, 96), KvDtype::Bf16, Some(300), false, 500) },
        case((2, 2, 96), KvDtype::Fp8, None, false, 400),
        Case { rotated: 96, form: growing, ..case((6, 2, 128), KvDtype::Bf16, None, false, 400) },
        Case { rotated: 64, form: gated, ..case((6, 1, 256), KvDtype::Bf16, None, true, 400) },
        Case {
            form: normed(windowed, Projected::KeysAndValues),
            ..case((4, 2, 256), KvDtype::Bf16, Some(200), true, 500)
        },
        Case {
            form: normed(windowed, Projected::QueriesOnly),
            ..case((4, 1, 256), KvDtype::Fp8, Some(150), true, 400)
        },
        Case { form: normed(growing, Projected::KeysAsValues), ..case((16, 1, 512), KvDtype::Bf16, None, true, 300) },
        Case { form: normed(growing, Projected::QueriesOnly), ..case((4, 2, 512), KvDtype::Fp8, None, true, 300) },
        Case { from_product: true, ..case((4, 2, 96), KvDtype::Bf16, None, false, 200) },
        Case { from_product: true, form: gated, ..case((2, 1, 256), KvDtype::Bf16, None, true, 200) },
    ]
}

impl Case {
    /// Each step's sequences and their new tokens. Sequences 0 and 1 have the same inputs, cut up differently.
    fn steps(&self) -> Vec<Vec<(usize, usize)>> {
        let everyone = || (0..SEQUENCES).map(|sequence| (sequence, 1)).collect();
        let mut steps = vec![
            vec![(0, self.prompt), (1, 9), (2, 1), (3, 16), (4, 129)],
            vec![(0, 1)],
            vec![(0, 1), (1, 1), (3, 1)],
            vec![(1, 8), (0, 5), (4, 2)],
            vec![(2, 1), (1, 131), (0, 1), (4, 33)],
        ];
        steps.extend([everyone(), everyone()]);
        steps
    }

    fn projection<B: Inspect>(&self, backend: &mut B) -> Result<B::Matrix> {
        let (cached, width) = (2 * self.heads.kv * self.heads.size, PRODUCT_COLUMNS);
        let parts = [(self.form.width(self.heads) - cached, None), (cached, Some(Quant::Int8))].map(|(rows, quant)| {
            let values = Values::Random { seed: 4, deviation: (width as f32).sqrt().recip(), first_row: rows };
            let weights = Weights::Dense(Dense { values, rows, width, columns: 0..width, quant });
            Part { weights, bias: Some(noise(5, rows, 0.3)) }
        });
        backend.load_matrix(&parts, Stacking::Rows)
    }

    pub fn run<B: Inspect>(&self, backend: &mut B) -> Result<Vec<Block>> {
        let (heads, tokens) = (self.heads, self.prompt + 200);
        let width = heads.query * heads.size;
        let pages = (tokens / PAGE_TOKENS + 3 * SEQUENCES) | 1;
        let limits = Limits {
            tokens,
            sequences: SEQUENCES,
            picks: SEQUENCES,
            context_tokens: tokens,
            vocabulary: 1,
            heads,
            drafts: false,
        };
        let windows = vec![CacheGroup::new(heads, self.window); self.form.group];
        let mut step = backend.new_grouped_step(&limits, &windows, false)?;
        let mut kv = backend.new_cache(KvShape { layers: 2, heads, dtype: self.dtype, pages })?;
        let half = self.rotated / 2;
        let frequencies: Vec<f32> = (0..half).map(|i| 1e4_f32.powf(-(i as f32) / half as f32)).collect();
        let rope = backend.load_rope(&frequencies, 1.1)?;
        let sinks: Vec<f32> = noise(3, heads.query, 2.0).into_iter().map(|sink| sink + 4.0).collect();
        let sinks = backend.load_sums(&sinks)?;
        let norms = [
            backend.load_norm(&norm_weights(1, heads.size), 1e-6)?,
            backend.load_norm(&norm_weights(2, heads.size), 1e-6)?,
        ];
        // A layer with only queries follows one that stores.
        let storing = AttentionForm { projected: Projected::KeysAndValues, ..self.form };
        let forms = [storing, self.form].into_iter().skip((self.form.projected != Projected::QueriesOnly).into());
        let layers = forms.map(|form| Ok((form, backend.new_buffer(tokens, form.width(heads))?)));
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        let (mut x, mut out) = (backend.new_buffer(tokens, PRODUCT_COLUMNS)?, backend.new_buffer(tokens, width)?);
        let projection = self.from_product.then(|| self.projection(backend)).transpose()?;

        // Steps of two through an odd number of pages visit each once, out of order.
        let mut free_pages = (0..pages).map(|index| (2 * index % pages) as u32).rev();
        let mut sequences = vec![(0, Vec::new()); SEQUENCES];
        let mut blocks = Vec::new();
        for entries in self.steps() {
            let (mut work, mut seeds, mut labels) = (Work::default(), Vec::new(), Vec::new());
            work.windows.resize(windows.len(), Vec::new());
            for (sequence, count) in entries {
                let (length, pages) = &mut sequences[sequence];
                let start = std::mem::replace(length, *length + count);
                pages.extend(free_pages.by_ref().take(length.div_ceil(PAGE_TOKENS) - pages.len()));
                for (group, seen) in windows.iter().zip(&mut work.windows) {
                    seen.push(pages[group.first_page(start)..].to_vec());
                }
                work.batch.sequences.push(Sequence {
                    start,
                    tokens: vec![Token::Known(0); count],
                    pages: pages.clone(),
                    picks: Vec::new(),
                });
                for position in start..*length {
                    seeds.push(hash(sequence.max(1) as u64, position as u64));
                    labels.push(format!("input {} at position {position}", sequence.max(1)));
                }
            }
            backend.load_work(&mut step, &work)?;
            for (salt, (form, qkv)) in (0..).zip(&mut layers) {
                let rows = |width| seeds.iter().flat_map(|seed| noise(seed ^ salt, width, 1.1)).collect::<Vec<_>>();
                backend.write_buffer(&mut out, &vec![f32::NAN; labels.len() * width])?;
                let qk_norm = self.qk_norm.then_some((&norms[0], &norms[1]));
                let layer = Attention { layer: 1, rope: &rope, qk_norm, window: self.window };
                let layer = Attend::new(layer, *form, self.sinks.then_some(&sinks));
                if let Some(matrix) = &projection {
                    backend.write_buffer(&mut x, &rows(PRODUCT_COLUMNS))?;
                    backend.project_and_attend(&step, (Input::Plain(&x), matrix), qkv, layer, &mut kv, &mut out)?;
                } else {
                    backend.write_buffer(qkv, &rows(form.width(heads)))?;
                    backend.attend(&step, qkv, layer, &mut kv, &mut out)?;
                }
            }
            let values = backend.read_buffer(&out)?;
            blocks.extend(labels.into_iter().zip(values.chunks(width)).map(|(label, row)| Block {
                label,
                width,
                values: row.to_vec(),
            }));
        }
        Ok(blocks)
    }
}

/// Equal inputs must have given equal bits, however they were chunked.
pub fn check_invariance(blocks: &[Block]) -> std::result::Result<(), String> {
    let mut first_seen = HashMap::new();
    match blocks.iter().find(|block| **first_seen.entry(&block.label).or_insert(&block.values) != block.values) {
        Some(block) => Err(format!("{} depends on its chunk", block.label)),
        None => Ok(()),
    }
}
