//! NVFP4: e2m1 codes, two to a byte and the first in its low half, with an e4m3 scale for each 16 and one for the tensor.
//!
//! ```text
//!                     codes [N, K/2]   scales [N, K/16]   the tensor's
//! ModelOpt            weight           weight_scale       weight_scale_2, which multiplies
//! compressed-tensors  weight_packed    weight_scale       weight_global_scale, which divides
//! ```

use safetensors::Dtype as Stored;
use warpline_kernels::{BlockType, Blocks};

use super::safetensors::{Tensor, Tensors};
use super::unpack::in_parallel;
use crate::Result;
use crate::shard::Rectangle;

/// Whether a layer is in NVFP4. A tensor that is missing from it is reported as it loads.
pub(super) fn holds(tensors: &Tensors, part: &Rectangle) -> bool {
    let is_bytes = |end| tensors.find(&format!("{}.{end}", part.name)).is_some_and(|codes| codes.dtype() == Stored::U8);
    is_bytes("weight") || is_bytes("weight_packed")
}

pub(super) fn blocks(tensors: &Tensors, part: &Rectangle) -> Result<Blocks<'static>> {
    let Rectangle { name, shape: [height, width], rows, columns, .. } = part;
    let (kind, get) = (BlockType::NVFP4, |end: &str| tensors.get(&format!("{name}.{end}")));
    let (codes, factor) = match get("weight_packed") {
        Ok(codes) => (codes, only_value(get("weight_global_scale")?, f32::recip)?),
        Err(_) => (get("weight")?, only_value(get("weight_scale_2")?, |scale| scale)?),
    };
    if let Ok(smoothing) = get("pre_quant_scale") {
        return Err(smoothing.refuse("scales the layer's inputs, which is not supported; use plain NVFP4"));
    }
    super::check_cut(name, &[0..*width, columns.clone()])?;
    let (groups, own) = (width / kind.weights(), columns.start / kind.weights()..columns.end / kind.weights());
    let codes = codes.typed(Stored::U8)?.shaped(&[*height, width / 2])?.bytes().as_chunks::<8>().0;
    let scales = get("weight_scale")?.typed(Stored::F8_E4M3)?.shaped(&[*height, groups])?;
    if scales.bytes()[rows.start * groups..rows.end * groups]
        .iter()
        .fold(false, |any, scale| any | (scale & 0x7f == 0x7f))
    {
        return Err(scales.refuse("holds NaN; the checkpoint is damaged"));
    }
    let (scales, row_bytes) = (scales.bytes(), kind.row_bytes(columns.len()));
    let bytes = in_parallel(rows, row_bytes, |first_row, band: &mut [u8]| {
        for (row, out) in (first_row..).zip(band.chunks_exact_mut(row_bytes)) {
            for (at, [scale, nibbles @ ..]) in (row * groups + own.start..).zip(out.as_chunks_mut::<9>().0) {
                (*scale, *nibbles) = (scales[at], codes[at]);
            }
        }
    });
    Ok(Blocks::new(kind, bytes.into(), columns.len(), Vec::from([0..columns.len(); 1]), factor))
}

/// The factor that a tensor of one value stands for.
fn only_value(tensor: Tensor, factor: fn(f32) -> f32) -> Result<f32> {
    match tensor.floats()?[..] {
        [value] if factor(value).is_finite() => Ok(factor(value)),
        [value] => Err(tensor.refuse(format!("holds {value}; the checkpoint is damaged"))),
        _ => Err(tensor.refuse(format!("has shape {:?}, but must be one value", tensor.shape()))),
    }
}
