//! Linear layers in every format, with each thing that can follow them, on both sides of every switch of kernels.

use std::fmt;

use half::{bf16, f16};

use super::{Block, exact_in_fp8, noise, norm_weights};
use crate::BlockType::{self, *};
use crate::inspect::Inspect;
use crate::numerics::{hash, random_weight};
use crate::{
    Activation, Addend, AnyPart, Blocks, Code, Dense, Dtype, Input, LayerInput, MatrixForm, Output, Part, Quant,
    Quantized, Result, Stacking, Update, Values, Weights,
};

/// Tokens are drawn from this many different rows, so that the reference stays quick at any batch.
const DISTINCT: usize = 11;
/// One past and at each tile and switch, for small matrices.
const AWKWARD_TOKENS: &[usize] = &[1, 2, 3, 8, 9, 16, 17, 41, 64, 65, 129, 300];
const FEW_TOKENS: &[usize] = &[1, 7, 33, 130];
const REAL_TOKENS: &[usize] = &[1, 8, 64, 256, 2048];

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Made on the device.
    Random(Option<Quant>),
    /// The same, in FP8 with a scale for each block.
    Blocks,
    /// Columns cut out of wider rows, as a rank gets them.
    Cut(Dtype, Option<Quant>),
    /// Codes from a checkpoint, in groups of the given size.
    Published(Code, usize),
    /// int4 whose columns belong to groups at random.
    Shuffled,
    /// Blocks of these types, part by part, cut from wider rows at this column.
    Packed([BlockType; 3], usize),
    /// Each part in another format.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// Three parts with biases, stored.
    Qkv,
    SwiGlu,
    GeGlu,
    Logits,
    CappedLogits,
    /// Stored, and then gates a layer's own input.
    LayerGate,
    /// Updates the stream, which a second layer then reads through its norm.
    Residual,
    /// The same, but the product passes a norm of its own and the stream is scaled; then once more with no norm after.
    NormedResidual,
}

pub struct Case {
    kind: Kind,
    role: Role,
    outputs: usize,
    inputs: usize,
    tokens: &'static [usize],
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "linear {}x{} {:?} {:?}", self.outputs, self.inputs, self.role, self.kind)
    }
}

