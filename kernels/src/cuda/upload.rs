//! Bringing weights to the device: through pinned memory, and then through the kernel that packs them.

use std::borrow::Cow;

use super::Cuda;
use super::arguments::{PackArguments, Source};
use super::buffers::PADDING;
use super::compiler::Kernel;
use super::driver::{Address, Allocation, Event, Pinned, Queue};
use super::launcher::Launch;
use super::matrix::{Format, Matrix, Segment, Shape};
use crate::numerics::round_to_bf16;
use crate::parallel::cores;
use crate::profile::Cost;
use crate::quantize::{GROUP_SIZES, Grouping, NO_COLUMN, SCALE_BLOCK, Settled};
use crate::{AnyPart, Code, Dense, Dtype, Error, MatrixForm, Part, Quant, Quantized, Result, Values, Weights};

/// Weights pass through two pinned slabs of this size: one is filled while the other is copied.
const SLAB_BYTES: usize = 32 << 20;
/// One thread copies from the page cache at a fraction of the bus's speed.
const MOST_COPY_THREADS: usize = 8;
const PANEL_ROWS: usize = 64;
const ZERO_POINT_BITS: u32 = 31;

/// A part, with its format decided.
struct Incoming<'a> {
    format: Format,
    values: IncomingValues<'a>,
    rows: usize,
    bias: Option<&'a [f32]>,
    /// Where its rows go.
    place: Place,
}

enum IncomingValues<'a> {
    /// To be rounded or quantized on the device.
    Dense(&'a Dense<'a>),
    Codes(Cow<'a, Quantized>, Grouping),
}

#[derive(Clone, Copy, Default)]
struct Place {
    first_row: usize,
    /// 0 for interleaved gate rows, 1 for up rows.
    gate_half: Option<usize>,
}

impl Place {
    fn stored_row(self, row: usize) -> usize {
        let row = self.first_row + row;
        self.gate_half.map_or(row, |half| row / 8 * 16 + half * 8 + row % 8)
    }
}

impl<'a> Incoming<'a> {
    fn new(part: &'a Part, form: MatrixForm) -> Self {
        let (format, values) = Self::on_device(&part.weights, form).unwrap_or_else(|| {
            let in_form = part.weights.in_form(form).map(|codes| Settled::Quantized(Cow::Owned(codes)));
            let Settled::Quantized(codes) = in_form.unwrap_or_else(|| part.weights.settle()) else {
                unreachable!("bf16 is always packed on the device")
            };
            let grouping = codes.grouping();
            let per_row = codes.code != Code::Int4 && grouping.runs.iter().all(|&run| run == grouping.runs[0]);
            let fine_scales = !per_row && codes.scales.iter().any(|&scale| round_to_bf16(scale) != scale);
            let format = Format {
                code: Some(codes.code),
                group: (!per_row).then_some(grouping.size),
                fine_scales,
                fp4: form.fp4 && codes.code == Code::Int4,
            };
            (format, IncomingValues::Codes(codes, grouping))
        });
        Self { format, values, rows: part.weights.rows(), bias: part.bias.as_deref(), place: Place::default() }
    }

    /// Dense weights, unless they are to be cut where no group size allows.
    fn on_device(weights: &'a Weights, form: MatrixForm) -> Option<(Format, IncomingValues<'a>)> {
        let Weights::Dense(dense) = weights else { return None };
        let size = |group: usize| {
            GROUP_SIZES.into_iter().find(|size| group.is_multiple_of(*size) && dense.columns.start % size == 0)
        };
        let group = match dense.quant {
            Some(Quant::Int4 { group }) => Some(size(group)?),
            Some(Quant::Fp8) if form.fp8_blocks => Some(size(SCALE_BLOCK)?),
            _ => None,
        };
        Some((
            Format { code: dense.quant.map(Quant::code), group, fine_scales: false, fp4: form.fp4 && group.is_some() },
            IncomingValues::Dense(dense),
        ))
    }

