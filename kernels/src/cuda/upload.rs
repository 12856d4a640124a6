//! Bringing weights to the device: through pinned memory, and then through the kernel that packs them.

use std::borrow::Cow;

use super::Cuda;
use super::arguments::{PackArguments, Source};
use super::buffers::PADDING;
use super::compiler::Kernel;
use super::format::{Format, Record};
use super::launcher::Launch;
use super::matrix::{Matrix, Segment, Shape};
use super::records;
use super::staging::{self, Piece, Rows, Staging};
use crate::numerics::round_to_bf16;
use crate::parallel::map_in_parallel;
use crate::profile::Cost;
use crate::quantize::{GROUP_SIZES, Grouping, NO_COLUMN, SCALE_BLOCK, Settled};
use crate::{
    AnyPart, Blocks, Code, Dense, Dtype, Error, Lent, MatrixForm, Part, Quant, Quantized, Result, Values, Weights,
};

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
    /// With the codes, if they are not in the first.
    Codes(Cow<'a, Quantized>, Grouping, Option<Lent<'a>>),
    Blocks(&'a Blocks<'a>),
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
    fn new(part: &'a AnyPart, form: MatrixForm) -> Self {
        let (format, values) = match part {
            AnyPart::Weights(Part { weights, .. }) => Self::on_device(weights, form).unwrap_or_else(|| {
                let in_form = weights.in_form(form).map(|codes| Settled::Quantized(Cow::Owned(codes)));
                let Settled::Quantized(codes) = in_form.unwrap_or_else(|| weights.settle()) else {
                    unreachable!("bf16 is always packed on the device")
                };
                Self::from_codes(codes, None, form)
            }),
            AnyPart::Lent(codes, lent, _) => Self::from_codes(Cow::Borrowed(codes), Some(*lent), form),
            AnyPart::Blocks(blocks, _) => (records::format_of(blocks), IncomingValues::Blocks(blocks)),
        };
        Self { format, values, rows: part.rows(), bias: part.bias(), place: Place::default() }
    }

    fn from_codes(codes: Cow<'a, Quantized>, lent: Option<Lent<'a>>, form: MatrixForm) -> (Format, IncomingValues<'a>) {
        let grouping = codes.grouping();
        let per_row = codes.code != Code::Int4 && grouping.runs.iter().all(|&run| run == grouping.runs[0]);
        let format = Format {
            code: Some(codes.code),
            group: (!per_row).then_some(grouping.size),
            fine_scales: !per_row && codes.scales.iter().any(|&scale| round_to_bf16(scale) != scale),
            fp4: form.fp4 && codes.code == Code::Int4,
            record: None,
        };
        (format, IncomingValues::Codes(codes, grouping, lent))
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
            Format {
                code: dense.quant.map(Quant::code),
                group,
                fine_scales: false,
                fp4: form.fp4 && group.is_some(),
                record: None,
            },
            IncomingValues::Dense(dense),
        ))
    }

    fn order(&self) -> Option<&Vec<u32>> {
        match &self.values {
            IncomingValues::Dense(_) | IncomingValues::Blocks(_) => None,
            IncomingValues::Codes(_, grouping, _) => grouping.order.as_ref(),
        }
    }

    /// Cuts the part's groups to `size`, which is no more than theirs.
    fn regroup(&mut self, size: usize) {
        if let (IncomingValues::Codes(_, grouping, _), Some(group)) = (&mut self.values, &mut self.format.group) {
            grouping.runs = grouping.runs.iter().flat_map(|&run| std::iter::repeat_n(run, *group / size)).collect();
            (grouping.size, *group) = (size, size);
        }
    }

    /// What `pack` reads, and the rows that must be sent for it.
    fn source(&self) -> (Source, Option<Rows<'_>>) {
        let rows = |bytes_each, fill| Some(Rows { count: self.rows, bytes_each, fill });
        let dense = match &self.values {
            IncomingValues::Dense(dense) => dense,
            IncomingValues::Blocks(blocks) => {
                let (columns, bytes) = records::sent_row(blocks, self.format);
                let (kind, width, columns) = (Kind::Records as i32, bytes as i32, columns as i32);
                let fill = |row, to: &mut [u8]| records::write_row(blocks, self.format, row, to);
                return (Source { kind, width, columns, ..Default::default() }, rows(bytes, Box::new(fill)));
            }
            IncomingValues::Codes(codes, grouping, lent) => {
                let width = codes.group_of_column.len();
                let Lent { bytes, stride } = lent.unwrap_or(Lent { bytes: &codes.codes, stride: width });
                let columns = grouping.order.as_ref().map_or(width, Vec::len) as i32;
                let source = Source { kind: Kind::Codes as i32, width: columns, columns, ..Default::default() };
                let fill =
                    move |row, to: &mut [u8]| to.copy_from_slice(&grouping.arrange(&bytes[row * stride..][..width]));
                return (source, rows(columns as usize, Box::new(fill)));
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
            Values::Random { seed, deviation, first_row } => (
                Source { kind: Kind::Random as i32, seed, deviation, first_random_row: first_row as u64, ..source },
                None,
            ),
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
                let fill = move |row: usize, to: &mut [u8]| {
                    to.copy_from_slice(&bytes[(row * dense.width + sent.start) * dtype.size()..][..to.len()]);
                };
                (source, rows(sent.len() * dtype.size(), Box::new(fill)))
            }
        }
    }

    fn has_format_of(&self, other: &Self) -> bool {
        self.format == Format { fine_scales: self.format.fine_scales, ..other.format }
    }
}

