//! The CPU's weights: in the checkpoint's precision or as codes, in panels of [`LANES`] rows.
//!
//! A panel is one piece of memory: its scales and minimums, then its codes. In each, the rows' values for one column lie
//! side by side. Codes of under eight bits come in a word for each row and eight columns, and after every four such, a
//! word for each further bit.

use half::f16;

use super::simd::{Isa, LANES, STRANDS, each_strand};
use crate::blocks::{RUN, e2m1};
use crate::numerics::narrow_to_fp8;
use crate::parallel::for_each_in_parallel;
use crate::quantize::Settled;
use crate::{BlockType, Blocks, Code, Dense, Dtype, Quantized, Values, Weights};

const LINE_BYTES: usize = 64;
/// Of a word for each row of a panel.
const WORDS_BYTES: usize = 4 * LANES;
/// How far ahead of its use a panel is asked for.
const PREFETCH_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Number {
    F32,
    F16,
    Bf16,
    Int8,
    Fp8,
    Power,
}

impl Number {
    #[inline(always)]
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Int8 | Self::Fp8 | Self::Power => 1,
        }
    }

    #[inline(always)]
    pub fn load<I: Isa>(self, isa: I, bytes: &[u8]) -> I::Floats {
        match self {
            Self::F32 => isa.floats(bytemuck::pod_read_unaligned(&bytes[..4 * LANES])),
            Self::F16 => isa.f16s(bytes),
            Self::Bf16 => isa.bf16s(bytes),
            Self::Int8 => isa.i8s(bytes),
            Self::Fp8 => isa.fp8s(bytes),
            Self::Power => isa.powers(bytes),
        }
    }

    /// The type holds the value exactly.
    #[inline(always)]
    fn store(self, value: f32, to: &mut [u8]) {
        match self {
            Self::F32 => to[..4].copy_from_slice(&value.to_le_bytes()),
            Self::F16 => to[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => to[..2].copy_from_slice(&value.to_le_bytes()[2..]),
            Self::Int8 => to[0] = value as i8 as u8,
            Self::Fp8 => to[0] = narrow_to_fp8(value),
            Self::Power => to[0] = (value.to_bits() >> 23) as u8,
        }
    }
}

/// A number for each row of a panel and every `1 << shift` columns.
#[derive(Clone, Copy)]
struct Plane {
    number: Number,
    shift: u32,
    offset: usize,
}

impl Plane {
    #[inline(always)]
    fn at(self, column: usize) -> usize {
        self.offset + (column >> self.shift) * LANES * self.number.size()
    }

    #[inline(always)]
    fn get<I: Isa>(self, isa: I, panel: &[u8], column: usize) -> I::Floats {
        self.number.load(isa, &panel[self.at(column)..])
    }

