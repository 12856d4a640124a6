//! Single operations at the shapes of Llama-3.1-8B, timed under graph replay over more data than L2 holds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cuda::Cuda;
use crate::inspect::Inspect;
use crate::numerics::random_weight;
use crate::profile::Cost;
use crate::{
    Attention, Backend, Batch, Dense, Heads, Input, KvDtype, KvShape, Limits, Options, Output, PAGE_TOKENS, Part,
    Quant, Result, Sequence, Stacking, Token, Values, Weights,
};

/// Launches rotate through at least this much, several times any L2.
const ROTATION_BYTES: usize = 400 << 20;
const HEADS: Heads = Heads { query: 32, kv: 8, size: 128 };
const MATRICES: [(usize, usize); 4] = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)];
const TOKENS: [usize; 5] = [1, 8, 64, 256, 2048];
const FORMATS: [(&str, Option<Quant>); 4] = [
    ("bf16", None),
    ("fp8", Some(Quant::Fp8)),
    ("int8", Some(Quant::Int8)),
    ("int4", Some(Quant::Int4 { group: 128 })),
];
/// Sequences, new tokens in each, and the length that they reach.
const ATTENTION: [(usize, usize, usize); 5] =
    [(1, 1, 256), (1, 1, 8192), (64, 1, 2048), (1, 2048, 2048), (1, 8192, 8192)];

/// The time of one operation, with all the launches that it takes.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// Such as `linear_int4` or `attention_bf16`.
    pub kernel: String,
    /// `default` or `portable`.
    pub path: String,
    pub shape: BTreeMap<&'static str, usize>,
    pub microseconds: f64,
    pub bytes: u64,
    pub flops: u64,
}

enum Operation {
    Linear { quant: Option<Quant>, rows: usize, columns: usize },
    Attention { dtype: KvDtype, sequences: usize, tokens: usize, context: usize },
}