pub fn cases(real_shapes: bool) -> Vec<Case> {
    let case = |kind, role, outputs, inputs, tokens| Case { kind, role, outputs, inputs, tokens };
    let int4 = |group| Some(Quant::Int4 { group });
    let mut cases = vec![
        case(Kind::Random(None), Role::Qkv, 960, 576, AWKWARD_TOKENS),
        case(Kind::Random(int4(128)), Role::Residual, 250, 1152, AWKWARD_TOKENS),
        case(Kind::Random(Some(Quant::Fp8)), Role::SwiGlu, 2100, 2000, AWKWARD_TOKENS),
        case(Kind::Cut(Dtype::F32, None), Role::Logits, 1001, 100, FEW_TOKENS),
        case(Kind::Cut(Dtype::F16, Some(Quant::Int8)), Role::Residual, 576, 1000, FEW_TOKENS),
        case(Kind::Cut(Dtype::Bf16, int4(64)), Role::SwiGlu, 256, 576, FEW_TOKENS),
        case(Kind::Published(Code::Int4, 128), Role::Qkv, 384, 512, FEW_TOKENS),
        case(Kind::Published(Code::Fp8, 128), Role::SwiGlu, 200, 448, FEW_TOKENS),
        case(Kind::Shuffled, Role::Residual, 128, 320, FEW_TOKENS),
        case(Kind::Mixed, Role::Qkv, 330, 256, &[2, 33]),
        case(Kind::Mixed, Role::SwiGlu, 100, 256, &[2, 33]),
        case(Kind::Random(None), Role::GeGlu, 704, 1152, FEW_TOKENS),
        // Just over a wave of an H100 or H200.
        case(Kind::Random(int4(128)), Role::Qkv, 17_100, 256, &[33]),
        // Tall tiles at each width's kind of registers, and tiles that overlap.
        case(Kind::Random(int4(128)), Role::SwiGlu, 14_336, 512, &[24, 48, 104]),
        case(Kind::Random(int4(256)), Role::SwiGlu, 9728, 512, &[1, 40, 72, 160]),
        case(Kind::Blocks, Role::SwiGlu, 2100, 2000, AWKWARD_TOKENS),
        // Tiles that are scaled in two turns.
        case(Kind::Blocks, Role::SwiGlu, 8192, 512, &[193, 224, 225, 256, 500]),
        case(Kind::Mixed, Role::GeGlu, 100, 256, &[2, 33]),
        case(Kind::Random(None), Role::NormedResidual, 1100, 640, FEW_TOKENS),
        case(Kind::Random(None), Role::CappedLogits, 1001, 128, &[2, 33]),
        case(Kind::Random(int4(64)), Role::SwiGlu, 200, 256, FEW_TOKENS),
        case(Kind::Random(None), Role::Logits, 257, 2048, AWKWARD_TOKENS),
        case(Kind::Random(None), Role::LayerGate, 300, 128, &[2, 33]),
    ];
    let types = [
        (Role::Qkv, [Q4_K, Q4_K, Q6_K], 128),
        (Role::Qkv, [Q2_K, Q3_K, Q5_K], 0),
        (Role::Qkv, [Q4_K, IQ4_XS, Q6_K], 96),
        (Role::Qkv, [Q4_0, Q5_1, Q8_0], 32),
        (Role::Qkv, [Q4_1, IQ4_NL, MXFP4], 0),
        (Role::SwiGlu, [NVFP4; 3], 32),
        (Role::Residual, [Q5_0; 3], 0),
    ];
    cases.extend(types.map(|(role, types, cut)| case(Kind::Packed(types, cut), role, 768, 640 - cut, &[1, 8, 130])));
    if real_shapes {
        for (role, outputs, inputs, kind) in [(Role::SwiGlu, 14336, 4096, Q4_K), (Role::Residual, 4096, 14336, Q6_K)] {
            cases.insert(0, case(Kind::Packed([kind; 3], 0), role, outputs, inputs, REAL_TOKENS));
        }
        let llama_8b = [(Role::SwiGlu, 14336, 4096), (Role::Residual, 4096, 14336), (Role::Qkv, 6144, 4096)];
        let gemma_12b = [(Role::GeGlu, 15360, 3840), (Role::NormedResidual, 3840, 15360), (Role::Qkv, 8704, 3840)];
        let gemma_31b = [(Role::NormedResidual, 5376, 16384)];
        let qwen_7b = [(Role::Residual, 3584, 18944), (Role::Qkv, 4608, 3584)];
        let phi_mini = [(Role::SwiGlu, 8192, 3072)];
        let (int8, fp8) = (Some(Quant::Int8), Some(Quant::Fp8));
        let models: [(&[_], &[_]); 5] = [
            (&llama_8b, &[None, int8, fp8, int4(128)]),
            (&gemma_12b, &[None, int4(128)]),
            (&gemma_31b, &[fp8]),
            (&qwen_7b, &[int4(64)]),
            (&phi_mini, &[int8]),
        ];
        for (role, outputs, inputs) in [(Role::Residual, 5120, 17408), (Role::SwiGlu, 17408, 5120)] {
            cases.insert(0, case(Kind::Blocks, role, outputs, inputs, REAL_TOKENS));
        }
        for (layer, quants) in models {
            for (&(role, outputs, inputs), &quant) in
                layer.iter().flat_map(|shape| quants.iter().map(move |quant| (shape, quant)))
            {
                cases.insert(0, case(Kind::Random(quant), role, outputs, inputs, REAL_TOKENS));
            }
        }
    }
    cases
}

/// Which of the distinct rows a token has.
fn row_of(token: usize) -> usize {
    (hash(7, token as u64) % DISTINCT as u64) as usize
}

fn spread(distinct: &[f32], tokens: usize) -> Vec<f32> {
    let width = distinct.len() / DISTINCT;
    (0..tokens).flat_map(|token| &distinct[row_of(token) * width..][..width]).copied().collect()
}

fn published(code: Code, rows: usize, group_of_column: Vec<u32>, seed: u64, deviation: f32) -> Quantized {
    let groups = group_of_column.iter().max().map_or(0, |&last| last as usize + 1);
    let draw = |salt: u64, index: usize| hash(seed + salt, index as u64);
    let (spread, byte): (f32, fn(u64) -> u8) = match code {
        Code::Int4 => (6.0, |bits| bits as u8 & 15),
        Code::Int8 => (74.0, |bits| bits as u8),
        Code::Fp8 => (100.0, |bits| (bits % 127) as u8 | (bits >> 32) as u8 & 0x80),
    };
    let scale = |index| f16::from_f32((1.0 + random_weight(seed, index as u64, 0.3)) * deviation / spread).to_f32();
    Quantized {
        code,
        rows,
        codes: (0..rows * group_of_column.len()).map(|index| byte(draw(100, index))).collect(),
        group_of_column,
        groups,
        scales: (0..rows * groups).map(scale).collect(),
        zeros: (0..rows * groups).filter(|_| code == Code::Int4).map(|index| (draw(200, index) % 17) as u8).collect(),
    }
}