    fn order(&self) -> Option<&Vec<u32>> {
        match &self.values {
            IncomingValues::Dense(_) => None,
            IncomingValues::Codes(_, grouping) => grouping.order.as_ref(),
        }
    }

    fn stacks_with(&self, other: &Self) -> bool {
        (self.format.code, self.format.group, self.order()) == (other.format.code, other.format.group, other.order())
    }
}

/// `Kind` in `cuda/source.cuh`.
enum Kind {
    StoredBf16,
    StoredF16,
    StoredF32,
    Random,
    Codes,
}

/// The way from host memory to the device, kept only while weights load.
pub struct Staging {
    slabs: [(Pinned, Event); 2],
    device: Allocation,
}

impl Staging {
    fn new(queue: &Queue) -> Result<Self> {
        let slab = || Ok((Pinned::new(SLAB_BYTES)?, Event::new(false)?));
        Ok(Self { slabs: [slab()?, slab()?], device: queue.allocate(SLAB_BYTES)? })
    }

    /// Queues the upload of `rows` rows, each written by `fill`.
    fn send(
        &mut self,
        queue: &Queue,
        rows: usize,
        row_bytes: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Address> {
        self.slabs.swap(0, 1);
        let (slab, copied) = &mut self.slabs[0];
        copied.wait()?;
        let bytes = &mut slab.values::<u8>()[..rows * row_bytes];
        let thread_rows = rows.div_ceil(cores().min(MOST_COPY_THREADS)).max((2 << 20) / row_bytes).max(1);
        let fill_share = &|(thread, share): (usize, &mut [u8])| {
            (thread * thread_rows..).zip(share.chunks_mut(row_bytes)).for_each(|(row, to)| fill(row, to))
        };
        std::thread::scope(|scope| {
            let mut shares = bytes.chunks_mut(thread_rows * row_bytes).enumerate();
            let own = shares.next();
            shares.for_each(|share| drop(scope.spawn(move || fill_share(share))));
            own.into_iter().for_each(fill_share);
        });
        queue.write_pinned(&self.device, slab, rows * row_bytes)?;
        copied.record(queue)?;
        Ok(self.device.address)
    }
}

impl Cuda {
    pub(super) fn build_matrix(&mut self, parts: &[AnyPart], form: MatrixForm) -> Result<Matrix> {
        let _range = nvtx::range!("load");
        let (stacking, inputs, experts) = (form.stacking(), form.check(parts), form.experts);
        let parts = parts.iter().map(|part| match part {
            AnyPart::Weights(part) => Ok(Incoming::new(part, form)),
            AnyPart::Blocks(blocks, _) => Err(Error::Unsupported(format!(
                "the GPU kernels do not take {:?} weights\n  --device cpu does",
                blocks.kind
            ))),
        });
        let mut parts = parts.collect::<Result<Vec<Incoming>>>()?;
        let outputs =
            if form.gate.is_some() || experts > 0 { parts[0].rows } else { parts.iter().map(|part| part.rows).sum() };
        let stack = parts.iter().all(|part| part.stacks_with(&parts[0]));
        if experts > 0 && (!stack || parts[0].order().is_some()) {
            return Err(Error::Unsupported(
                "the GPU kernels take a layer's experts in one format, with groups of consecutive columns (no desc_act)\n  \
                 --device cpu takes any"
                    .into(),
            ));
        }
        let segments = if stack {
            vec![self.build_segment(&mut parts, form, inputs)?]
        } else {
            let alone = MatrixForm { gate: None, ..form };
            let segment = |part| {
                Ok(Segment { activation: form.gate.unwrap_or_default(), ..self.build_segment(part, alone, inputs)? })
            };
            parts.chunks_mut(1).map(segment).collect::<Result<_>>()?
        };
        Ok(Matrix { segments, stacking, experts, inputs, outputs })
    }