type Measured = (Vec<(&'static str, usize)>, f64, Cost);

/// Times the operations whose `kernel path` contains `filter`, and returns the read ceiling in GB/s.
pub fn time_cuda(ordinal: usize, filter: Option<&str>, report: &mut dyn FnMut(Timing)) -> Result<f64> {
    let mut operations = Vec::new();
    for (format, quant) in FORMATS {
        operations.extend(
            MATRICES.map(|(rows, columns)| (format!("linear_{format}"), Operation::Linear { quant, rows, columns })),
        );
    }
    for (format, dtype) in [("bf16", KvDtype::Bf16), ("fp8", KvDtype::Fp8)] {
        let operation = |(sequences, tokens, context)| Operation::Attention { dtype, sequences, tokens, context };
        operations.extend(ATTENTION.map(|shape| (format!("attention_{format}"), operation(shape))));
    }
    let ceiling = Cuda::open(ordinal, Options::default())?.read_ceiling_gb_s()?;
    for (path, portable) in [("default", false), ("portable", true)] {
        let mut cuda = Cuda::open(ordinal, Options { portable, ..Options::default() })?;
        let wanted =
            || operations.iter().filter(|(kernel, _)| format!("{kernel} {path}").contains(filter.unwrap_or("")));
        cuda.compile_for(|cuda| wanted().try_for_each(|(_, operation)| operation.time(cuda).map(drop)))?;
        for (kernel, operation) in wanted() {
            for (shape, microseconds, Cost { bytes, flops, .. }) in operation.time(&mut cuda)? {
                report(Timing {
                    kernel: kernel.clone(),
                    path: path.into(),
                    shape: shape.into_iter().collect(),
                    microseconds,
                    bytes,
                    flops,
                });
            }
        }
    }
    Ok(ceiling)
}

/// Tensor cores draw less power on zeros, and then run faster than they would on real data.
fn random_rows(rows: usize, width: usize) -> Vec<f32> {
    let some: Vec<f32> = (0..(width * 61) as u64).map(|index| random_weight(1, index, 1.0)).collect();
    some.into_iter().cycle().take(rows * width).collect()
}

impl Operation {
    fn time(&self, cuda: &mut Cuda) -> Result<Vec<Measured>> {
        match *self {
            Self::Linear { quant, rows, columns } => time_linear(cuda, quant, rows, columns),
            Self::Attention { dtype, sequences, tokens, context } => {
                Ok(vec![time_attention(cuda, dtype, sequences, tokens, context)?])
            }
        }
    }
}

fn time_linear(cuda: &mut Cuda, quant: Option<Quant>, rows: usize, columns: usize) -> Result<Vec<Measured>> {
    let mut matrices = Vec::new();
    while matrices.iter().map(Cuda::matrix_bytes).sum::<usize>() < ROTATION_BYTES {
        let values = Values::Random { seed: matrices.len() as u64, deviation: 0.02, first_row: 0 };
        let weights = Weights::Dense(Dense { values, rows, width: columns, columns: 0..columns, quant });
        matrices.push(cuda.load_matrix(&[Part { weights, bias: None }], Stacking::Rows)?);
    }
    let measure = |tokens: usize| {
        let (mut x, mut y) = (cuda.new_buffer(tokens, columns)?, cuda.new_buffer(tokens, rows)?);
        cuda.write_buffer(&mut x, &random_rows(tokens, columns))?;
        let total = cuda.time(|cuda| {
            matrices.iter().try_for_each(|matrix| cuda.linear(Input::Plain(&x), matrix, Output::Store(&mut y)))
        })?;
        let cost = Cost::linear("", rows, columns, tokens, Cuda::matrix_bytes(&matrices[0]));
        Ok((vec![("rows", rows), ("columns", columns), ("tokens", tokens)], total / matrices.len() as f64, cost))
    };
    TOKENS.into_iter().map(measure).collect()
}

/// Includes RoPE and the store of the new keys and values.
fn time_attention(
    cuda: &mut Cuda,
    dtype: KvDtype,
    sequences: usize,
    tokens: usize,
    context: usize,
) -> Result<Measured> {
    let sequence_pages = context.div_ceil(PAGE_TOKENS);
    let layer = KvShape { layers: 1, heads: HEADS, dtype, pages: sequences * sequence_pages };
    let layers = ROTATION_BYTES.div_ceil(layer.pages * layer.page_bytes()).clamp(2, if tokens == 1 { 256 } else { 8 });
    let limits = Limits {
        tokens: context.max(sequences),
        sequences,
        picks: sequences,
        context_tokens: context,
        vocabulary: 1,
        heads: HEADS,
        drafts: false,
    };
    let (mut step, mut kv) = (cuda.new_step(&limits)?, cuda.new_kv(KvShape { layers, ..layer })?);
    let rope = cuda.load_rope(&random_rows(1, HEADS.size / 2), 1.0)?;
    let (mut qkv, mut out) =
        (cuda.new_buffer(limits.tokens, HEADS.qkv_width())?, cuda.new_buffer(limits.tokens, HEADS.query * HEADS.size)?);
    let batch = |sequences: std::ops::Range<usize>, tokens: usize| {
        let sequence = |index: usize| {
            let pages = (index * sequence_pages..).take(sequence_pages).map(|page| page as u32).collect();
            Sequence { start: context - tokens, tokens: vec![Token::Known(0); tokens], pages, picks: Vec::new() }
        };
        Batch { sequences: sequences.map(sequence).collect() }
    };
    let mut every_layer = |cuda: &mut Cuda, step: &_, qkv: &mut _, window| {
        (0..layers).try_for_each(|layer| {
            cuda.attention(step, qkv, Attention { layer, rope: &rope, qk_norm: None, window }, &mut kv, &mut out)
        })
    };

    // Fill the cache; a window of one makes that cheap.
    cuda.write_buffer(&mut qkv, &random_rows(context, HEADS.qkv_width()))?;
    for index in 0..sequences {
        cuda.load_step(&mut step, &batch(index..index + 1, context))?;
        every_layer(cuda, &step, &mut qkv, Some(1))?;
        cuda.finish()?;
    }
    cuda.write_buffer(&mut qkv, &random_rows(sequences * tokens, HEADS.qkv_width()))?;
    cuda.load_step(&mut step, &batch(0..sequences, tokens))?;
    let total = cuda.time(|cuda| every_layer(cuda, &step, &mut qkv, None))?;
    let cost = Cost::attention("", std::iter::repeat_n(context - tokens..context, sequences), None, HEADS, dtype);
    Ok((vec![("sequences", sequences), ("tokens", tokens), ("context", context)], total / layers as f64, cost))
}
