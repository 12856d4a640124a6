//! The forms that operations take beyond a plain Llama's. Each type here can grow.

use crate::{AnyPart, Attention, Backend, Heads, Stacking};

/// What a gated matrix applies to its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    #[default]
    Silu,
    /// GELU in its approximation by tanh.
    GeluTanh,
    /// With the gate at most this many thousandths, and up within them: `gate sigmoid(1.702 gate) (up + 1)`.
    Clamped(u32),
}

/// How a matrix's parts combine, and how they are rounded.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MatrixForm {
    /// With it the parts are gate and up, and the output is `activation(gate x) * (up x)`.
    pub gate: Option<Activation>,
    /// Whether [`Quant::Fp8`](crate::Quant::Fp8) takes a scale for each 128 rows and columns of a part.
    pub fp8_blocks: bool,
    /// Whether four-bit weights are MXFP4: codes in e2m1 without zero points, whose scales are powers of two.
    pub fp4: bool,
    /// If there are any, the parts are those of so many equal matrices, one after the other.
    pub experts: usize,
}

impl MatrixForm {
    pub fn new(gate: Option<Activation>, fp8_blocks: bool) -> Self {
        Self { gate, fp8_blocks, ..Self::default() }
    }

    pub(crate) fn of(stacking: Stacking) -> Self {
        Self::new((stacking == Stacking::SwiGlu).then_some(Activation::Silu), false)
    }

    /// Asserts that the parts fit together, and returns their number of columns.
    pub(crate) fn check(self, parts: &[AnyPart]) -> usize {
        let size = |part: &AnyPart| (part.rows(), part.columns());
        let each = if self.experts == 0 { parts.len() } else { 1 + usize::from(self.gate.is_some()) };
        let are_alike = parts.len() == self.experts * each && parts.iter().all(|part| size(part) == size(&parts[0]));
        assert!(self.experts == 0 || are_alike, "experts are of one shape");
        parts.chunks(each).map(|parts| self.stacking().check(parts)).max().expect("a matrix has parts")
    }

    pub(crate) fn stacking(self) -> Stacking {
        if self.gate.is_some() { Stacking::SwiGlu } else { Stacking::Rows }
    }
}

/// What is added to the residual stream.
#[non_exhaustive]
pub enum Addend<'a, B: Backend> {
    Sums(&'a B::Sums),
    /// The matrix times the buffer.
    Product(&'a B::Buffer, &'a B::Matrix),
    /// Another stream, before its norm.
    Stream(&'a B::Stream),
    /// The first rows of a stream that an earlier pass has left, one for each token of this step.
    LeftStream(&'a B::Step, &'a B::Stream),
    /// The same of a buffer.
    LeftBuffer(&'a B::Step, &'a B::Buffer),
    /// So that the stream can be read through another norm.
    Nothing,
}

/// `stream = (stream + norm(addend)) * scale`, to be read through `next`.
#[non_exhaustive]
pub struct Update<'a, B: Backend> {
    /// Whether the stream's old contents are dropped.
    pub starts: bool,
    pub norm: Option<&'a B::Norm>,
    pub scale: f32,
    /// Without it, the stream is read as it is.
    pub next: Option<&'a B::Norm>,
}

impl<'a, B: Backend> Update<'a, B> {
    pub fn adding(norm: Option<&'a B::Norm>, scale: f32, next: Option<&'a B::Norm>) -> Self {
        Self { starts: false, norm, scale, next }
    }

    pub fn starting(scale: f32, next: Option<&'a B::Norm>) -> Self {
        Self { starts: true, norm: None, scale, next }
    }

    /// The next norm, if the update is a bare sum followed by it.
    pub(crate) fn plain(&self) -> Option<&'a B::Norm> {
        self.next.filter(|_| self.norm.is_none() && self.scale == 1.0)
    }
}

/// What follows the queries in a token's row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Projected {
    #[default]
    KeysAndValues,
    /// Keys, which before their norm and rotation are the values too.
    KeysAsValues,
    /// Nothing: an earlier layer has stored the keys and values.
    QueriesOnly,
}

/// How a layer's attention departs from what [`Backend::attention`] computes. The default does not.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionForm {
    /// The cache group whose pages it uses.
    pub group: usize,
    pub projected: Projected,
    /// Whether each query head is followed by as many gates, whose sigmoids multiply its result.
    pub gated: bool,
    /// Whether each value head passes an RMSNorm without weights. It goes with norms of the queries and keys.
    pub norms_values: bool,
    /// Multiplies the queries.
    pub query_gain: f32,
    /// `(g, n)`: a query is also multiplied by `1 + g ln(1 + position div n)`.
    pub query_growth: Option<(f32, usize)>,
}

impl AttentionForm {
    /// The width of a token's row of queries and what comes with them.
    pub fn width(self, heads: Heads) -> usize {
        let kinds = match self.projected {
            Projected::KeysAndValues => 2,
            Projected::KeysAsValues => 1,
            Projected::QueriesOnly => 0,
        };
        ((1 + usize::from(self.gated)) * heads.query + kinds * heads.kv) * heads.size
    }
}

