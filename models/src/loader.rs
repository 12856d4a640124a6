//! From a source's tensors to a backend's matrices and norms.

use warpline_kernels::{Activation, Backend, MatrixForm, Part, Stacking};

use crate::config::Settings;
use crate::shard::Rectangle;
use crate::source::Source;
use crate::spec::{Norm, Rope};
use crate::{Progress, Quantize, Result, Shard};

pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(crate) const HEAD: &str = "lm_head";

/// About how many bytes a part of a layer takes once it is loaded.
pub(crate) fn loaded_bytes(settings: &Settings, part: &Rectangle, quantize: Quantize) -> usize {
    let bits =
        settings.format.as_ref().map_or(quantize.bits_per_weight(part.shape[1]), |format| format.bits_per_weight());
    (part.weight_count() as f64 * if part.exact { 16.0 } else { bits } / 8.0) as usize
}

/// Loads one rank's weights, and reports its progress until it is dropped.
pub(crate) struct Loader<'a, B: Backend> {
    pub b: &'a mut B,
    pub settings: &'a Settings,
    pub source: &'a Source,
    pub shard: Shard,
    pub quantize: Quantize,
    pub context_tokens: usize,
    pub progress: &'a dyn Progress,
    /// Those loaded so far, which layers share.
    pub ropes: Vec<(Rope, B::Rope)>,
    /// The bytes of all matrices so far but the tables.
    pub layer_bytes: usize,
}

impl<'a, B: Backend> Loader<'a, B> {
    /// An embedding table or the head. Neither is quantized while loading.
    pub fn table(&mut self, name: &str, width: usize) -> Result<B::Matrix> {
        let part = self.shard.table(name, self.settings.spec.vocabulary, width);
        let weights = self.source.weights(&part, self.settings.format.as_ref().filter(|_| name == HEAD), None)?;
        let table = self.b.load_matrix(&[Part { weights, bias: None }], Stacking::Rows)?;
        self.source.release(name);
        self.progress.advance(2 * part.weight_count() as u64);
        Ok(table)
    }

    /// The parts, one below the other.
    pub fn matrix(&mut self, parts: &[Rectangle]) -> Result<B::Matrix> {
        self.load(parts, None)
    }

    pub fn gated_matrix(&mut self, gate_and_up: &[Rectangle], activation: Activation) -> Result<B::Matrix> {
        self.load(gate_and_up, Some(activation))
    }

    pub fn norm(&mut self, norm: &Norm) -> Result<B::Norm> {
        self.scaled_norm(norm, 1.0)
    }

    pub fn scaled_norm(&mut self, Norm { name, width, epsilon, offset }: &Norm, scale: f32) -> Result<B::Norm> {
        let stored = self.source.vector(&format!("{name}.weight"), &[*width], 1.0 - offset)?;
        let weights: Vec<f32> = stored.iter().map(|weight| (offset + weight) * scale).collect();
        Ok(self.b.load_norm(&weights, *epsilon)?)
    }

    /// Its place in [`ropes`](Self::ropes).
    pub fn rope(&mut self, rope: &Rope) -> Result<usize> {
        let index = self.ropes.iter().take_while(|(known, _)| known != rope).count();
        if index == self.ropes.len() {
            self.ropes
                .push((rope.clone(), self.b.load_rope(rope.frequencies_for(self.context_tokens), rope.magnitude)?));
        }
        Ok(index)
    }

    fn load(&mut self, parts: &[Rectangle], gate: Option<Activation>) -> Result<B::Matrix> {
        let read = parts.iter().map(|part| self.part(part)).collect::<Result<Vec<_>>>()?;
        let matrix = self.b.load_matrix_as(&read, MatrixForm::new(gate, self.quantize.is_fp8_in_blocks()))?;
        for part in parts {
            self.source.release(&part.name);
            self.progress.advance(loaded_bytes(self.settings, part, self.quantize) as u64);
        }
        self.layer_bytes += B::matrix_bytes(&matrix);
        Ok(matrix)
    }

    fn part(&self, part: &Rectangle) -> Result<Part<'a>> {
        let [height, width] = part.shape;
        let weights = self.source.weights(
            part,
            self.settings.format.as_ref(),
            self.quantize.for_width(width).filter(|_| !part.exact),
        )?;
        let bias = part.bias.then(|| self.source.vector(&format!("{}.bias", part.name), &[height], 0.0)).transpose()?;
        Ok(Part { weights, bias: bias.map(|bias| bias[part.rows.clone()].to_vec()) })
    }
}

impl<B: Backend> Drop for Loader<'_, B> {
    fn drop(&mut self) {
        self.progress.finish();
    }
}
