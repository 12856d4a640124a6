//! Mixtures of experts in every format, on both sides of every switch of kernels.

use std::fmt;

use super::{Block, exact_in_fp8, noise, norm_weights};
use crate::inspect::Inspect;
use crate::numerics::hash;
use crate::quantize::Settled;
use crate::{
    Activation, AnyPart, Batch, Dense, Experts, Heads, Input, Limits, MatrixForm, Mixed, Output, Part, Quant,
    Quantized, Result, Routing, Sequence, Stacking, Token, Update, Values, Weights,
};

/// Tokens are drawn from this many different rows, so that the reference stays quick at any batch.
const DISTINCT: usize = 13;

pub struct Case {
    routing: Routing,
    hidden: usize,
    width: usize,
    quant: Option<Quant>,
    form: MatrixForm,
    tokens: &'static [usize],
    /// Whether each expert's groups are scattered over its columns in a way of its own.
    scattered: bool,
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { routing: Routing { experts, chosen, .. }, hidden, width, quant, .. } = self;
        let kind = if self.form.fp4 {
            " as MXFP4"
        } else if self.form.fp8_blocks {
            " in blocks"
        } else if self.scattered {
            " in scattered groups"
        } else {
            ""
        };
        write!(formatter, "{chosen} of {experts} experts {width}x{hidden} {quant:?}{kind}")
    }
}

/// With `real_shapes`, also the experts of Qwen3.6-35B-A3B and of gpt-oss, though fewer of them.
pub fn cases(real_shapes: bool) -> Vec<Case> {
    let case = |routing, (hidden, width), quant, form, tokens| Case {
        routing,
        hidden,
        width,
        quant,
        form,
        tokens,
        scattered: false,
    };
    let [silu, gelu] = [Activation::Silu, Activation::GeluTanh].map(|gate| MatrixForm::new(Some(gate), false));
    let fp4 = MatrixForm { gate: Some(Activation::Clamped(1500)), fp4: true, ..silu };
    let (blocks, int4) = (MatrixForm { fp8_blocks: true, ..silu }, |group| Some(Quant::Int4 { group }));
    let mut cases = vec![
        case(Routing::new(40, 3, true, true), (256, 64), None, silu, &[1, 3, 8, 9, 17, 300]),
        case(Routing::new(6, 2, false, false), (200, 192), int4(64), gelu, &[2, 24, 70]),
        case(Routing::new(7, 4, true, false), (96, 160), int4(32), fp4, &[1, 16, 33]),
        case(Routing::new(0, 0, true, true), (128, 256), Some(Quant::Fp8), blocks, &[7, 130]),
        case(Routing::new(24, 2, true, true), (128, 128), int4(128), silu, &[1, 50]),
        // The shared expert fills the widest tile, and the others narrow theirs.
        case(Routing::new(5, 2, true, true), (256, 128), int4(128), silu, &[420]),
        case(Routing::new(5, 2, true, true), (1000, 512), Some(Quant::Fp8), silu, &[530]),
        Case { scattered: true, ..case(Routing::new(5, 2, true, false), (256, 128), int4(64), silu, &[1, 40]) },
    ];
    if real_shapes {
        cases.push(case(Routing::new(32, 8, true, true), (2048, 512), Some(Quant::Fp8), silu, &[1, 8, 64, 512]));
        cases.push(case(Routing::new(8, 4, true, false), (2880, 2880), int4(32), fp4, &[1, 8, 32, 512]));
    }
    cases
}

fn row_of(token: usize) -> usize {
    (hash(9, token as u64) % DISTINCT as u64) as usize
}

fn spread(distinct: &[f32], tokens: usize) -> Vec<f32> {
    let width = distinct.len() / DISTINCT;
    (0..tokens).flat_map(|token| &distinct[row_of(token) * width..][..width]).copied().collect()
}

impl Case {
    fn load<B: Inspect>(
        &self,
        backend: &mut B,
        gate: Option<Activation>,
        [rows, width]: [usize; 2],
    ) -> Result<B::Matrix> {
        let experts = self.routing.experts + usize::from(self.routing.shared);
        let part = |seed: u64| {
            let values = Values::Random { seed, deviation: (width as f32).sqrt().recip(), first_row: 0 };
            let weights = Weights::Dense(Dense { values, rows, width, columns: 0..width, quant: self.quant });
            // Small gates bring their codes from the host, as a checkpoint does.
            let mut codes = weights.in_form(self.form).filter(|_| gate.is_some() && self.hidden < 1024);
            if self.scattered
                && let Settled::Quantized(settled) = weights.settle()
            {
                let expert = if gate.is_some() { seed / 2 } else { seed };
                let group = |column| (hash(expert, column as u64) % settled.groups as u64) as u32;
                codes = Some(Quantized {
                    group_of_column: (0..width).map(group).collect(),
                    ..settled.clone().into_owned()
                });
            }
            Part {
                weights: codes.map_or(weights, Weights::Quantized),
                bias: self.form.fp4.then(|| noise(seed, rows, 0.3)),
            }
        };
        let seeds = if gate.is_some() { 0..2 * experts } else { 1000..1000 + experts };
        backend.load_matrix_as(
            &seeds.map(|seed| AnyPart::Weights(part(seed as u64))).collect::<Vec<_>>(),
            MatrixForm { gate, experts, ..self.form },
        )
    }