impl Case {
    pub fn checks_invariance(&self) -> bool {
        self.tokens == AWKWARD_TOKENS || (self.tokens == REAL_TOKENS && matches!(self.kind, Kind::Random(None)))
    }

    fn load<B: Inspect>(&self, backend: &mut B) -> Result<B::Matrix> {
        const CUT_FROM: usize = 96;
        let (heights, stacking) = match self.role {
            Role::Qkv => {
                (vec![self.outputs - self.outputs / 6 * 2, self.outputs / 6, self.outputs / 6], Stacking::Rows)
            }
            Role::SwiGlu | Role::GeGlu => (vec![self.outputs; 2], Stacking::SwiGlu),
            _ => (vec![self.outputs], Stacking::Rows),
        };
        let (columns, deviation) = (self.inputs, (self.inputs as f32).sqrt().recip());
        let cut_width = (CUT_FROM + columns).next_multiple_of(64);
        let bytes: Vec<u8> = match self.kind {
            Kind::Cut(dtype, _) => {
                let encode = |value: f32| match dtype {
                    Dtype::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
                    Dtype::F16 => f16::from_f32(value * 1.003).to_le_bytes().to_vec(),
                    Dtype::F32 => (value * 1.003).to_le_bytes().to_vec(),
                };
                noise(2, (self.outputs + 1) * cut_width, deviation).into_iter().flat_map(encode).collect()
            }
            _ => Vec::new(),
        };
        let part = |(index, &rows): (usize, &usize)| {
            let seed = 10 + index as u64;
            let kind = match self.kind {
                Kind::Mixed => [Kind::Shuffled, Kind::Random(None), Kind::Published(Code::Int8, columns)][index],
                Kind::Blocks => Kind::Random(Some(Quant::Fp8)),
                kind => kind,
            };
            let codes = |code, group_of: &dyn Fn(u32) -> u32| {
                Weights::Quantized(published(code, rows, (0..columns as u32).map(group_of).collect(), seed, deviation))
            };
            let bias = (self.role != Role::Logits && self.tokens != REAL_TOKENS).then(|| noise(seed, rows, 0.5));
            let weights = match kind {
                Kind::Packed(types, cut) => {
                    let (width, kept) =
                        ((cut + columns).next_multiple_of(256), std::iter::once(cut..cut + columns).collect());
                    return AnyPart::Blocks(Blocks::random(types[index], seed, deviation, 0..rows, width, kept), bias);
                }
                Kind::Random(quant) => {
                    let values = Values::Random { seed, deviation, first_row: index };
                    Weights::Dense(Dense { values, rows, width: columns, columns: 0..columns, quant })
                }
                Kind::Cut(dtype, quant) => {
                    let values = Values::Stored { dtype, bytes: &bytes[index * cut_width * dtype.size()..] };
                    Weights::Dense(Dense {
                        values,
                        rows,
                        width: cut_width,
                        columns: CUT_FROM..CUT_FROM + columns,
                        quant,
                    })
                }
                Kind::Published(code, size) => codes(code, &|column| column / size as u32),
                _ => codes(Code::Int4, &|column| (hash(3, column.into()) % 5) as u32),
            };
            AnyPart::Weights(Part { weights, bias })
        };
        let parts: Vec<_> = heights.iter().enumerate().map(part).collect();
        let gate = if self.role == Role::GeGlu { Some(Activation::GeluTanh) } else { MatrixForm::of(stacking).gate };
        backend.load_matrix_as(&parts, MatrixForm::new(gate, matches!(self.kind, Kind::Blocks)))
    }