    #[inline(always)]
    fn set(self, panel: &mut [u8], lane: usize, column: usize, value: f32) {
        self.number.store(value, &mut panel[self.at(column) + lane * self.number.size()..]);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Codes {
    Numbers(Number),
    /// Unsigned, of four bits and so many more.
    Nibbles(usize),
    Fp4,
}

/// A weight is `(code - zero) * scale * unit - minimum * unit`, times the factor. What is absent changes nothing.
#[derive(Clone, Copy, Default)]
struct Scaling {
    scales: Option<Plane>,
    zeros: Option<Plane>,
    /// Stands for every zero.
    centre: f32,
    minimums: Option<Plane>,
    /// Of scales and of minimums, in F16.
    units: [Option<Plane>; 2],
    factor: f32,
}

pub struct Packed {
    /// Stored columns in a row: a multiple of [`RUN`].
    pub stride: usize,
    /// The input that each stored column meets, if they were reordered.
    pub order: Option<Vec<u32>>,
    codes: Codes,
    scaling: Scaling,
    first_code: usize,
    bytes: Vec<u8>,
}

/// Takes a panel's weights, [`STRANDS`] columns at a time.
pub trait Sink<I: Isa> {
    fn take(&mut self, isa: I, first_column: usize, weights: [I::Floats; STRANDS]);
}

impl Packed {
    fn empty(columns: usize, codes: Codes) -> Self {
        let (stride, scaling) = (columns.next_multiple_of(RUN), Scaling { factor: 1.0, ..Scaling::default() });
        Self { stride, order: None, codes, scaling, first_code: 0, bytes: Vec::new() }
    }

    /// Makes room for a plane with a number for every so many `columns`.
    fn plane(&mut self, number: Number, columns: usize) -> Plane {
        let plane = Plane { number, shift: columns.ilog2(), offset: self.first_code };
        self.first_code = plane.at(self.stride.next_multiple_of(columns));
        plane
    }

    #[inline(always)]
    fn run_bytes(codes: Codes) -> usize {
        LANES
            * match codes {
                Codes::Numbers(number) => RUN * number.size(),
                Codes::Nibbles(high_bits) => RUN / 8 * (4 + high_bits),
                Codes::Fp4 => RUN / 2,
            }
    }

    #[inline(always)]
    fn panel_bytes(&self) -> usize {
        self.first_code + self.stride / RUN * Self::run_bytes(self.codes)
    }

    /// Calls `write` with each row's panel, lane and number.
    fn filled(self, rows: usize, write: impl Fn(&Self, &mut [u8], usize, usize) + Sync) -> Self {
        let mut bytes = vec![0; rows.div_ceil(LANES) * self.panel_bytes()];
        super::machine::prefer_huge_pages(&mut bytes);
        let threads = bytes.len().div_ceil(256 << 10);
        for_each_in_parallel(bytes.chunks_mut(self.panel_bytes()).enumerate(), threads, |(index, panel)| {
            (index * LANES..rows.min((index + 1) * LANES)).for_each(|row| write(&self, panel, row % LANES, row));
        });
        Self { bytes, ..self }
    }

    /// Stores a run of a row's codes, which have a byte each.
    fn set_codes(&self, panel: &mut [u8], lane: usize, run: usize, codes: &[u8; RUN]) {
        let to = &mut panel[self.first_code + run * Self::run_bytes(self.codes)..][..Self::run_bytes(self.codes)];
        if let Codes::Numbers(_) = self.codes {
            return to[lane..].iter_mut().step_by(LANES).zip(codes).for_each(|(to, &code)| *to = code);
        }
        let (high_bits, mut words) = (to.len() / WORDS_BYTES - 4, [0_u32; 6]);
        for (column, &code) in codes.iter().enumerate() {
            let (word, bit) = high_place(column, high_bits);
            words[column / 8] |= u32::from(code & 15) << (column % 8 * 4);
            words[word] |= u32::from(code >> 4) << bit;
        }
        for (line, word) in to.chunks_mut(WORDS_BYTES).zip(words) {
            line[4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }

    pub fn new(weights: &Weights, fp4: bool) -> Self {
        match weights.settle() {
            Settled::Dense(dense) => Self::from_dense(dense),
            Settled::Quantized(quantized) => Self::from_codes(&quantized, fp4),
        }
    }

    fn from_dense(dense: &Dense) -> Self {
        let number = match dense.values {
            Values::Stored { dtype: Dtype::F32, .. } => Number::F32,
            Values::Stored { dtype: Dtype::F16, .. } => Number::F16,
            _ => Number::Bf16,
        };
        let plane = Plane { number, shift: 0, offset: 0 };
        Self::empty(dense.columns.len(), Codes::Numbers(number)).filled(dense.rows, |_, panel, lane, row| {
            let values = &dense.whole_row(row)[dense.columns.clone()];
            values.iter().enumerate().for_each(|(column, &value)| plane.set(panel, lane, column, value));
        })
    }

    fn from_codes(quantized: &Quantized, fp4: bool) -> Self {
        let grouping = quantized.grouping();
        let codes = match quantized.code {
            Code::Int4 if fp4 => Codes::Fp4,
            Code::Int4 => Codes::Nibbles(0),
            Code::Int8 => Codes::Numbers(Number::Int8),
            Code::Fp8 => Codes::Numbers(Number::Fp8),
        };
        let mut packed = Self::empty(grouping.order.as_ref().map_or(quantized.group_of_column.len(), Vec::len), codes);
        let are_bf16 = quantized.scales.iter().all(|scale| scale.to_bits() << 16 == 0);
        let number = if codes == Codes::Fp4 {
            Number::Power
        } else if are_bf16 {
            Number::Bf16
        } else {
            Number::F32
        };
        let scales = packed.plane(number, grouping.size);
        let zeros = (codes == Codes::Nibbles(0)).then(|| packed.plane(Number::Int8, grouping.size));
        packed.scaling = Scaling { scales: Some(scales), zeros, ..packed.scaling };
        let packed = packed.filled(quantized.rows, |packed, panel, lane, row| {
            let mut codes = quantized.ordered_row(row, &grouping).into_owned();
            codes.resize(packed.stride, 0);
            codes.as_chunks().0.iter().enumerate().for_each(|(run, codes)| packed.set_codes(panel, lane, run, codes));
            for (group, (scale, zero)) in quantized.run_scales(row, &grouping.runs).enumerate() {
                scales.set(panel, lane, group * grouping.size, scale);
                zeros.inspect(|zeros| zeros.set(panel, lane, group * grouping.size, zero.into()));
            }
        });
        Self { order: grouping.order, ..packed }
    }

    pub fn from_blocks(blocks: &Blocks) -> Self {
        let kind = blocks.kind;
        let (codes, number) = match (kind, kind.code_bits()) {
            (BlockType::MXFP4, _) => (Codes::Fp4, Number::Power),
            (BlockType::NVFP4, _) => (Codes::Fp4, Number::Fp8),
            (_, bits) => (
                if bits == 8 { Codes::Numbers(Number::Int8) } else { Codes::Nibbles(bits.saturating_sub(4)) },
                if kind.weights() == RUN { Number::F16 } else { Number::Int8 },
            ),
        };
        let mut packed = Self::empty(blocks.columns(), codes);
        let (kinds, unit_columns) = (1 + usize::from(kind.has_minimums()), blocks.cut_columns());
        let steps = [0, 1].map(|which| (which < kinds).then(|| packed.plane(number, kind.group())));
        let units = [0, 1]
            .map(|which| (which < kinds && number == Number::Int8).then(|| packed.plane(Number::F16, unit_columns)));
        let centre = if matches!(codes, Codes::Nibbles(_)) && kinds == 1 { 1 << (kind.code_bits() - 1) } else { 0 };
        let [scales, minimums] = steps;
        packed.scaling =
            Scaling { scales, zeros: None, centre: f32::from(centre), minimums, units, factor: blocks.factor };
        packed.filled(blocks.rows, |packed, panel, lane, row| {
            blocks.for_each_run(row, |run, values, factors| {
                let fp4 = codes == Codes::Fp4;
                packed.set_codes(
                    panel,
                    lane,
                    run,
                    &values.map(|code| if fp4 { e2m1(code) } else { (code + centre) as u8 }),
                );
                for (half, which) in (0..RUN / kind.group()).flat_map(|half| (0..kinds).map(move |which| (half, which)))
                {
                    let (column, whole) = (run * RUN + half * kind.group(), factors.of_half(half)[which]);
                    let step =
                        units[which].map_or(if fp4 { 2.0 * whole } else { whole }, |_| factors.steps[half][which]);
                    steps[which].inspect(|steps| steps.set(panel, lane, column, step));
                    units[which].inspect(|units| units.set(panel, lane, column, factors.units[which]));
                }
            });
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Gives `sink` every column of a panel, in order.
    #[inline(always)]
    pub fn unpack<I: Isa, S: Sink<I>>(&self, isa: I, panel: usize, sink: S) -> S {
        // Each arm is compiled for its own codes.
        macro_rules! for_codes {
            ($($variant:ident $(($($inner:tt)*))?),*) => {
                match self.codes {
                    $(Codes::$variant $(($($inner)*))? => isa.piece(
                        #[inline(always)]
                        move || self.unpack_as(Codes::$variant $(($($inner)*))?, isa, panel, sink),
                    ),)*
                    _ => unreachable!("no codes are stored so"),
                }
            };
        }
        use Number::*;
        for_codes!(
            Numbers(F32),
            Numbers(F16),
            Numbers(Bf16),
            Numbers(Int8),
            Numbers(Fp8),
            Nibbles(0),
            Nibbles(1),
            Nibbles(2),
            Fp4
        )
    }

    #[inline(always)]
    fn unpack_as<I: Isa, S: Sink<I>>(&self, codes: Codes, isa: I, panel: usize, mut sink: S) -> S {
        let panel = &self.bytes[panel * self.panel_bytes()..][..self.panel_bytes()];
        let is_scaled = !matches!(codes, Codes::Numbers(Number::F32 | Number::F16 | Number::Bf16));
        let shift = self.scaling.scales.map_or(0, |scales| scales.shift);
        let (mut ahead, step) = (panel.as_ptr().wrapping_add(PREFETCH_BYTES), panel.len() / (self.stride / RUN));
        let mut factors = [isa.splat(0.0); 2];
        for (index, run) in panel[self.first_code..].chunks_exact(Self::run_bytes(codes)).enumerate() {
            for line in 0..step.div_ceil(LINE_BYTES) {
                isa.prefetch(ahead.wrapping_add(line * LINE_BYTES));
            }
            ahead = ahead.wrapping_add(step);
            for half in 0..2 {
                let first = index * RUN + half * RUN / 2;
                if is_scaled && first.trailing_zeros() >= shift {
                    factors = self.scaling.at(isa, panel, first);
                }
                macro_rules! quarter {
                    ($($odd:literal),*) => {$(
                        let mut weights = columns(codes, isa, run, 2 * half + $odd);
                        if is_scaled {
                            weights = each_strand!(strand => isa.mul_add(weights[strand], factors[0], factors[1]));
                        }
                        sink.take(isa, first + $odd * STRANDS, weights);
                    )*};
                }
                quarter!(0, 1);
            }
        }
        sink
    }
}

/// The codes of a quarter of a run.
#[inline(always)]
fn columns<I: Isa>(codes: Codes, isa: I, run: &[u8], quarter: usize) -> [I::Floats; STRANDS] {
    if let Codes::Numbers(number) = codes {
        let size = LANES * number.size();
        let bytes = &run[quarter * STRANDS * size..][..STRANDS * size];
        return each_strand!(strand => number.load(isa, &bytes[strand * size..]));
    }
    let low = isa.words(&run[quarter * WORDS_BYTES..]);
    match codes {
        Codes::Nibbles(bits @ 1..) => {
            // The even columns are joined with their high bits at once, each in a byte, and so are the odd ones.
            let mut joined = [low; 2];
            for (odd, joined) in joined.iter_mut().enumerate() {
                let (word, bit) = high_place(quarter * STRANDS + odd, bits);
                let high = isa.words(&run[word * WORDS_BYTES..]);
                let high = isa.field(high, (bit + 28) % 32, ((1 << bits) - 1) * 0x1010_1010);
                *joined = isa.or(high, isa.field(low, 4 * odd as u32, 0x0f0f_0f0f));
            }
            each_strand!(strand => isa.integers(isa.field(joined[strand % 2], strand as u32 / 2 * 8, 255)))
        }
        Codes::Fp4 => each_strand!(strand => isa.fp4s(isa.field(low, 4 * strand as u32, 15))),
        _ => each_strand!(strand => isa.integers(isa.field(low, 4 * strand as u32, 15))),
    }
}

/// The word of a run, and the bit of it, where a column's high `bits` begin: in the same byte as its low four.
#[inline(always)]
fn high_place(column: usize, bits: usize) -> (usize, u32) {
    let place = (column / 8 * 2 + column % 2) * bits;
    (4 + place / 8, (column % 8 / 2 * 8 + place % 8) as u32)
}

impl Scaling {
    /// What multiplies the codes from `column` on, and what is then added.
    #[inline(always)]
    fn at<I: Isa>(&self, isa: I, panel: &[u8], column: usize) -> [I::Floats; 2] {
        let scale = self.product(isa, panel, column, self.scales, 0);
        let subtracted = match self.zeros {
            _ if self.minimums.is_some() => self.product(isa, panel, column, self.minimums, 1),
            Some(zeros) => isa.mul(zeros.get(isa, panel, column), scale),
            None => isa.mul(isa.splat(self.centre), scale),
        };
        [scale, isa.mul(subtracted, isa.splat(-1.0))]
    }

    #[inline(always)]
    fn product<I: Isa>(&self, isa: I, panel: &[u8], column: usize, steps: Option<Plane>, which: usize) -> I::Floats {
        let mut product = isa.splat(self.factor);
        if let Some(steps) = steps {
            product = isa.mul(product, steps.get(isa, panel, column));
        }
        if let Some(units) = self.units[which] {
            product = isa.mul(product, isa.f16s(&panel[units.at(column)..]));
        }
        product
    }
}