impl Default for AttentionForm {
    fn default() -> Self {
        Self {
            group: 0,
            projected: Projected::default(),
            gated: false,
            norms_values: false,
            query_gain: 1.0,
            query_growth: None,
        }
    }
}

/// A layer's attention in any form.
#[non_exhaustive]
pub struct Attend<'a, B: Backend> {
    /// A rope with fewer frequencies than half a head turns, and scales, only the head's first values.
    pub layer: Attention<'a, B>,
    pub form: AttentionForm,
    /// For each query head, a logit that joins its softmax and has no value.
    pub sinks: Option<&'a B::Sums>,
}

impl<'a, B: Backend> Attend<'a, B> {
    pub fn new(layer: Attention<'a, B>, form: AttentionForm, sinks: Option<&'a B::Sums>) -> Self {
        Self { layer, form, sinks }
    }
}

/// One layer's own input for each token: its slice of `scale * looked_up + norm(projected)`.
#[non_exhaustive]
pub struct LayerInput<'a, B: Backend> {
    pub looked_up: &'a B::Sums,
    pub scale: f32,
    pub projected: &'a B::Sums,
    /// As wide as a slice.
    pub norm: &'a B::Norm,
    pub slice: usize,
}

impl<'a, B: Backend> LayerInput<'a, B> {
    pub fn new(looked_up: &'a B::Sums, scale: f32, projected: &'a B::Sums, norm: &'a B::Norm, slice: usize) -> Self {
        Self { looked_up, scale, projected, norm, slice }
    }
}

/// The taps of a [`Delta`]'s convolution.
pub const DELTA_TAPS: usize = 4;

/// A layer of Gated DeltaNet.
///
/// A token's row is the queries and keys of every key head, then the values and the `z` of every value head. The first
/// three pass a causal convolution and SiLU, and queries and keys are scaled to unit length. With gates `a` and `b`, a
/// value head's matrix `S` decays by `exp(-rate softplus(a + bias))`; then `S += k (sigmoid(b) (v - S'k))'`; and the
/// result is `norm(S'q / sqrt(size)) silu(z)`.
#[non_exhaustive]
pub struct Delta<'a, B: Backend> {
    /// `query` counts the value heads, and `kv` the key heads that they share.
    pub heads: Heads,
    /// Those of each channel, of which the last meets the token itself.
    pub taps: &'a B::Sums,
    /// Each value head's rate, then each one's bias.
    pub decays: &'a B::Sums,
    pub norm: &'a B::Norm,
}

impl<'a, B: Backend> Delta<'a, B> {
    pub fn new(heads: Heads, taps: &'a B::Sums, decays: &'a B::Sums, norm: &'a B::Norm) -> Self {
        Self { heads, taps, decays, norm }
    }
}

/// How a router's logits choose and weigh a token's experts.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Routing {
    pub experts: usize,
    /// Those with the largest logits; among equals, the lowest. Their weights are the softmax.
    pub chosen: usize,
    /// Whether that is over the chosen alone.
    pub normalized: bool,
    /// Whether there is one more expert, which every token takes, and one more logit, whose sigmoid weighs it.
    pub shared: bool,
}

impl Routing {
    pub fn new(experts: usize, chosen: usize, normalized: bool, shared: bool) -> Self {
        Self { experts, chosen, normalized, shared }
    }

    /// The experts of one token.
    pub(crate) fn slots(self) -> usize {
        self.chosen + usize::from(self.shared)
    }

    /// The experts that so many tokens would take, if each chose at random.
    pub(crate) fn expected(self, tokens: usize) -> usize {
        let missed = (1.0 - self.chosen as f64 / self.experts.max(1) as f64).powi(tokens as i32);
        (self.experts as f64 * (1.0 - missed)).round() as usize + usize::from(self.shared)
    }
}

/// A mixture of gated MLPs, whose matrices are [stacks](MatrixForm::experts).
#[non_exhaustive]
pub struct Experts<'a, B: Backend> {
    pub routing: Routing,
    pub logits: &'a B::Sums,
    /// Multiply each routed expert's weight.
    pub scales: Option<&'a B::Sums>,
    pub gate_up: &'a B::Matrix,
    pub down: &'a B::Matrix,
}

impl<'a, B: Backend> Experts<'a, B> {
    pub fn new(
        routing: Routing,
        logits: &'a B::Sums,
        scales: Option<&'a B::Sums>,
        [gate_up, down]: &'a [B::Matrix; 2],
    ) -> Self {
        Self { routing, logits, scales, gate_up, down }
    }
}

/// Where a mixture's result goes.
#[non_exhaustive]
pub enum Mixed<'a, B: Backend> {
    Sums(&'a mut B::Sums),
    /// Into the stream that it read.
    Update(Update<'a, B>),
}
