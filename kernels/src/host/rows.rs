//! A matrix of f32 in host memory, and the constants that its rows meet.

/// Rows of equal width.
#[derive(Clone)]
pub struct Rows {
    pub(crate) width: usize,
    pub(crate) values: Vec<f32>,
}

impl Rows {
    pub(crate) fn new(width: usize) -> Self {
        Self { width, values: Vec::new() }
    }

    pub(crate) fn count(&self) -> usize {
        self.values.len() / self.width
    }

    /// Makes this `count` rows of zeros.
    pub(crate) fn reset(&mut self, count: usize) {
        self.values.clear();
        self.values.resize(count * self.width, 0.0);
    }

    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub(crate) fn iter(&self) -> std::slice::Chunks<'_, f32> {
        self.values.chunks(self.width)
    }

    pub(crate) fn iter_mut(&mut self) -> std::slice::ChunksMut<'_, f32> {
        self.values.chunks_mut(self.width)
    }

    /// Makes row `to` a copy of another, or zeros. Rows take memory only once they are reached.
    pub(crate) fn copy_row(&mut self, from: Option<usize>, to: usize) {
        let (width, reached) = (self.width, to.max(from.unwrap_or(0)) + 1);
        self.values.resize(self.values.len().max(reached * width), 0.0);
        match from {
            Some(from) if from == to => {}
            Some(from) => self.values.copy_within(from * width..(from + 1) * width, to * width),
            None => self.values[to * width..][..width].fill(0.0),
        }
    }

    /// Copies `from` into the columns from `first_column` on, as far as they go.
    pub(crate) fn paste(&mut self, first_column: usize, from: &Rows) {
        for (to, from) in self.iter_mut().zip(from.iter()) {
            to.iter_mut().skip(first_column).zip(from).for_each(|(to, &from)| *to = from);
        }
    }
}

pub struct Norm {
    pub(crate) weights: Vec<f32>,
    pub(crate) epsilon: f32,
}

pub struct Rope {
    pub(crate) frequencies: Vec<f32>,
    pub(crate) magnitude: f32,
}
