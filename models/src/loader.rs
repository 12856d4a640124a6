//! From a source's tensors to a backend's matrices and norms.

use std::sync::OnceLock;

use warpline_kernels::{Activation, AnyPart, Backend, MatrixForm, Quant};

use crate::config::Settings;
use crate::shard::Rectangle;
use crate::source::{self, FP4_GROUP, Format, Source, Storage};
use crate::spec::{HEAD, Norm, Rope};
use crate::{Progress, Quantize, Result, Scheme, Setup, Shard};

/// About how many bytes a part takes once it is loaded.
pub(crate) fn loaded_bytes(settings: &Settings, source: &Source, part: &Rectangle, quantize: Quantize) -> usize {
    let bits = match (source.storage(part, settings.format.as_ref()), &settings.format) {
        (Storage::Blocks(kind), _) => 8.0 * kind.bytes() as f64 / kind.weights() as f64,
        (Storage::Fp8, _) => 8.0,
        _ if part.exact => 16.0,
        (Storage::Packed, Some(format)) if quantize.scheme.is_none() => format.bits_per_weight(),
        _ => quantize.bits_per_weight(part.shape[1]),
    };
    (part.weight_count() as f64 * bits / 8.0) as usize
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
    /// The bytes of all matrices so far but the tables and the routed experts.
    pub layer_bytes: usize,
    /// The bytes of one routed expert of each mixture so far.
    pub expert_bytes: Vec<usize>,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(
        b: &'a mut B,
        settings: &'a Settings,
        source: &'a Source,
        setup: &Setup,
        progress: &'a dyn Progress,
    ) -> Self {
        let Setup { shard, quantize, context_tokens, .. } = *setup;
        let (ropes, expert_bytes) = Default::default();
        Self { b, settings, source, shard, quantize, context_tokens, progress, ropes, layer_bytes: 0, expert_bytes }
    }

    /// An embedding table or the head, as it is stored.
    pub fn table(&mut self, name: &str, width: usize) -> Result<B::Matrix> {
        self.table_in(name, width, None)
    }

    /// The same, rounded by a `scheme`.
    pub fn table_in(&mut self, name: &str, width: usize, scheme: Option<Scheme>) -> Result<B::Matrix> {
        let part = self.shard.table(name, self.settings.spec.vocabulary, width);
        let (quantize, spare) = (Quantize { scheme, group_size: None }, OnceLock::new());
        let format = self.settings.format.as_ref().filter(|_| name == HEAD);
        let read = self.source.part(&part, format, quantize.for_width(width), &spare)?;
        let table = self.b.load_matrix_as(&[read], MatrixForm::default())?;
        self.source.release(&part);
        self.progress.advance(loaded_bytes(self.settings, self.source, &part, quantize) as u64);
        Ok(table)
    }

    /// The parts, one below the other.
    pub fn matrix(&mut self, parts: &[Rectangle]) -> Result<B::Matrix> {
        self.load(parts, None, 0)
    }

    pub fn gated_matrix(&mut self, gate_and_up: &[Rectangle], activation: Activation) -> Result<B::Matrix> {
        self.load(gate_and_up, Some(activation), 0)
    }

    /// The matrices of so many experts, one after the other.
    pub fn stack(&mut self, parts: &[Rectangle], gate: Option<Activation>, experts: usize) -> Result<B::Matrix> {
        self.load(parts, gate, experts)
    }

    pub fn norm(&mut self, Norm { name, width, epsilon, offset, scale }: &Norm) -> Result<B::Norm> {
        let weights: Vec<f32> = self.source.norm(name, *width, *offset)?.iter().map(|weight| weight * scale).collect();
        Ok(self.b.load_norm(&weights, *epsilon)?)
    }

    /// Training gives a norm of queries the weights that suit the `gain` of the scores; random ones need telling.
    pub fn query_norm(&mut self, norm: &Norm, gain: f32) -> Result<B::Norm> {
        let scale = if matches!(self.source, Source::Random(_)) { gain.recip() } else { 1.0 };
        self.norm(&Norm { scale, ..norm.clone() })
    }

    /// A rank's `share` of a tensor of `length` values.
    pub fn constants(&mut self, name: &str, length: usize, share: std::ops::Range<usize>) -> Result<B::Sums> {
        Ok(self.b.load_sums(&self.source.vector(name, &[length], 1.0)?[share])?)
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

    fn load(&mut self, parts: &[Rectangle], gate: Option<Activation>, experts: usize) -> Result<B::Matrix> {
        let (source, format, quantize) = (self.source, self.settings.format.as_ref(), self.quantize);
        let mut form = MatrixForm::new(gate, quantize.is_fp8_in_blocks());
        form.experts = experts;
        form.fp4 = experts > 0 && quantize.scheme.is_none() && format.is_some_and(Format::is_fp4);
        let parts: Vec<_> = parts.iter().map(|part| (part, OnceLock::new())).collect();
        let read = |parts| read_parts(source, parts, format, quantize, form.fp4);
        // A stack's parts are many and small, so each thread takes whole ones.
        let read: Vec<Result<Vec<AnyPart>>> = match experts {
            0 => vec![read(&parts)],
            _ => std::thread::scope(|scope| {
                let shares = parts.chunks(parts.len().div_ceil(source::cores()));
                let threads: Vec<_> = shares.map(|share| scope.spawn(move || read(share))).collect();
                threads.into_iter().map(|thread| thread.join().expect("reading weights does not panic")).collect()
            }),
        };
        let read: Vec<AnyPart> = read.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let matrix = self.b.load_matrix_as(&read, form)?;
        for (part, _) in &parts {
            source.release(part);
            self.progress.advance(loaded_bytes(self.settings, source, part, quantize) as u64);
        }
        self.layer_bytes += if experts == 0 { B::matrix_bytes(&matrix) } else { 0 };
        Ok(matrix)
    }
}

/// Each part comes with room for its weights, should they need rearranging. Random ones are quantized to be `fp4`.
fn read_parts<'a>(
    source: &'a Source,
    parts: &'a [(&Rectangle, OnceLock<Vec<u8>>)],
    format: Option<&Format>,
    quantize: Quantize,
    fp4: bool,
) -> Result<Vec<AnyPart<'a>>> {
    let read = |(part, spare): &'a (&Rectangle, _)| {
        let quant = if fp4 { Some(Quant::Int4 { group: FP4_GROUP }) } else { quantize.for_width(part.shape[1]) };
        source.part(part, format, quant.filter(|_| !part.exact), spare)
    };
    parts.iter().map(read).collect()
}

impl<B: Backend> Drop for Loader<'_, B> {
    fn drop(&mut self) {
        self.progress.finish();
    }
}
