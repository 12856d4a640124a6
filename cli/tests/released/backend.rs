//! An outside implementation of `Backend`. It has types of its own and only the required methods, and leaves the
//! arithmetic to [`Cpu`].

use warpline_kernels::{
    Attention, Backend, Batch, Cpu, Device, Input, KernelTime, KvShape, Limits, Mask, Memory, Output, Part, Picked,
    Result, Stacking,
};

pub struct Outside(pub Cpu);

/// Implements no trait, so a new bound on an associated type is noticed.
pub struct Own<T>(T, std::marker::PhantomData<*const ()>);

fn own<T>(value: T) -> Own<T> {
    Own(value, std::marker::PhantomData)
}

impl Backend for Outside {
    type Matrix = Own<<Cpu as Backend>::Matrix>;
    type Norm = Own<<Cpu as Backend>::Norm>;
    type Rope = Own<<Cpu as Backend>::Rope>;
    type Buffer = Own<<Cpu as Backend>::Buffer>;
    type Sums = Own<<Cpu as Backend>::Sums>;
    type Stream = Own<<Cpu as Backend>::Stream>;
    type Kv = Own<<Cpu as Backend>::Kv>;
    type Step = Own<<Cpu as Backend>::Step>;

    fn device(&self) -> Device {
        Device { name: "outside".to_owned(), is_gpu: false, datasheet_gb_s: None }
    }

    fn memory(&self) -> Result<Memory> {
        self.0.memory()
    }

    fn load_matrix(&mut self, parts: &[Part], stacking: Stacking) -> Result<Self::Matrix> {
        self.0.load_matrix(parts, stacking).map(own)
    }

    fn matrix_bytes(matrix: &Self::Matrix) -> usize {
        Cpu::matrix_bytes(&matrix.0)
    }

    fn load_norm(&mut self, weights: &[f32], epsilon: f32) -> Result<Self::Norm> {
        self.0.load_norm(weights, epsilon).map(own)
    }

    fn load_rope(&mut self, frequencies: &[f32], magnitude: f32) -> Result<Self::Rope> {
        self.0.load_rope(frequencies, magnitude).map(own)
    }

    fn new_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer> {
        self.0.new_buffer(rows, width).map(own)
    }

    fn new_sums(&mut self, rows: usize, width: usize) -> Result<Self::Sums> {
        self.0.new_sums(rows, width).map(own)
    }

    fn new_stream(&mut self, rows: usize, width: usize) -> Result<Self::Stream> {
        self.0.new_stream(rows, width).map(own)
    }

    fn new_step(&mut self, limits: &Limits) -> Result<Self::Step> {
        self.0.new_step(limits).map(own)
    }

    fn new_kv(&mut self, shape: KvShape) -> Result<Self::Kv> {
        self.0.new_kv(shape).map(own)
    }

    fn load_step(&mut self, step: &mut Self::Step, batch: &Batch) -> Result<()> {
        self.0.load_step(&mut step.0, batch)
    }

    fn embed(
        &mut self,
        step: &Self::Step,
        table: &Self::Matrix,
        first_token: usize,
        kv: &mut Self::Kv,
        out: &mut Self::Sums,
    ) -> Result<()> {
        self.0.embed(&step.0, &table.0, first_token, &mut kv.0, &mut out.0)
    }

    fn start_stream(&mut self, x: &Self::Sums, norm: &Self::Norm, stream: &mut Self::Stream) -> Result<()> {
        self.0.start_stream(&x.0, &norm.0, &mut stream.0)
    }

    fn add_to_stream(&mut self, x: &Self::Sums, norm: &Self::Norm, stream: &mut Self::Stream) -> Result<()> {
        self.0.add_to_stream(&x.0, &norm.0, &mut stream.0)
    }

    fn linear(&mut self, input: Input<Self>, matrix: &Self::Matrix, output: Output<Self>) -> Result<()> {
        let input = match input {
            Input::Plain(buffer) => Input::Plain(&buffer.0),
            Input::Normed(stream) => Input::Normed(&stream.0),
        };
        let output = match output {
            Output::Store(buffer) => Output::Store(&mut buffer.0),
            Output::Sums(sums) => Output::Sums(&mut sums.0),
            Output::Residual(stream, norm) => Output::Residual(&mut stream.0, &norm.0),
        };
        self.0.linear(input, &matrix.0, output)
    }

    fn attention(
        &mut self,
        step: &Self::Step,
        qkv: &mut Self::Buffer,
        Attention { layer, rope, qk_norm, window }: Attention<Self>,
        kv: &mut Self::Kv,
        out: &mut Self::Buffer,
    ) -> Result<()> {
        let layer = Attention { layer, rope: &rope.0, qk_norm: qk_norm.map(|(q, k)| (&q.0, &k.0)), window };
        self.0.attention(&step.0, &mut qkv.0, layer, &mut kv.0, &mut out.0)
    }

    fn select_picks(
        &mut self,
        step: &Self::Step,
        stream: &Self::Stream,
        norm: &Self::Norm,
        out: &mut Self::Buffer,
    ) -> Result<()> {
        self.0.select_picks(&step.0, &stream.0, &norm.0, &mut out.0)
    }

    fn all_reduce(&mut self, x: &mut Self::Sums) -> Result<()> {
        self.0.all_reduce(&mut x.0)
    }

    fn all_gather(&mut self, share: &Self::Sums, whole: &mut Self::Sums) -> Result<()> {
        self.0.all_gather(&share.0, &mut whole.0)
    }

    fn sample(&mut self, step: &mut Self::Step, logits: &Self::Sums, kv: &Self::Kv, masks: &[Mask]) -> Result<()> {
        self.0.sample(&mut step.0, &logits.0, &kv.0, masks)
    }

    fn collect(&mut self, step: &mut Self::Step) -> Result<Vec<Picked>> {
        self.0.collect(&mut step.0)
    }

    fn profile(
        &mut self,
        step: &Self::Step,
        mut pass: impl FnMut(&mut Self, &Self::Step) -> Result<()>,
    ) -> Result<Vec<KernelTime>> {
        let started = std::time::Instant::now();
        pass(self, step)?;
        let microseconds = started.elapsed().as_secs_f64() * 1e6;
        Ok(vec![KernelTime { name: "pass".to_owned(), launches: 1, microseconds, bytes: 0, flops: 0 }])
    }

    fn read_ceiling_gb_s(&mut self) -> Result<f64> {
        self.0.read_ceiling_gb_s()
    }
}
