//! A matrix of f32 in host memory, and the operations that work a row at a time.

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

    pub(crate) fn iter(&self) -> std::slice::Chunks<'_, f32> {
        self.values.chunks(self.width)
    }

    pub(crate) fn iter_mut(&mut self) -> std::slice::ChunksMut<'_, f32> {
        self.values.chunks_mut(self.width)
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

impl Norm {
    pub(crate) fn apply(&self, row: &mut [f32]) {
        assert_eq!(row.len(), self.weights.len(), "a norm is as wide as its input");
        let mean_square = row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32;
        let scale = 1.0 / (mean_square + self.epsilon).sqrt();
        row.iter_mut().zip(&self.weights).for_each(|(value, weight)| *value *= scale * weight);
    }
}

pub struct Rope {
    pub(crate) frequencies: Vec<f32>,
    pub(crate) magnitude: f32,
}

impl Rope {
    /// Rotates consecutive heads. The angle is rounded to f32, as it is in the models' training.
    pub(crate) fn apply(&self, heads: &mut [f32], position: usize) {
        let half = self.frequencies.len();
        for (i, frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            for head in heads.chunks_mut(2 * half) {
                let (a, b) = (head[i] * self.magnitude, head[i + half] * self.magnitude);
                (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
            }
        }
    }
}
