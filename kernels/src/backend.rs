//! The operations that a forward pass is made of.

use serde::{Deserialize, Serialize};

use crate::{
    Activation, Addend, AnyPart, Attend, AttentionForm, Batch, CacheGroup, Delta, Error, Experts, LayerInput, Mask,
    MatrixForm, Mixed, PAGE_TOKENS, Part, Picked, Result, Stacking, Update, Work,
};

/// A device that runs a decoder.
///
/// Everything is allocated before the first step. Calls queue work and may return before it is done; only
/// [`collect`](Self::collect) waits. A step is [`load_step`](Self::load_step), the forward pass inside
/// [`forward`](Self::forward), then [`sample`](Self::sample); two steps may be queued before the older one is
/// collected.
///
/// Buffers have a row for each token and remember how many rows were last written, so an operation's output has
/// as many rows as its input. A shape that does not match is a bug in the caller, and panics.
///
/// The required methods are enough for a Llama. The provided ones at the end are what models call: each falls back on
/// a required one where that computes the same, and otherwise refuses.
pub trait Backend: Sized {
    /// The weights and bias of a linear layer, or an embedding table.
    type Matrix;
    /// The weights and epsilon of an RMSNorm.
    type Norm;
    /// The frequencies of a rotary embedding.
    type Rope;
    /// Activations, in the precision that the backend feeds to its linear layers.
    type Buffer;
    /// Values in f32: logits, or a rank's share of a sum.
    type Sums;
    /// The residual stream, together with its RMSNorm as the next linear layer needs it.
    type Stream;
    /// The paged keys and values of every layer, and the token id at each position.
    type Kv;
    /// A [`Batch`] as the device sees it, and the recordings of the one pass that runs on it.
    type Step;

    /// What this backend runs on.
    fn device(&self) -> Device;
    /// The device's memory right now.
    fn memory(&self) -> Result<Memory>;

    /// Repacks, and perhaps quantizes, the parts of one matrix. The parts may be dropped afterwards.
    fn load_matrix(&mut self, parts: &[Part], stacking: Stacking) -> Result<Self::Matrix>;
    /// The bytes that a product with this matrix must read.
    fn matrix_bytes(matrix: &Self::Matrix) -> usize;
    /// `x / sqrt(mean(x²) + epsilon) * weights`.
    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Self::Norm>;
    /// Values `i` and `i + size / 2` of a head turn by `position * frequencies[i]` and are scaled by `magnitude`.
    fn load_rope(&mut self, frequencies: &[f32], magnitude: f32) -> Result<Self::Rope>;

    /// Room for `rows` rows of activations.
    fn new_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer>;
    /// Room for `rows` rows of f32.
    fn new_sums(&mut self, rows: usize, width: usize) -> Result<Self::Sums>;
    /// Room for `rows` rows of the residual stream.
    fn new_stream(&mut self, rows: usize, width: usize) -> Result<Self::Stream>;
    /// Room for any batch within `limits`. Call it before the cache is sized from what memory is left.
    fn new_step(&mut self, limits: &Limits) -> Result<Self::Step>;
    /// The KV cache, in place of any before it: what was recorded is forgotten.
    fn new_kv(&mut self, shape: KvShape) -> Result<Self::Kv>;

    /// Compiles the kernels and allocates the scratch that `pass` needs at any batch size, so that no step waits.
    /// Nothing runs, so a cache of one page will do: call it before the real one is sized.
    fn prepare(
        &mut self,
        _step: &mut Self::Step,
        _pass: impl FnMut(&mut Self, &Self::Step) -> Result<()>,
    ) -> Result<()> {
        Ok(())
    }
    /// Records `pass` for [`forward`](Self::forward) to replay, at each size of a decode step.
    fn record(
        &mut self,
        _step: &mut Self::Step,
        _pass: impl FnMut(&mut Self, &Self::Step) -> Result<()>,
    ) -> Result<()> {
        Ok(())
    }
    /// Makes `batch` the step's work.
    fn load_step(&mut self, step: &mut Self::Step, batch: &Batch) -> Result<()>;
    /// Runs `pass`, or replays a recording of it: it must always make the same calls on the same buffers.
    fn forward(&mut self, step: &Self::Step, pass: impl FnOnce(&mut Self, &Self::Step) -> Result<()>) -> Result<()> {
        pass(self, step)
    }