    fn build_segment(&mut self, parts: &mut [Incoming], form: MatrixForm, inputs: usize) -> Result<Segment> {
        let (interleaved, mut rows) = (form.gate.is_some(), 0);
        for (index, part) in parts.iter_mut().enumerate() {
            // An expert's results are padded as any inputs are.
            let height = if form.experts > 0 { part.rows.next_multiple_of(PADDING) } else { part.rows };
            part.place = if interleaved {
                Place { first_row: index / 2 * height, gate_half: Some(index % 2) }
            } else {
                Place { first_row: rows, gate_half: None }
            };
            rows += height;
        }
        let format = Format { fine_scales: parts.iter().any(|part| part.format.fine_scales), ..parts[0].format };
        let columns = parts[0].order().map_or(inputs, Vec::len).next_multiple_of(format.unit_columns());
        let shape = Shape { format, rows: rows.next_multiple_of(PADDING), columns };

        // Scales that come from the host; the device adds those of the parts that it quantizes.
        let queue = &self.launcher.queue;
        let (mut group_scales, mut row_scales, mut bias) = (Vec::new(), Vec::new(), Vec::new());
        for part in parts.iter() {
            for (row, &value) in part.bias.into_iter().flatten().enumerate() {
                bias.resize(shape.rows, 0.0);
                bias[part.place.stored_row(row)] = value;
            }
            let IncomingValues::Codes(codes, grouping) = &part.values else { continue };
            group_scales.resize(shape.group_scale_bytes() / format.scale_bytes(), 0);
            row_scales.resize(shape.rows, 0.0);
            for row in 0..part.rows {
                let (at, mut scales) = (part.place.stored_row(row), codes.run_scales(row, &grouping.runs));
                let Some(group) = format.group else {
                    row_scales[at] = scales.next().map_or(0.0, |(scale, _)| scale);
                    continue;
                };
                let first = at / PANEL_ROWS * (columns / group) * PANEL_ROWS
                    + at % PANEL_ROWS / 16 * 16
                    + at % 8 * 2
                    + at % 16 / 8;
                for (run, (scale, zero)) in scales.enumerate() {
                    let kept = if codes.code == Code::Int4 { !ZERO_POINT_BITS } else { u32::MAX };
                    group_scales[first + run * PANEL_ROWS] = scale.to_bits() & kept | u32::from(zero);
                }
            }
        }
        let exponents: Vec<u8> =
            group_scales.iter().take_while(|_| format.fp4).map(|bits| (bits >> 23) as u8).collect();
        let group_scales = if format.fp4 { &exponents } else { bytemuck::cast_slice(&group_scales) };
        let filled = |bytes: usize, values: &[u8]| {
            let allocation = queue.allocate(bytes)?;
            queue.write(&allocation, values).map(|()| allocation)
        };
        let order = parts[0].order().map(|order| {
            let mut order = order.clone();
            order.resize(columns.next_multiple_of(PADDING), NO_COLUMN);
            queue.upload(&order)
        });
        let has_row_scales = format.code.is_some() && format.group.is_none();
        let segment = Segment {
            shape,
            rows,
            interleaved,
            activation: form.gate.unwrap_or_default(),
            order: order.transpose()?,
            codes: queue.allocate(shape.code_bytes())?,
            group_scales: format.group.map(|_| filled(shape.group_scale_bytes(), group_scales)).transpose()?,
            row_scales: has_row_scales
                .then(|| filled(4 * shape.rows, bytemuck::cast_slice(&row_scales)))
                .transpose()?,
            bias: (!bias.is_empty()).then(|| queue.upload(&bias)).transpose()?,
        };
        parts.iter().try_for_each(|part| self.pack_part(part, &segment))?;
        Ok(segment)
    }