/// As far as that needs no rounding.
fn bring_to_one_format(parts: &mut [Incoming]) {
    let are_blocks = parts.iter().all(|part| matches!(part.values, IncomingValues::Blocks(_)));
    if are_blocks && parts.iter().any(|part| !part.has_format_of(&parts[0])) {
        parts.iter_mut().for_each(|part| part.format = Record::WIDEST.format());
    } else if let Some(least) = parts.iter().filter_map(|part| part.format.group).min() {
        parts.iter_mut().for_each(|part| part.regroup(least));
    }
}

/// `Kind` in `cuda/source.cuh`.
enum Kind {
    StoredBf16,
    StoredF16,
    StoredF32,
    Random,
    Codes,
    Records,
}

/// A segment's values for each row or group, as far as they come from the host.
#[derive(Default)]
struct Constants {
    group_scales: Vec<u8>,
    row_scales: Vec<f32>,
    bias: Vec<f32>,
}

impl Constants {
    /// Of the matrix of `shape` that `parts` make up: an expert's, if the segment is a stack.
    fn of(parts: &[Incoming], shape: Shape) -> Self {
        let (format, first_row) = (shape.format, parts[0].place.stored_row(0));
        let (mut own, mut group_scales) = (Self::default(), Vec::new());
        for part in parts {
            for (row, &value) in part.bias.into_iter().flatten().enumerate() {
                own.bias.resize(shape.rows, 0.0);
                own.bias[part.place.stored_row(row) - first_row] = value;
            }
            if let IncomingValues::Blocks(blocks) = part.values {
                own.row_scales.resize(shape.rows, 1.0);
                (0..part.rows).for_each(|row| own.row_scales[part.place.stored_row(row) - first_row] = blocks.factor);
            }
            let IncomingValues::Codes(codes, grouping, _) = &part.values else { continue };
            group_scales.resize(shape.group_scale_bytes() / format.scale_bytes(), 0);
            own.row_scales.resize(shape.rows, 1.0);
            for row in 0..part.rows {
                let (at, mut scales) = (part.place.stored_row(row) - first_row, codes.run_scales(row, &grouping.runs));
                let Some(group) = format.group else {
                    own.row_scales[at] = scales.next().map_or(0.0, |(scale, _)| scale);
                    continue;
                };
                let first = at / PANEL_ROWS * (shape.columns / group) * PANEL_ROWS
                    + at % PANEL_ROWS / 16 * 16
                    + at % 8 * 2
                    + at % 16 / 8;
                for (run, (scale, zero)) in scales.enumerate() {
                    let kept = if codes.code == Code::Int4 { !ZERO_POINT_BITS } else { u32::MAX };
                    group_scales[first + run * PANEL_ROWS] = scale.to_bits() & kept | u32::from(zero);
                }
            }
        }
        own.group_scales = if format.fp4 {
            group_scales.iter().map(|bits| (bits >> 23) as u8).collect()
        } else {
            bytemuck::cast_slice(&group_scales).to_vec()
        };
        own
    }
}

