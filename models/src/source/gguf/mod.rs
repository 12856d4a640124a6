//! A GGUF file's tensors, by the names and in the order that they had before llama.cpp converted them.

mod file;
mod header;
mod kind;
mod layout;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::OnceLock;

use sha2::{Digest, Sha256};
use warpline_kernels::{AnyPart, BlockType, Blocks, Dense, Part, Quant, Values, Weights};

use self::file::Tensor;
pub(crate) use self::file::{File, part_names};
pub(crate) use self::header::MAGIC;
pub(crate) use self::kind::{Kind, nearest_supported};
use self::layout::split_layer;
pub(crate) use self::layout::{Layout, Names, Transposed};
use super::stacks::check_fp4_scales;
use crate::Result;
use crate::shard::Rectangle;

pub(crate) struct Gguf {
    pub file: File,
    layout: Layout,
}

impl Gguf {
    /// `parts` are all the matrices of the model's layers.
    pub fn new(file: File, layout: Layout, parts: impl Iterator<Item = Rectangle>) -> Result<Self> {
        let mut whole = Self { file, layout };
        whole.part_joined_tensors()?;
        whole.refuse_unused_terms(parts)?;
        Ok(whole)
    }

    fn part_joined_tensors(&mut self) -> Result<()> {
        for ((linears, joined), end) in self.layout.joined.iter().flat_map(|all| [(all, "weight"), (all, "bias")]) {
            let name = format!("{}{joined}.{end}", split_layer(&linears[0].name).0);
            let Some(tensor) = self.file.tensors.remove(&name) else { continue };
            let shape = |rows| if end == "bias" { vec![rows] } else { vec![rows, linears[0].shape[1]] };
            let height = linears.iter().map(|linear| linear.shape[0]).sum();
            let mut at = tensor.shaped(&shape(height))?.span.start;
            for linear in linears {
                let shape = shape(linear.shape[0]);
                let span = at..at + tensor.kind.bytes(&shape).ok_or_else(|| tensor.refuse("cannot be quantized"))?;
                at = span.end;
                let name = format!("{}.{end}", self.layout.stored_name(&linear.name));
                self.file.tensors.insert(name, Tensor { shape, span, ..tensor.clone() });
            }
        }
        Ok(())
    }

    /// llama.cpp applies a bias or a scale that it finds beside almost any matrix. To skip one would be another model.
    fn refuse_unused_terms(&self, parts: impl Iterator<Item = Rectangle>) -> Result<()> {
        let (mut matrices, mut biased) = (BTreeSet::from(["output".to_owned()]), BTreeSet::new());
        for part in parts {
            let name = self.locate(&part).0;
            biased.extend(part.bias.then(|| name.clone()));
            matrices.insert(name);
        }
        let is_named = |name: &str| self.layout.names.iter().copied().flatten().any(|(_, known)| name.ends_with(known));
        let is_unused = |name: &str| match name.rsplit_once('.') {
            Some((matrix, "bias")) => matrices.contains(matrix) && !biased.contains(matrix),
            Some((matrix, "scale")) => matrices.contains(matrix) && !is_named(name),
            _ => false,
        };
        match self.file.tensors.iter().find(|(name, _)| is_unused(name)) {
            Some((_, tensor)) => Err(tensor.refuse("is not supported in a model of this architecture")),
            None => Ok(()),
        }
    }

    /// The name before `.weight` of the tensor that holds a part, its shape, and the row at which the part's matrix starts.
    fn locate(&self, part: &Rectangle) -> (String, [usize; 3], usize) {
        let [rows, width] = part.shape;
        let Some(stack) = &part.stacked else { return (self.layout.stored_name(&part.name), [1, rows, width], 0) };
        let name = |role: &str| format!("{}ffn_{role}_exps", split_layer(&part.name).0);
        match stack.half {
            Some(half) if self.file.find(&(name("gate_up") + ".weight")).is_some() => {
                (name("gate_up"), [stack.experts, 2 * rows, width], (2 * stack.expert + half) * rows)
            }
            half => (
                name(half.map_or("down", |half| ["gate", "up"][half])),
                [stack.experts, rows, width],
                stack.expert * rows,
            ),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.find(&self.layout.stored_name(name)).is_some()
    }

    pub fn kind(&self, part: &Rectangle) -> Option<Kind> {
        self.file.find(&(self.locate(part).0 + ".weight")).map(|tensor| tensor.kind)
    }

    /// A part as it is stored, or to be quantized by `quant`. `spare` keeps plain weights that had to be rearranged.
    pub fn part<'a>(
        &'a self,
        part: &Rectangle,
        quant: Option<Quant>,
        spare: &'a OnceLock<Vec<u8>>,
    ) -> Result<AnyPart<'a>> {
        let ((name, shape, first), width) = (self.locate(part), part.shape[1]);
        let tensor = self.file.get(&format!("{name}.weight"))?.shaped(&shape)?;
        let row_bytes = tensor.span.len() / (shape[0] * shape[1]);
        let span = |rows: &Range<usize>| {
            tensor.span.start + (first + rows.start) * row_bytes..tensor.span.start + (first + rows.end) * row_bytes
        };
        let rows = places(self.layout.rows.get(&part.name), part.rows.clone());
        let bytes = match &rows[..] {
            [rows] => {
                tensor.file.prefetch(span(rows));
                Cow::Borrowed(&tensor.file.map[span(rows)])
            }
            _ => Cow::Owned(rows.iter().map(|rows| &tensor.file.map[span(rows)]).collect::<Vec<_>>().concat()),
        };
        let bias = part.bias.then(|| {
            let all = self.file.get(&format!("{name}.bias"))?.shaped(&shape[..2])?;
            Ok(all.floats_in(first..first + part.shape[0])?).map(|own| picked(&own, &rows))
        });
        let bias = bias.map_or(Ok(None), |bias: Result<_>| bias.map(Some))?;