    pub fn run<B: Inspect>(&self, backend: &mut B, is_reference: bool) -> Result<Vec<Block>> {
        let (most, width) = (self.tokens.iter().copied().fold(DISTINCT, usize::max), self.outputs);
        let matrix = self.load(backend)?;
        let reader = Case { kind: Kind::Random(None), role: Role::Logits, outputs: 128, inputs: width, tokens: &[] };
        let reader = reader.load(backend)?;
        let norms =
            [backend.load_norm(&norm_weights(4, width), 1e-5)?, backend.load_norm(&norm_weights(5, width), 0.5)?];
        let (mut x, mut stored) = (backend.new_buffer(most, self.inputs)?, backend.new_buffer(most, width)?);
        let (mut sums, mut read) = (backend.new_sums(most, width)?, backend.new_sums(most, 128)?);
        let mut all_inputs = [backend.new_sums(most, 2 * width)?, backend.new_sums(most, 2 * width)?];
        let mut stream = backend.new_stream(most, width)?;
        // A stream rounds such a matrix's inputs itself.
        let mut source = matches!(self.kind, Kind::Random(Some(Quant::Fp8)))
            .then(|| Ok((backend.new_sums(most, self.inputs)?, backend.new_stream(most, self.inputs)?)))
            .transpose()?;
        let (distinct_x, distinct_start) = (
            exact_in_fp8(1, DISTINCT, self.inputs, matches!(self.kind, Kind::Blocks)),
            noise(6, DISTINCT * width, 2.0),
        );

        let mut compute = |x_values: &[f32], start: &[f32]| -> Result<Vec<(usize, Vec<f32>)>> {
            backend.write_buffer(&mut x, x_values)?;
            let poison = vec![f32::NAN; start.len()];
            Ok(match self.role {
                Role::Qkv | Role::SwiGlu | Role::GeGlu | Role::LayerGate => {
                    backend.write_buffer(&mut stored, &poison)?;
                    let mut input = Input::Plain(&x);
                    if let Some((sums, stream)) = &mut source {
                        backend.write_sums(sums, x_values)?;
                        backend.update_stream(Addend::Sums(sums), Update::starting(1.0, None), stream)?;
                        input = Input::Normed(stream);
                    }
                    backend.linear(input, &matrix, Output::Store(&mut stored))?;
                    if self.role == Role::LayerGate {
                        for (all, shift) in all_inputs.iter_mut().zip([1, 2]) {
                            let rows = start
                                .chunks(width)
                                .flat_map(|row| row.iter().cycle().skip(shift).step_by(7).take(2 * width));
                            backend.write_sums(
                                all,
                                &rows
                                    .enumerate()
                                    .map(|(at, value)| value + (at / width % 2) as f32)
                                    .collect::<Vec<_>>(),
                            )?;
                        }
                        let input = LayerInput::new(&all_inputs[0], 0.6, &all_inputs[1], &norms[1], 1);
                        backend.gate_by_layer_input(&mut stored, input)?;
                    }
                    vec![(width, backend.read_buffer(&stored)?)]
                }
                Role::Logits | Role::CappedLogits => {
                    backend.write_sums(&mut sums, &poison)?;
                    backend.linear(Input::Plain(&x), &matrix, Output::Sums(&mut sums))?;
                    if self.role == Role::CappedLogits {
                        backend.cap_logits(&mut sums, 1.5)?;
                    }
                    vec![(width, backend.read_sums(&sums)?)]
                }
                Role::Residual => {
                    backend.write_sums(&mut sums, start)?;
                    backend.start_stream(&sums, &norms[0], &mut stream)?;
                    backend.add_to_stream(&sums, &norms[0], &mut stream)?;
                    backend.linear(Input::Plain(&x), &matrix, Output::Residual(&mut stream, &norms[1]))?;
                    backend.linear(Input::Normed(&stream), &reader, Output::Sums(&mut read))?;
                    vec![(width, backend.read_stream(&stream)?), (128, backend.read_sums(&read)?)]
                }
                Role::NormedResidual => {
                    backend.write_sums(&mut sums, start)?;
                    backend.update_stream(Addend::Sums(&sums), Update::starting(0.7, None), &mut stream)?;
                    let mut results = Vec::new();
                    for next in [Some(&norms[0]), None] {
                        let update = Update::adding(Some(&norms[1]), 1.3, next);
                        backend.update_stream(Addend::Product(&x, &matrix), update, &mut stream)?;
                        backend.linear(Input::Normed(&stream), &reader, Output::Sums(&mut read))?;
                        results.extend([(width, backend.read_stream(&stream)?), (128, backend.read_sums(&read)?)]);
                    }
                    results
                }
            })
        };
        let once = is_reference.then(|| compute(&distinct_x, &distinct_start)).transpose()?;
        let mut blocks = Vec::new();
        for &tokens in self.tokens {
            let results = match &once {
                Some(once) => once.iter().map(|(width, values)| (*width, spread(values, tokens))).collect(),
                None => compute(&spread(&distinct_x, tokens), &spread(&distinct_start, tokens))?,
            };
            blocks.extend(results.into_iter().map(|(width, values)| Block {
                label: format!("{tokens} tokens, {width} wide"),
                width,
                values,
            }));
        }
        Ok(blocks)
    }

    /// Equal inputs must have given equal bits, in whatever row of whatever batch.
    pub fn check_invariance(&self, blocks: &[Block]) -> std::result::Result<(), String> {
        let kinds = blocks.len() / self.tokens.len();
        let mut first_seen = vec![None; kinds * DISTINCT];
        for (index, block) in blocks.iter().enumerate() {
            for (token, row) in block.values.chunks(block.width).enumerate() {
                if *first_seen[index % kinds * DISTINCT + row_of(token)].get_or_insert(row) != row {
                    return Err(format!("{}: row {token} depends on its batch", block.label));
                }
            }
        }
        Ok(())
    }
}
