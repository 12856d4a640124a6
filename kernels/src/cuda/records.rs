//! Weights in blocks, as the device keeps them: a few formats serve every type, and none rounds. See `cuda/record.cuh`.

use half::f16;

use super::format::{Factors, Format, Record};
use crate::blocks::{RUN, e2m1};
use crate::{BlockType, Blocks};

/// The smallest format that holds the blocks as they were cut.
pub fn format_of(blocks: &Blocks) -> Format {
    let kind = blocks.kind;
    let record = |factors, code_bits| Record { factors, run: kind.group(), minimums: kind.has_minimums(), code_bits };
    // A record has one pair of units, so its columns must be of one block.
    let are_aligned = blocks.cut_columns() >= 128;
    match kind {
        BlockType::MXFP4 => Format { group: Some(RUN), record: None, ..record(Factors::Minifloats, 4).format() },
        BlockType::NVFP4 => record(Factors::Minifloats, 4).format(),
        _ if kind.weights() == RUN => record(Factors::Halves, kind.code_bits()).format(),
        _ if are_aligned && kind.code_bits() < 8 => record(Factors::Steps, kind.code_bits()).format(),
        _ => record(Factors::Floats, kind.code_bits()).format(),
    }
}

/// The columns of a row as it is sent, and its bytes.
pub fn sent_row(blocks: &Blocks, format: Format) -> (usize, usize) {
    let columns = blocks.columns().next_multiple_of(format.step_columns());
    let scale_bytes =
        format.record.map_or(columns / RUN, |record| columns / format.step_columns() * record.sent_bytes());
    (columns, columns + scale_bytes)
}

/// Writes a byte for each code, and then each group's scale or record.
pub fn write_row(blocks: &Blocks, format: Format, row: usize, to: &mut [u8]) {
    to[blocks.columns()..].fill(0);
    let (codes, records) = to.split_at_mut(sent_row(blocks, format).0);
    let codes = codes.as_chunks_mut::<RUN>().0;
    let Some(record) = format.record else {
        return blocks.for_each_run(row, |index, run, factors| {
            codes[index] = run.map(e2m1);
            records[index] = ((2.0 * factors.of_half(0)[0]).to_bits() >> 23) as u8;
        });
    };
    let added = if record.minimums || record.code_bits == 8 { 0 } else { 1 << (record.code_bits - 1) };
    let (step_runs, sent_bytes, run_bytes) = (format.step_columns() / RUN, record.sent_bytes(), record.run_bytes());
    blocks.for_each_run(row, |index, run, factors| {
        codes[index] = if format.fp4 { run.map(e2m1) } else { run.map(|code| (code + added) as u8) };
        let own = &mut records[index / step_runs * sent_bytes..];
        if record.factors == Factors::Steps {
            own[..4].copy_from_slice(factors.units.map(|unit| f16::from_f32(unit).to_le_bytes()).as_flattened());
        }
        for half in 0..RUN / record.run {
            let place = index % step_runs * (RUN / record.run) + half;
            let (to, values) =
                (&mut own[record.first_factor() + place * run_bytes..][..run_bytes], factors.of_half(half));
            let mut write = |bytes: &[u8]| to.copy_from_slice(&bytes[..run_bytes]);
            match record.factors {
                Factors::Steps => write(&factors.steps[half].map(|step| (step + 128.0) as u8)),
                Factors::Halves => write(values.map(|value| f16::from_f32(value).to_le_bytes()).as_flattened()),
                Factors::Floats => write(values.map(f32::to_le_bytes).as_flattened()),
                Factors::Minifloats => {
                    // The byte has neither a zero nor a sign, so the codes take those.
                    let (scale, codes) = (2.0 * values[0], &mut codes[index][16 * half..][..16]);
                    if scale <= 0.0 {
                        codes.iter_mut().for_each(|code| *code = if scale == 0.0 { 0 } else { *code ^ 8 });
                    }
                    write(&[(scale.abs().to_bits() >> 20).saturating_sub((127 - 16) << 3) as u8]);
                }
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BlockType::*;

    #[test]
    fn the_common_types_take_under_a_tenth_more_than_their_files() {
        for kind in [Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4, NVFP4] {
            let format = format_of(&Blocks::random(kind, 0, 1.0, 0..1, 512, vec![0..128, 128..512]));
            let bytes = super::super::matrix::Shape { format, rows: 1, columns: 512 }.bytes();
            assert!((kind.row_bytes(512)..kind.row_bytes(512) * 11 / 10).contains(&bytes), "{kind:?}: {bytes}");
        }
    }
}