impl Cuda {
    pub(super) fn build_matrix(&mut self, parts: &[AnyPart], form: MatrixForm) -> Result<Matrix> {
        let _range = nvtx::range!("load");
        let (stacking, inputs, experts) = (form.stacking(), form.check(parts), form.experts);
        let threads = if experts > 0 { usize::MAX } else { 1 };
        let mut parts = map_in_parallel(parts, threads, |part| Incoming::new(part, form));
        if experts > 0 {
            bring_to_one_format(&mut parts);
        }
        let outputs =
            if form.gate.is_some() || experts > 0 { parts[0].rows } else { parts.iter().map(|part| part.rows).sum() };
        let shares_order = |parts: &[Incoming]| parts.iter().all(|part| part.order() == parts[0].order());
        let stack = parts.iter().all(|part| part.has_format_of(&parts[0]))
            && parts.chunks(parts.len() / experts.max(1)).all(shares_order);
        if experts > 0 && !stack {
            return Err(Error::Unsupported(
                "the GPU kernels take a layer's experts in one format, with the same groups in gate and up\n  \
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
            let are_alike = |a: &Incoming, b: &Incoming| a.has_format_of(b) && a.order() == b.order();
            parts.chunk_by_mut(are_alike).map(segment).collect::<Result<_>>()?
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
        let longest_order = parts.iter().filter_map(Incoming::order).map(Vec::len).max();
        let columns = longest_order.unwrap_or(inputs).next_multiple_of(format.unit_columns());
        let shape = Shape { format, rows: rows.next_multiple_of(PADDING), columns };

        // The device adds the scales of the parts that it quantizes.
        let (queue, count) = (&self.launcher.queue, form.experts.max(1));
        let matrices: Vec<_> = parts.chunks(parts.len() / count).collect();
        let constants = map_in_parallel(&matrices, usize::MAX, |parts| {
            Constants::of(parts, Shape { rows: shape.rows / count, ..shape })
        });
        let filled = |bytes: usize, of_matrix: fn(&Constants) -> &[u8]| {
            let (allocation, mut all) = (queue.allocate(bytes)?, Vec::new());
            for (index, own) in constants.iter().map(of_matrix).enumerate().filter(|(_, own)| !own.is_empty()) {
                all.resize(index * bytes / count, 0);
                all.extend_from_slice(own);
            }
            queue.write(&allocation, &all).map(|()| allocation)
        };
        let padded_order = |part: &Incoming| {
            let mut order = part.order().cloned().unwrap_or_else(|| (0..inputs as u32).collect());
            order.resize(columns.next_multiple_of(PADDING), NO_COLUMN);
            order
        };
        let order = longest_order
            .map(|_| queue.upload(&matrices.iter().flat_map(|parts| padded_order(&parts[0])).collect::<Vec<_>>()));
        let has_row_scales = format.code.is_some() && format.group.is_none()
            || parts.iter().all(|part| matches!(part.values, IncomingValues::Blocks(_)));
        let has_bias = parts.iter().any(|part| part.bias.is_some());
        let segment = Segment {
            shape,
            rows,
            interleaved,
            activation: form.gate.unwrap_or_default(),
            order: order.transpose()?,
            codes: queue.allocate(shape.code_bytes())?,
            group_scales: format
                .group
                .map(|_| filled(shape.group_scale_bytes(), |own| &own.group_scales))
                .transpose()?,
            row_scales: has_row_scales
                .then(|| filled(4 * shape.rows, |own| bytemuck::cast_slice(&own.row_scales)))
                .transpose()?,
            bias: has_bias.then(|| filled(4 * shape.rows, |own| bytemuck::cast_slice(&own.bias))).transpose()?,
        };
        self.pack_parts(parts, &segment)?;
        Ok(segment)
    }

    fn pack_parts(&mut self, parts: &[Incoming], segment: &Segment) -> Result<()> {
        let mut sent = Vec::new();
        for part in parts {
            match part.source() {
                (source, None) => self.pack(source, segment, part.place)?,
                (source, Some(rows)) => sent.push((source, part.place, rows)),
            }
        }
        let lists: Vec<_> = sent.iter().map(|(.., rows)| rows).collect();
        for pieces in staging::slabs(&lists) {
            let staging = match &mut self.staging {
                Some(staging) => staging,
                none => none.insert(Staging::new(&self.launcher.queue)?),
            };
            let slab = staging.send(&self.launcher.queue, &lists, &pieces)?;
            for Piece { list, rows, offset } in pieces {
                let (source, place, _) = sent[list];
                let source = Source { values: slab + offset as u64, rows: rows.len() as i32, ..source };
                self.pack(source, segment, Place { first_row: place.first_row + rows.start, ..place })?;
            }
        }
        Ok(())
    }

    fn pack(&mut self, mut source: Source, segment: &Segment, place: Place) -> Result<()> {
        if let Format { code: Some(Code::Fp8), group: Some(_), .. } = segment.shape.format
            && source.kind < Kind::Codes as i32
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