    /// The first expert gets every token, and the second none.
    fn logits(&self) -> Vec<f32> {
        let width = self.routing.experts + usize::from(self.routing.shared);
        let mut logits = noise(2, DISTINCT * width, 1.0);
        logits.chunks_mut(width).filter(|row| row.len() > 2).for_each(|row| (row[0], row[1]) = (2.0, -9.0));
        logits
    }

    pub fn run<B: Inspect>(&self, backend: &mut B, is_reference: bool) -> Result<Vec<Block>> {
        let (&Self { routing, hidden, width, .. }, most) =
            (self, self.tokens.iter().copied().fold(DISTINCT, usize::max));
        let matrices =
            [self.load(backend, self.form.gate, [width, hidden])?, self.load(backend, None, [hidden, width])?];
        let heads = Heads { query: 1, kv: 1, size: 64 };
        let limits =
            Limits { tokens: most, sequences: 1, picks: 1, context_tokens: most, vocabulary: 1, heads, drafts: false };
        let (mut step, norm) = (backend.new_step(&limits)?, backend.load_norm(&norm_weights(1, hidden), 1e-6)?);
        let scales = (!routing.normalized).then(|| backend.load_sums(&norm_weights(3, routing.experts))).transpose()?;
        let (mut sums, mut stream) = (backend.new_sums(most, hidden)?, backend.new_stream(most, hidden)?);
        // The norm makes rows of these that e4m3 holds exactly. No matrix has their seed, or its rows would be theirs.
        let unweighted =
            exact_in_fp8(2000, DISTINCT, hidden, false).into_iter().zip(norm_weights(1, hidden).into_iter().cycle());
        let (starts, all_logits): (Vec<f32>, _) =
            (unweighted.map(|(x, weight)| x / weight / 16.0).collect(), self.logits());
        let mut logits = backend.new_sums(most, all_logits.len() / DISTINCT)?;

        // Adding a product of zeros leaves the stream as it is, and its norm as a model's last layer would.
        let values = Values::Random { seed: 0, deviation: 1.0, first_row: 0 };
        let weights = Weights::Dense(Dense { values, rows: hidden, width: 64, columns: 0..64, quant: None });
        let (last, mut zeros) =
            (backend.load_matrix(&[Part { weights, bias: None }], Stacking::Rows)?, backend.new_buffer(most, 64)?);

        let mut compute = |start: &[f32], routers: &[f32]| -> Result<[Vec<f32>; 2]> {
            let tokens = vec![Token::Known(0); start.len() / hidden];
            let sequence = Sequence { start: 0, tokens, pages: vec![0; most], picks: Vec::new() };
            backend.load_step(&mut step, &Batch { sequences: vec![sequence] })?;
            backend.write_sums(&mut logits, routers)?;
            backend.write_sums(&mut sums, start)?;
            backend.start_stream(&sums, &norm, &mut stream)?;
            backend.write_buffer(&mut zeros, &vec![0.0; start.len() / hidden * 64])?;
            backend.linear(Input::Plain(&zeros), &last, Output::Residual(&mut stream, &norm))?;
            backend.write_sums(&mut sums, &vec![f32::NAN; start.len()])?;
            let layer = || Experts::new(routing, &logits, scales.as_ref(), &matrices);
            backend.experts(&step, layer(), &mut stream, Mixed::Sums(&mut sums))?;
            backend.experts(&step, layer(), &mut stream, Mixed::Update(Update::adding(None, 1.0, Some(&norm))))?;
            Ok([backend.read_sums(&sums)?, backend.read_stream(&stream)?])
        };
        let once = is_reference.then(|| compute(&starts, &all_logits)).transpose()?;
        let mut blocks = Vec::new();
        for &tokens in self.tokens {
            let results = match &once {
                Some(once) => once.each_ref().map(|values| spread(values, tokens)),
                None => compute(&spread(&starts, tokens), &spread(&all_logits, tokens))?,
            };
            for (kind, values) in ["sums", "stream"].into_iter().zip(results) {
                let block = |(token, row): (usize, &[f32])| Block {
                    label: format!("{kind} of row {}", row_of(token)),
                    width: hidden,
                    values: row.to_vec(),
                };
                blocks.extend(values.chunks(hidden).enumerate().map(block));
            }
        }
        Ok(blocks)
    }
}