    /// Looks the step's tokens up in `table`, whose first row is token `first_token`; a token outside it gives
    /// zeros. Records the tokens in their pages.
    fn embed(
        &mut self,
        step: &Self::Step,
        table: &Self::Matrix,
        first_token: usize,
        kv: &mut Self::Kv,
        out: &mut Self::Sums,
    ) -> Result<()>;
    /// `stream = x`, to be read through `norm`.
    fn start_stream(&mut self, x: &Self::Sums, norm: &Self::Norm, stream: &mut Self::Stream) -> Result<()>;
    /// `stream += x`, to be read through `norm`.
    fn add_to_stream(&mut self, x: &Self::Sums, norm: &Self::Norm, stream: &mut Self::Stream) -> Result<()>;
    /// `matrix · input + bias`, then SwiGLU if the matrix was stacked for it.
    fn linear(&mut self, input: Input<Self>, matrix: &Self::Matrix, output: Output<Self>) -> Result<()>;
    /// Takes rows of queries, keys and values; norms and rotates the first two, stores the last two in the cache,
    /// and attends causally with a scale of `1 / sqrt(size)`. Clobbers `qkv`.
    fn attention(
        &mut self,
        step: &Self::Step,
        qkv: &mut Self::Buffer,
        layer: Attention<Self>,
        kv: &mut Self::Kv,
        out: &mut Self::Buffer,
    ) -> Result<()>;
    /// The rows of `stream` that the step's picks ask for, through `norm`.
    fn select_picks(
        &mut self,
        step: &Self::Step,
        stream: &Self::Stream,
        norm: &Self::Norm,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Replaces `x` by its sum over the ranks. Does nothing on a backend that has joined no group.
    fn all_reduce(&mut self, x: &mut Self::Sums) -> Result<()>;
    /// Puts the ranks' equally wide `share`s side by side, cut to the width of `whole`. On a backend that has
    /// joined no group, the other ranks' columns are left as they are.
    fn all_gather(&mut self, share: &Self::Sums, whole: &mut Self::Sums) -> Result<()>;

    /// Makes the step's picks from a row of `logits` each. Call it once for every step, even one without picks.
    fn sample(&mut self, step: &mut Self::Step, logits: &Self::Sums, kv: &Self::Kv, masks: &[Mask]) -> Result<()>;
    /// Waits for the oldest step that was not yet collected, and returns its picks.
    fn collect(&mut self, step: &mut Self::Step) -> Result<Vec<Picked>>;

    /// Runs `pass` several times on the loaded step and says where the time goes.
    fn profile(
        &mut self,
        step: &Self::Step,
        pass: impl FnMut(&mut Self, &Self::Step) -> Result<()>,
    ) -> Result<Vec<KernelTime>>;
    /// Measures how fast the device streams memory that no cache holds, in GB/s.
    fn read_ceiling_gb_s(&mut self) -> Result<f64>;

    /// [`load_matrix`](Self::load_matrix) in any form.
    fn load_matrix_as(&mut self, parts: &[AnyPart], form: MatrixForm) -> Result<Self::Matrix> {
        let plain = parts.iter().map(|part| match part {
            AnyPart::Weights(part) => Ok(part.copy()),
            AnyPart::Lent(codes, lent, bias) => Ok(Part { weights: lent.fill(codes), bias: bias.clone() }),
            AnyPart::Blocks(..) => lacks("weights in blocks"),
        });
        match form {
            MatrixForm { gate: None | Some(Activation::Silu), fp8_blocks: false, fp4: false, experts: 0 } => {
                self.load_matrix(&plain.collect::<Result<Vec<_>>>()?, form.stacking())
            }
            _ => lacks("this form of matrix"),
        }
    }
    /// One row of constants.
    fn load_sums(&mut self, _values: &[f32]) -> Result<Self::Sums> {
        lacks("constants")
    }
    /// [`new_step`](Self::new_step), for layers that fall into `windows` beside the group that keeps everything, or
    /// are `recurrent`.
    fn new_grouped_step(&mut self, limits: &Limits, windows: &[CacheGroup], recurrent: bool) -> Result<Self::Step> {
        if windows.is_empty() && !recurrent { self.new_step(limits) } else { lacks("cache groups") }
    }
    /// A step for a pass that drafts after `main`'s. The two read each other's picks. With `limits.drafts` its runs
    /// are as long as `main`'s, and otherwise they are single tokens. Its `windows` are longer than any sequence.
    fn new_draft_step(&mut self, _main: &Self::Step, _limits: &Limits, _windows: &[CacheGroup]) -> Result<Self::Step> {
        lacks("passes that draft")
    }
    /// False only if the step has no picks. A recording keeps the answer, so a pass may branch on it.
    fn may_have_picks(&self, _step: &Self::Step) -> bool {
        true
    }
    /// The width of the sums that hold a [`Delta`]'s state and its log, a slot to a row.
    fn state_width(&self, _heads: Heads) -> usize {
        0
    }
    /// The memory that a page of such a cache takes.
    fn page_bytes(&self, shape: KvShape) -> usize {
        shape.page_bytes()
    }
    /// The cache of one group, beside any others.
    fn new_cache(&mut self, shape: KvShape) -> Result<Self::Kv> {
        self.new_kv(shape)
    }
    /// [`load_step`](Self::load_step), with the pages of every group.
    fn load_work(&mut self, step: &mut Self::Step, work: &Work) -> Result<()> {
        if work.windows.is_empty() { self.load_step(step, &work.batch) } else { lacks("cache groups") }
    }
    /// Adds to the stream as `update` says.
    fn update_stream(&mut self, addend: Addend<Self>, update: Update<Self>, stream: &mut Self::Stream) -> Result<()> {
        let Some(next) = update.plain() else { return lacks("scaled or normed updates of the stream") };
        match addend {
            Addend::Sums(x) if update.starts => self.start_stream(x, next, stream),
            Addend::Sums(x) => self.add_to_stream(x, next, stream),
            Addend::Product(x, matrix) if !update.starts => {
                self.linear(Input::Plain(x), matrix, Output::Residual(stream, next))
            }
            _ => lacks("blocks side by side"),
        }
    }
    /// [`attention`](Self::attention) in any form, on the cache of the form's group.
    fn attend(
        &mut self,
        step: &Self::Step,
        qkv: &mut Self::Buffer,
        Attend { layer, form, sinks }: Attend<Self>,
        kv: &mut Self::Kv,
        out: &mut Self::Buffer,
    ) -> Result<()> {
        if form != AttentionForm::default() || sinks.is_some() {
            return lacks("this form of attention");
        }
        self.attention(step, qkv, layer, kv, out)
    }
    /// [`attend`](Self::attend) on the result of a linear layer, for which `qkv` is room.
    fn project_and_attend(
        &mut self,
        step: &Self::Step,
        (input, matrix): (Input<Self>, &Self::Matrix),
        qkv: &mut Self::Buffer,
        layer: Attend<Self>,
        kv: &mut Self::Kv,
        out: &mut Self::Buffer,
    ) -> Result<()> {
        self.linear(input, matrix, Output::Store(qkv))?;
        self.attend(step, qkv, layer, kv, out)
    }
    /// Runs the step's tokens through a recurrent layer. A row of `gates` is each value head's `a`, then each one's `b`.
    fn delta(
        &mut self,
        _step: &Self::Step,
        _projected: &Self::Buffer,
        _gates: &Self::Sums,
        _layer: Delta<Self>,
        _states: &mut Self::Sums,
        _out: &mut Self::Buffer,
    ) -> Result<()> {
        lacks("recurrent layers")
    }
    /// Gives each token of the stream, through its norm, to its experts, and adds up their results by their weights.
    fn experts(
        &mut self,
        _step: &Self::Step,
        _layer: Experts<Self>,
        _stream: &mut Self::Stream,
        _to: Mixed<Self>,
    ) -> Result<()> {
        lacks("mixtures of experts")
    }
    /// How many routed experts the steps that were collected have read, over all layers. One that several tokens of a
    /// step chose counts once.
    fn experts_read(&self, _step: &Self::Step) -> u64 {
        0
    }
    /// Starts `picks` as the rows of `all` that the step's picks ask for, to be read through `norm`. Returns false,
    /// and does nothing, where that would save no time.
    fn keep_picks(
        &mut self,
        _step: &Self::Step,
        _all: &Self::Stream,
        _norm: Option<&Self::Norm>,
        _picks: &mut Self::Stream,
    ) -> Result<bool> {
        Ok(false)
    }
    /// `gate = gelu(gate) * input`.
    fn gate_by_layer_input(&mut self, _gate: &mut Self::Buffer, _input: LayerInput<Self>) -> Result<()> {
        lacks("per-layer inputs")
    }
    /// `logits = cap * tanh(logits / cap)`.
    fn cap_logits(&mut self, _logits: &mut Self::Sums, _cap: f32) -> Result<()> {
        lacks("soft-capped logits")
    }
}

fn lacks<T>(what: &str) -> Result<T> {
    Err(Error::Unsupported(format!("this model needs {what}, which this backend does not have")))
}

/// What a linear layer reads.
pub enum Input<'a, B: Backend> {
    Plain(&'a B::Buffer),
    /// The stream, through the norm that came with its last update.
    Normed(&'a B::Stream),
}

/// Where a linear layer's result goes.
pub enum Output<'a, B: Backend> {
    Store(&'a mut B::Buffer),
    /// May be wider than the matrix is high; the other columns are then unspecified.
    Sums(&'a mut B::Sums),
    /// [`Backend::add_to_stream`], fused.
    Residual(&'a mut B::Stream, &'a B::Norm),
}

/// What differs between the attention of one layer and another's.
pub struct Attention<'a, B: Backend> {
    pub layer: usize,
    pub rope: &'a B::Rope,
    /// RMSNorms over each query head and each key head, before the rotation.
    pub qk_norm: Option<(&'a B::Norm, &'a B::Norm)>,
    /// A token sees this many positions, its own included.
    pub window: Option<usize>,
}

/// The attention heads of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// A multiple of `kv`.
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

impl Heads {
    /// The width of a row of queries, keys and values.
    pub fn qkv_width(self) -> usize {
        (self.query + 2 * self.kv) * self.size
    }
}

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvDtype {
    #[default]
    Bf16,
    /// e4m3, unscaled and saturating.
    Fp8,
}

impl KvDtype {
    /// Bytes in one value.
    pub fn size(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }
}

/// The dimensions of a KV cache.
#[derive(Clone, Copy, Debug)]
pub struct KvShape {
    pub layers: usize,
    pub heads: Heads,
    pub dtype: KvDtype,
    pub pages: usize,
}

impl KvShape {
    /// The bytes of keys and values in one page, over all layers.
    pub fn page_bytes(self) -> usize {
        2 * self.layers * self.heads.kv * self.heads.size * PAGE_TOKENS * self.dtype.size()
    }
}

/// The largest batch that a step must hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in a step, and so the rows of the pass's buffers.
    pub tokens: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// Picks in a step, and so the rows of logits. At least `sequences`, at most `tokens`.
    pub picks: usize,
    /// Positions in a sequence.
    pub context_tokens: usize,
    /// The width of the logits.
    pub vocabulary: usize,
    pub heads: Heads,
    /// Whether steps that verify drafts are common enough to prepare graphs for.
    pub drafts: bool,
}

/// Switches that apply to a whole backend.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Launch every kernel of every step, with the results that graphs would give.
    pub no_graphs: bool,
    /// Make a token's result independent of its batch, bit for bit. The CPU always is.
    pub deterministic: bool,
    /// Use only the kernels that every supported card has.
    pub portable: bool,
    /// Never round a linear layer's inputs to FP8, which large products with FP8 weights otherwise do from sm_89 on.
    pub no_fp8_activations: bool,
}

/// What a backend runs on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    /// The card's or the processor's name.
    pub name: String,
    pub is_gpu: bool,
    /// Memory bandwidth by the clock and bus width that the card reports.
    pub datasheet_gb_s: Option<f64>,
}

/// A device's memory.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub free_bytes: usize,
    pub total_bytes: usize,
}

/// One kind of launch in a forward pass. The figures are totals over its launches in one pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelTime {
    pub name: String,
    pub launches: usize,
    pub microseconds: f64,
    /// The least that must move to or from memory.
    pub bytes: u64,
    pub flops: u64,
}

/// Carries values between the ranks of a CPU backend.
pub trait Exchange: Send {
    /// Returns every rank's `mine`, in rank order. All ranks pass equally many values.
    fn all_gather(&mut self, mine: &[f32]) -> Result<Vec<f32>>;
}
