//! `warpline-kernels`. [`crate::models`] runs its backends.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use warpline_kernels::cuda::{self, Cuda, NcclAbort, NcclId};
use warpline_kernels::selftest::{self, Check};
use warpline_kernels::timing::{self, Timing};
use warpline_kernels::{
    Backend, Batch, Code, Cpu, Dense, Device, Dtype, Error, Exchange, Heads, Host, KernelTime, KvDtype, KvShape,
    Limits, MAX_TOP_LOGPROBS, Mask, Memory, Options, PAGE_TOKENS, Part, Pick, Picked, Pool, Quant, Quantized,
    Reference, Result, Sampling, Sequence, Stacking, Token, Values, Weights,
};

const _: () = {
    literal! { Heads { query: usize, kv: usize, size: usize } }
    literal! { KvShape { layers: usize, heads: Heads, dtype: KvDtype, pages: usize } }
    literal! { Limits {
        tokens: usize, sequences: usize, picks: usize, context_tokens: usize, vocabulary: usize, heads: Heads,
        drafts: bool,
    } }
    literal! { Options { no_graphs: bool, deterministic: bool, portable: bool, no_fp8_activations: bool } }
    literal! { Device { name: String, is_gpu: bool, datasheet_gb_s: Option<f64> } }
    literal! { Memory { free_bytes: usize, total_bytes: usize } }
    literal! { KernelTime { name: String, launches: usize, microseconds: f64, bytes: u64, flops: u64 } }
    literal! { Batch { sequences: Vec<Sequence> } }
    literal! { Sequence { start: usize, tokens: Vec<Token>, pages: Vec<u32>, picks: Vec<Pick> } }
    literal! { Pick { sampling: Arc<Sampling>, target: Option<u32> } }
    literal! { Sampling {
        temperature: f32, top_k: Option<u32>, top_p: f32, min_p: f32, seed: u64, repetition_penalty: f32,
        frequency_penalty: f32, presence_penalty: f32, prompt_tokens: usize, bias: Vec<(u32, f32)>,
        logprobs: Option<usize>,
    } }
    literal! { Mask { pick: usize, allowed: Vec<u32> } }
    literal! { Picked { token: Option<u32>, logprob: Option<f32>, top: Vec<(u32, f32)> } }
    literal! { Part { weights: Weights<'static>, bias: Option<Vec<f32>> } }
    literal! { Dense {
        values: Values<'static>, rows: usize, width: usize, columns: Range<usize>, quant: Option<Quant>,
    } }
    literal! { Quantized {
        code: Code, rows: usize, codes: Vec<u8>, group_of_column: Vec<u32>, groups: usize, scales: Vec<f32>,
        zeros: Vec<u8>,
    } }
    literal! { Check { name: String, outcome: std::result::Result<String, String> } }
    literal! { Timing {
        kernel: String, path: String, shape: BTreeMap<&'static str, usize>, microseconds: f64, bytes: u64, flops: u64,
    } }

    variants! { KvDtype { Bf16, Fp8 } }
    variants! { Token { Known(id: u32), Picked(number: u32) } }
    variants! { Stacking { Rows, SwiGlu } }
    variants! { Weights { Dense(dense: Dense), Quantized(quantized: Quantized) } }
    variants! { Values {
        Stored { dtype: Dtype, bytes: &[u8] }, Random { seed: u64, deviation: f32, first_row: usize },
    } }
    variants! { Dtype { Bf16, F16, F32 } }
    variants! { Quant { Int8, Fp8, Int4 { group: usize } } }
    variants! { Code { Int4, Int8, Fp8 } }
    variants! { Error {
        NoGpu(why: String), MissingLibrary(why: String), Unsupported(why: String),
        OutOfMemory { needed_bytes: usize, free_bytes: usize }, Fault(why: String),
    } }

    implements!([Backend] for Cpu, Reference, Cuda);
    implements!([Copy + Debug + Eq + Send + Sync] for Heads, KvDtype, Token, Stacking, Dtype, Quant, Code);
    implements!([Copy + Debug + Send + Sync] for KvShape, Limits, Options, Memory);
    implements!([Clone + Debug + Send + Sync] for Device, KernelTime, Batch, Sequence, Pick, Mask, Quantized, Check);
    implements!([Clone + Debug + PartialEq + Send + Sync] for Sampling, Picked);
    implements!([Clone + Debug + Serialize + Send + Sync] for Timing);
    implements!([Clone + Send + Sync] for Dense, NcclId, NcclAbort);
    implements!([Copy] for Values);
    implements!([Hash] for Code);
    implements!([Default] for KvDtype, Options, Batch, Sampling, Reference);
    implements!([Serialize + DeserializeOwned] for KvDtype, Options, Device, KernelTime, Quant, NcclId);
    implements!([Serialize + DeserializeOwned] for Batch, Sequence, Token, Pick, Sampling, Mask);
    implements!([std::error::Error + Send + Sync] for Error);
    implements!([Send] for Cpu, Reference, Pool, Part, Box<dyn Exchange>);

    let _: fn(usize) -> Host<_> = Cpu::new;
    let _: fn(&mut Reference, Box<dyn Exchange>) = Reference::join;
    let _: fn(usize, Options) -> Result<Cuda> = Cuda::open;
    let _: fn(&mut Cuda, &NcclId, usize, usize) -> Result<NcclAbort> = Cuda::join;
    let _: fn() -> Result<NcclId> = NcclId::new;
    let _: fn(&NcclAbort) = NcclAbort::abort;
    let _: fn() -> std::result::Result<usize, Error> = cuda::device_count;
    let _ = || -> Vec<(&'static str, Result<String>)> { cuda::survey() };
    let _: fn(&mut dyn FnMut(Check)) = selftest::check_cpu;
    let _ = |report: &mut dyn FnMut(Check)| -> Result<()> { selftest::check_cuda(0_usize, report) };
    let _ = |report: &mut dyn FnMut(Timing)| -> Result<f64> { timing::time_cuda(0_usize, Some("int4"), report) };
};

#[test]
fn sizes_and_counts_mean_what_they_did() {
    assert_eq!((PAGE_TOKENS, MAX_TOP_LOGPROBS.min(20)), (16_usize, 20_usize));
    let heads = Heads { query: 4, kv: 2, size: 64 };
    assert_eq!(heads.qkv_width(), 512);
    assert_eq!([KvDtype::default().size(), KvDtype::Fp8.size()], [2, 1]);
    assert_eq!(KvShape { layers: 3, heads, dtype: KvDtype::Bf16, pages: 9 }.page_bytes(), 24_576);
    assert_eq!([Dtype::Bf16, Dtype::F16, Dtype::F32].map(Dtype::size), [2, 2, 4]);
    assert_eq!(Dtype::Bf16.decode(&[0xc0, 0x3f]), [1.5]);

    let sampling = Sampling::default();
    assert!(!sampling.has_penalties() && Sampling { presence_penalty: 1.0, ..sampling.clone() }.has_penalties());
    let picks = vec![Pick { sampling: Arc::new(sampling), target: None }];
    let sequence = Sequence { start: 5, tokens: vec![Token::Known(1); 3], pages: vec![0], picks };
    assert_eq!((sequence.end(), sequence.first_picked()), (8, 7));
    let batch = Batch { sequences: vec![sequence; 2] };
    assert_eq!((batch.token_count(), batch.pick_count()), (6, 2));
}

#[test]
fn weights_that_a_caller_describes_load() {
    let values = Values::Random { seed: 1, deviation: 0.1, first_row: 0 };
    let dense = Weights::Dense(Dense { values, rows: 8, width: 128, columns: 64..128, quant: Some(Quant::Int8) });
    let quantized = Weights::Quantized(Quantized {
        code: Code::Int4,
        rows: 8,
        codes: vec![3; 8 * 64],
        group_of_column: vec![0; 64],
        groups: 1,
        scales: vec![0.5; 8],
        zeros: vec![8; 8],
    });
    let parts = [dense, quantized].map(|weights| Part { weights, bias: None });
    assert!(parts.iter().all(|part| (part.weights.rows(), part.weights.columns()) == (8, 64)));
    let mut cpu = Cpu::new(1);
    assert!(Cpu::matrix_bytes(&cpu.load_matrix(&parts, Stacking::SwiGlu).unwrap()) >= 8 * 64 + 8 * 32);
    assert!(!cpu.device().is_gpu && cpu.memory().unwrap().total_bytes > 0);
}

#[test]
fn a_pool_visits_every_item() {
    let (mut pool, mut items) = (Pool::new(2), [1, 2, 3]);
    pool.for_each(items.iter_mut(), |item| *item *= 2);
    assert_eq!((pool.threads(), items), (2, [2, 4, 6]));
}
