//! The CPU's matrix product. A few tokens meet each panel as it is unpacked; for more, a block of panels is unpacked once.
//! Both sum in the same order, so a token's result does not depend on its batch.

use std::cell::RefCell;

use super::packed::{Packed, Sink};
use super::simd::{Isa, Kernel, LANES, STRANDS, each_strand, total};

/// The rows that are unpacked together.
pub const BLOCK_ROWS: usize = BLOCK_PANELS * LANES;
const BLOCK_PANELS: usize = 4;
pub const TILE_TOKENS: usize = 6;
/// Up to this many, unpacking for each token is faster than a tile.
const FEW_TOKENS: usize = 3;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([f32; LANES]);

thread_local! {
    /// A block as `[strand][column of the strand][panel]`, and then room for a tile's sums.
    static UNPACKED: RefCell<Vec<[Line; BLOCK_PANELS]>> = const { RefCell::new(Vec::new()) };
}

/// Some rows of a matrix times every token.
pub struct Product<'a> {
    pub matrix: &'a Packed,
    /// From a multiple of [`BLOCK_ROWS`].
    pub rows: std::ops::Range<usize>,
    /// `[tokens, stride]`, or more.
    pub inputs: &'a [f32],
    /// Those rows' results, for each token.
    pub out: Vec<&'a mut [f32]>,
}

impl Kernel for Product<'_> {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        if self.out.len() <= FEW_TOKENS { self.by_panels(isa) } else { self.by_blocks(isa) }
    }
}

impl Product<'_> {
    /// The same work, in pieces of up to so many `tokens`.
    pub fn in_pieces(self, tokens: usize) -> impl Iterator<Item = Self> {
        let mut rest = Some(self);
        std::iter::from_fn(move || {
            let mut piece = rest.take()?;
            if piece.out.len() > tokens {
                let inputs = &piece.inputs[tokens * piece.matrix.stride..];
                rest = Some(Self { rows: piece.rows.clone(), inputs, out: piece.out.split_off(tokens), ..piece });
            }
            Some(piece)
        })
    }

    #[inline(always)]
    fn by_panels(self, isa: impl Isa) {
        let Self { matrix, rows, inputs, mut out } = self;
        for first_row in rows.clone().step_by(LANES) {
            for (inputs, out) in inputs.chunks(matrix.stride).zip(&mut out) {
                let dot = matrix.unpack(isa, first_row / LANES, Dot { inputs, sums: [isa.splat(0.0); STRANDS] });
                fill(&mut out[first_row - rows.start..], &isa.unload(total(isa, dot.sums)));
            }
        }
    }

    #[inline(always)]
    fn by_blocks(self, isa: impl Isa) {
        let Self { matrix, rows, inputs, mut out } = self;
        let (stride, mut unpacked) = (matrix.stride, UNPACKED.take());
        unpacked.resize(unpacked.len().max(stride + TILE_TOKENS * STRANDS), [Line([0.0; LANES]); BLOCK_PANELS]);
        let (block, strands) = unpacked.split_at_mut(stride);
        let mut tile = [[[0.0; LANES]; BLOCK_PANELS]; TILE_TOKENS];
        for first_row in rows.clone().step_by(BLOCK_ROWS) {
            for (place, panel) in (first_row / LANES..rows.end.div_ceil(LANES)).take(BLOCK_PANELS).enumerate() {
                matrix.unpack(isa, panel, Keep { block, place });
            }
            for (inputs, out) in inputs.chunks(TILE_TOKENS * stride).zip(out.chunks_mut(TILE_TOKENS)) {
                let tile = &mut tile[..out.len()];
                match out.len() {
                    ..=2 => times_tile::<_, 2>(isa, block, inputs, strands, tile),
                    3..=4 => times_tile::<_, 4>(isa, block, inputs, strands, tile),
                    _ => times_tile::<_, TILE_TOKENS>(isa, block, inputs, strands, tile),
                }
                for (out, results) in out.iter_mut().zip(tile) {
                    fill(&mut out[first_row - rows.start..], results.as_flattened());
                }
            }
        }
        UNPACKED.set(unpacked);
    }
}