    fn pack_part(&mut self, part: &Incoming, segment: &Segment) -> Result<()> {
        let dense = match &part.values {
            IncomingValues::Dense(dense) => dense,
            IncomingValues::Codes(codes, grouping) => {
                let columns = grouping.order.as_ref().map_or(codes.group_of_column.len(), Vec::len);
                let source = Source {
                    kind: Kind::Codes as i32,
                    width: columns as i32,
                    columns: columns as i32,
                    ..Default::default()
                };
                return self.stream_rows(source, part, segment, columns, |row, to| {
                    to.copy_from_slice(&codes.ordered_row(row, grouping))
                });
            }
        };
        let source = Source {
            rows: dense.rows as i32,
            width: dense.width as i32,
            first_column: dense.columns.start as i32,
            columns: dense.columns.len() as i32,
            int4_group: if let Some(Quant::Int4 { group }) = dense.quant { group as i32 } else { 1 },
            ..Default::default()
        };
        match dense.values {
            Values::Random { seed, deviation, first_row } => {
                let source =
                    Source { kind: Kind::Random as i32, seed, deviation, first_random_row: first_row as u64, ..source };
                self.pack(source, segment, part.place)
            }
            Values::Stored { dtype, bytes } => {
                // Only choosing scales needs the columns of the other ranks.
                let sent = if dense.quant.is_some() { 0..dense.width } else { dense.columns.clone() };
                let kind = match dtype {
                    Dtype::Bf16 => Kind::StoredBf16,
                    Dtype::F16 => Kind::StoredF16,
                    Dtype::F32 => Kind::StoredF32,
                };
                let first_column = (dense.columns.start - sent.start) as i32;
                let source = Source { kind: kind as i32, width: sent.len() as i32, first_column, ..source };
                self.stream_rows(source, part, segment, sent.len() * dtype.size(), |row, to| {
                    to.copy_from_slice(&bytes[(row * dense.width + sent.start) * dtype.size()..][..to.len()]);
                })
            }
        }
    }

    /// Uploads and packs a part, a slab at a time.
    fn stream_rows(
        &mut self,
        source: Source,
        part: &Incoming,
        segment: &Segment,
        row_bytes: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<()> {
        // Whole blocks of rows, if any fit, since a block may share a scale.
        let slab_rows =
            (SLAB_BYTES / row_bytes / SCALE_BLOCK * SCALE_BLOCK).max((SLAB_BYTES / row_bytes).min(SCALE_BLOCK));
        for first in (0..part.rows).step_by(slab_rows) {
            let (queue, rows) = (&self.launcher.queue, slab_rows.min(part.rows - first));
            let staging = match &mut self.staging {
                Some(staging) => staging,
                none => none.insert(Staging::new(queue)?),
            };
            let values = staging.send(queue, rows, row_bytes, |row, to| fill(first + row, to))?;
            let place = Place { first_row: part.place.first_row + first, ..part.place };
            self.pack(Source { values, rows: rows as i32, ..source }, segment, place)?;
        }
        Ok(())
    }

    fn pack(&mut self, mut source: Source, segment: &Segment, place: Place) -> Result<()> {
        if let Format { code: Some(Code::Fp8), group: Some(_), .. } = segment.shape.format
            && source.kind != Kind::Codes as i32
        {
            let [across, down] = [source.width, source.rows].map(|size| (size as usize).div_ceil(SCALE_BLOCK));
            source.block_scales = self.scratch.pieces.reserve(&self.launcher.queue, 4 * across * down)?.address;
            let launch =
                Launch { waits: false, ..Launch::new(Kernel::new("scale_blocks"), [across, down, 1], SCALE_BLOCK) };
            // SAFETY: as below, and the scales were just sized.
            unsafe { self.launcher.launch(launch, source, || Cost::moving("scale_blocks", 0)) }?;
        }
        let kernel = Format { fine_scales: false, ..segment.shape.format }.kernel("pack");
        let launch = Launch { waits: false, ..Launch::new(kernel, [(source.rows as usize).div_ceil(8), 1, 1], 256) };
        let (first_row, gate_half) = (place.first_row as i32, place.gate_half.map_or(-1, |half| half as i32));
        // SAFETY: the source's rows were just sent to the staging buffer, or are made on the spot, and the segment
        // was sized for all the rows and columns of its parts.
        unsafe {
            self.launcher.launch(
                launch,
                PackArguments { source, w: segment.whole().argument, first_row, gate_half },
                || Cost::moving("pack", 0),
            )
        }
    }
}
