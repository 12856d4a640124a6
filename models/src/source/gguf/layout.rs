//! How llama.cpp's converter renames, reorders and joins a model's tensors. Each family fills this in.

use std::collections::BTreeMap;

use crate::spec::Linear;

/// Names in a [`Spec`](crate::spec::Spec), and in the file: of a layer's tensors, those after its number.
pub(crate) type Names = &'static [(&'static str, &'static str)];

/// All names here are the spec's.
#[derive(Default)]
pub(crate) struct Layout {
    /// The first match counts.
    pub names: Vec<Names>,
    /// Of a matrix's rows and its bias, or of the values of a small tensor.
    pub rows: BTreeMap<String, Transposed>,
    pub columns: BTreeMap<String, Transposed>,
    /// Small tensors that hold `-exp(x)` in place of `x`.
    pub negated_exponentials: Vec<String>,
    /// Matrices that some files have one below the other, and the name in the file of that layer's tensor.
    pub joined: Vec<(Vec<Linear>, &'static str)>,
}

/// From `start` on, each `outer` groups of `inner` runs of `run` values are stored as `inner` groups of `outer` runs.
#[derive(Clone, Copy)]
pub(crate) struct Transposed {
    pub start: usize,
    pub outer: usize,
    pub inner: usize,
    pub run: usize,
}

impl Transposed {
    /// Where the file has a value.
    pub(super) fn place(self, index: usize) -> usize {
        let Self { start, outer, inner, run } = self;
        let Some(runs) = index.checked_sub(start).map(|past| past / run % (outer * inner)) else { return index };
        index - runs * run + (runs % inner * outer + runs / inner) * run
    }
}

/// What the file's names of that layer start with, and the rest of `name`.
pub(super) fn split_layer(name: &str) -> (String, &str) {
    let in_layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    in_layer.map_or((String::new(), name), |(layer, rest)| (format!("blk.{layer}."), rest))
}

impl Layout {
    /// Takes a whole name, or one that ends before `.weight` or `.bias`.
    pub(super) fn stored_name(&self, name: &str) -> String {
        let (layer, name) = split_layer(name);
        let renamed = self.names.iter().copied().flatten().find_map(|(ours, theirs)| {
            let end = name.strip_prefix(ours).filter(|end| ["", ".weight", ".bias"].contains(end))?;
            Some(format!("{layer}{theirs}{end}"))
        });
        renamed.unwrap_or_else(|| layer + name)
    }
}