        let columns = self.layout.columns.get(&part.name);
        match tensor.kind {
            Kind::Blocks(kind) => {
                let kept = places(columns, part.columns.clone());
                super::check_cut(&tensor.name, &kept)?;
                if kind == BlockType::MXFP4 {
                    check_fp4_scales(bytes.iter().step_by(kind.bytes())).map_err(|reason| tensor.refuse(reason))?;
                }
                Ok(AnyPart::Blocks(Blocks::new(kind, bytes, width, kept, 1.0), bias))
            }
            Kind::Plain(dtype) => {
                let size = dtype.size();
                let order: Vec<_> =
                    places(columns, 0..width).iter().map(|run| run.start * size..run.end * size).collect();
                let bytes = match bytes {
                    Cow::Borrowed(bytes) if order.len() == 1 => bytes,
                    _ => spare.get_or_init(|| {
                        bytes.chunks(row_bytes).map(|row| picked(row, &order)).collect::<Vec<_>>().concat()
                    }),
                };
                let (values, rows, columns) = (Values::Stored { dtype, bytes }, part.rows.len(), part.columns.clone());
                Ok(AnyPart::Weights(Part {
                    weights: Weights::Dense(Dense { values, rows, width, columns, quant }),
                    bias,
                }))
            }
        }
    }

    /// A small tensor, by its whole name.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.file.get(&self.layout.stored_name(name))?.shaped(shape)?;
        let values = tensor.floats()?;
        let values = picked(&values, &places(self.layout.rows.get(name), 0..values.len()));
        if !self.layout.negated_exponentials.iter().any(|listed| listed == name) {
            return Ok(values);
        }
        let logarithm = |value: f32| (value <= 0.0).then(|| value.abs().ln());
        values.into_iter().map(logarithm).collect::<Option<_>>().ok_or_else(|| tensor.refuse("must not be positive"))
    }

    /// The kind of file, if any tensor is quantized.
    pub fn quant_method(&self) -> Option<&'static str> {
        let is_quantized = self.file.tensors.values().any(|tensor| matches!(tensor.kind, Kind::Blocks(_)));
        is_quantized.then(|| kind::file_type(self.file.keys().get("general.file_type").and_then(|kind| kind.as_u64())))
    }

    /// Gives back the pages of a part's tensor. A stack goes with its first expert.
    pub fn release(&self, part: &Rectangle) {
        if part.stacked.as_ref().is_none_or(|stack| stack.expert == 0) {
            self.file
                .find(&(self.locate(part).0 + ".weight"))
                .inspect(|tensor| tensor.file.release(tensor.span.clone()));
        }
    }

    /// Hashes every tensor's name, type and shape, and a few bytes from its middle.
    pub fn sample_into(&self, digest: &mut Sha256) {
        for (name, tensor) in &self.file.tensors {
            let bytes = tensor.bytes();
            digest.update(format!("{name} {} {:?}", tensor.kind, tensor.shape));
            digest.update(&bytes[bytes.len() / 2..bytes.len().min(bytes.len() / 2 + 256)]);
            tensor.file.release(tensor.span.clone());
        }
    }
}

/// Where the file has these rows or columns, in as few runs as can be.
fn places(order: Option<&Transposed>, wanted: Range<usize>) -> Vec<Range<usize>> {
    let Some(order) = order else { return vec![wanted] };
    let mut runs: Vec<Range<usize>> = Vec::new();
    for place in wanted.map(|index| order.place(index)) {
        match runs.last_mut() {
            Some(run) if run.end == place => run.end += 1,
            _ => runs.push(place..place + 1),
        }
    }
    runs
}

fn picked<T: Copy>(values: &[T], runs: &[Range<usize>]) -> Vec<T> {
    runs.iter().map(|run| &values[run.clone()]).collect::<Vec<_>>().concat()
}