/// Results beyond the end of `out` are those of padding.
#[inline(always)]
fn fill(out: &mut [f32], results: &[f32]) {
    let count = out.len().min(results.len());
    out[..count].copy_from_slice(&results[..count]);
}

struct Dot<'a, I: Isa> {
    inputs: &'a [f32],
    sums: [I::Floats; STRANDS],
}

impl<I: Isa> Sink<I> for Dot<'_, I> {
    #[inline(always)]
    fn take(&mut self, isa: I, first_column: usize, weights: [I::Floats; STRANDS]) {
        let inputs = &self.inputs[first_column..][..STRANDS];
        for strand in 0..STRANDS {
            self.sums[strand] = isa.mul_add(weights[strand], isa.splat(inputs[strand]), self.sums[strand]);
        }
    }
}

struct Keep<'a> {
    block: &'a mut [[Line; BLOCK_PANELS]],
    place: usize,
}

impl<I: Isa> Sink<I> for Keep<'_> {
    #[inline(always)]
    fn take(&mut self, isa: I, first_column: usize, weights: [I::Floats; STRANDS]) {
        let length = self.block.len() / STRANDS;
        for (strand, weights) in weights.into_iter().enumerate() {
            self.block[strand * length + first_column / STRANDS][self.place] = Line(isa.unload(weights));
        }
    }
}

type Results = [[f32; LANES]; BLOCK_PANELS];

/// For up to `T` tokens.
#[inline(always)]
fn times_tile<I: Isa, const T: usize>(
    isa: I,
    block: &[[Line; BLOCK_PANELS]],
    inputs: &[f32],
    strands: &mut [[Line; BLOCK_PANELS]],
    out: &mut [Results],
) {
    if I::IS_WIDE {
        return times_panels::<I, BLOCK_PANELS, T>(isa, block, 0, inputs, strands, out);
    }
    for place in 0..BLOCK_PANELS {
        times_panels::<I, 1, T>(isa, block, place, inputs, strands, out);
    }
}

/// Only constant indices keep the sums in registers.
#[inline(always)]
fn times_panels<I: Isa, const P: usize, const T: usize>(
    isa: I,
    block: &[[Line; BLOCK_PANELS]],
    first: usize,
    inputs: &[f32],
    strands: &mut [[Line; BLOCK_PANELS]],
    out: &mut [Results],
) {
    let length = block.len() / STRANDS;
    let mut tokens: [&[[f32; STRANDS]]; T] = [&[]; T];
    for t in 0..T {
        tokens[t] = &inputs[t.min(out.len() - 1) * block.len()..].as_chunks().0[..length];
    }
    let strands = &mut strands.as_chunks_mut::<STRANDS>().0[..T];
    for strand in 0..STRANDS {
        let (lines, mut sums) = (&block[strand * length..][..length], [[isa.splat(0.0); P]; T]);
        for step in 0..length {
            for t in 0..T {
                let input = isa.splat(tokens[t][step][strand]);
                for p in 0..P {
                    sums[t][p] = isa.mul_add(isa.floats(lines[step][first + p].0), input, sums[t][p]);
                }
            }
        }
        for t in 0..T {
            for p in 0..P {
                strands[t][strand][p] = Line(isa.unload(sums[t][p]));
            }
        }
    }
    for (out, strands) in out.iter_mut().zip(strands) {
        for p in 0..P {
            out[first + p] = isa.unload(total(isa, each_strand!(strand => isa.floats(strands[strand][p].0))));
        }
    }
}

/// One stored row of a matrix.
pub struct Row<'a> {
    pub matrix: &'a Packed,
    pub row: usize,
    pub out: &'a mut [f32],
}

impl Kernel for Row<'_> {
    #[inline(always)]
    fn run(self, isa: impl Isa) {
        self.matrix.unpack(isa, self.row / LANES, self);
    }
}

impl<I: Isa> Sink<I> for Row<'_> {
    #[inline(always)]
    fn take(&mut self, isa: I, first_column: usize, weights: [I::Floats; STRANDS]) {
        for (to, weights) in self.out[first_column..].iter_mut().zip(weights) {
            *to = isa.unload(weights)[self.row % LANES];
        }
    }
}
