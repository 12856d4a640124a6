//! Fixtures, editable copies of them, and a forward pass on the CPU over any number of ranks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use warpline_kernels::{
    Batch, Cpu, Exchange, Limits, PAGE_TOKENS, Pick, Picked, Sampling, Sequence, StateRun, Token, Work,
};
use warpline_models::{Checkpoint, Model, NoProgress, Program, Quantize, Result, Setup, Shard, Tokenizer};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const PLAIN: [&str; 6] = ["llama", "llama3", "llama-bias", "mistral", "qwen2", "qwen3"];
/// The families that a `Checkpoint` cannot describe. Each has a `without.json`.
pub const VARIED: [&str; 30] = [
    "gemma3-text",
    "gemma3",
    "gemma4",
    "gemma4-e",
    "ministral3",
    "ministral3-fp8",
    "smollm3",
    "phi3",
    "phi3-awq",
    "phi3-gptq",
    "phi4",
    "qwen3_5",
    "qwen3_5-text",
    "qwen3_5-fp8",
    "qwen3-moe",
    "qwen3-moe-awq",
    "qwen3-moe-gptq",
    "qwen3-moe-w4a16",
    "qwen3-moe-fp8",
    "mixtral",
    "qwen3_5-moe",
    "qwen3_5-moe-fp8",
    "gpt-oss",
    "gpt-oss-bf16",
    "gemma4-moe",
    "qwen3_5-awq",
    "qwen3_5-gptq",
    "qwen3_5-w4a16",
    "qwen3_5-moe-gptq",
    "gemma4-e-w4a16",
];
pub const QUANTIZED: [&str; 8] =
    ["awq", "gptq", "gptq-v2", "w4a16", "w4a16-asym", "fp8-tensor", "fp8-channel", "fp8-block"];

/// The mean error against float32 transformers that the project allows; bf16 transformers itself has about half.
pub const TOLERANCE_NATS: f32 = 0.1;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(path)
}

pub fn json_lines<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[derive(Deserialize)]
pub struct Golden {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
}

pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// A copy of a tiny checkpoint, to change.
pub struct Folder(TempDir);

impl Folder {
    pub fn of(name: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in std::fs::read_dir(fixture("tiny").join(name)).unwrap().map(|entry| entry.unwrap()) {
            std::fs::write(copy.0.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
        }
        copy
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path(file), contents).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Self {
        std::fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&std::fs::read(self.path(file)).unwrap()).unwrap();
        change(&mut value);
        self.write(file, value.to_string())
    }

    /// Merges `changes` into config.json.
    pub fn config(self, changes: Value) -> Self {
        fn merge(into: &mut Value, changes: Value) {
            match changes {
                Value::Object(changes) if into.is_object() => {
                    changes.into_iter().for_each(|(key, change)| merge(&mut into[key], change));
                }
                value => *into = value,
            }
        }
        self.edit("config.json", |config| merge(config, changes))
    }

    pub fn tensors(self, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Self {
        let file = std::fs::read(self.path("model.safetensors")).unwrap();
        let owned =
            |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
        let views = SafeTensors::deserialize(&file).unwrap().tensors();
        let mut tensors = views.into_iter().map(|(name, view)| (name, owned(view))).collect();
        change(&mut tensors);
        let views =
            tensors.iter().map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
        self.write("model.safetensors", safetensors::serialize(views, None).unwrap())
    }

    /// Its first GGUF file, if it has any.
    pub fn open(&self) -> Result<Model> {
        let files = std::fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().path());
        let gguf = files.filter(|file| file.extension().is_some_and(|extension| extension == "gguf")).min();
        Model::open(gguf.as_deref().unwrap_or(self.0.path()).to_str().unwrap(), &NoProgress)
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.0.path().to_str().unwrap(), &NoProgress)
    }

    pub fn tokenizer(&self) -> Tokenizer {
        self.open().unwrap().tokenizer(None).unwrap()
    }

    /// Everything that a command does before its first step.
    pub fn load(&self, shard: Shard, quantize: Quantize) -> Result<()> {
        let model = self.open()?;
        load(&mut Cpu::new(1), &model, shard, quantize, &Batch::default())?;
        model.tokenizer(None).map(drop)
    }

    /// The log-probabilities of the golden file's tokens.
    pub fn logprobs(&self, ranks: usize, quantize: Quantize) -> Vec<f32> {
        logprobs(&self.open().unwrap(), &json_lines(&self.path("golden.jsonl")), ranks, quantize)
    }

    /// The mean error against the golden file.
    pub fn error(&self, ranks: usize) -> f32 {
        golden_error(&self.open().unwrap(), &json_lines(&self.path("golden.jsonl")), ranks, Quantize::default())
    }

    #[track_caller]
    pub fn assert_refused(&self, words: &[&str]) {
        assert_says(self.load(Shard::WHOLE, Quantize::default()), words);
    }
}

#[track_caller]
pub fn assert_says<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// NaN if any value is.
pub fn mean_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

pub fn golden_error(model: &Model, lines: &[Golden], ranks: usize, quantize: Quantize) -> f32 {
    let expected: Vec<_> = lines.iter().flat_map(|line| line.logprobs.clone()).collect();
    mean_difference(&logprobs(model, lines, ranks, quantize), &expected)
}

fn logprobs(model: &Model, lines: &[Golden], ranks: usize, quantize: Quantize) -> Vec<f32> {
    let lines: Vec<_> = lines.iter().map(|line| line.tokens.as_slice()).collect();
    score(model, &lines, ranks, quantize).iter().map(|picked| picked.logprob.unwrap()).collect()
}

/// The greedy pick, and the log-probability of the next token, at every position of `lines` but the last.
pub fn score(model: &Model, lines: &[&[u32]], ranks: usize, quantize: Quantize) -> Vec<Picked> {
    let sampling = Arc::new(Sampling { logprobs: Some(0), ..Sampling::default() });
    let (mut batch, mut pages) = (Batch::default(), 0..);
    for line in lines {
        batch.sequences.push(Sequence {
            start: 0,
            tokens: line[..line.len() - 1].iter().map(|&id| Token::Known(id)).collect(),
            pages: pages.by_ref().take(line.len().div_ceil(PAGE_TOKENS)).collect(),
            picks: line[1..].iter().map(|&id| Pick { sampling: sampling.clone(), target: Some(id) }).collect(),
        });
    }
    on_ranks(ranks, |b, shard| run_rank(b, model, shard, quantize, &batch, pages.start as usize))
}

/// What every one of so many ranks picks.
pub fn on_ranks(ranks: usize, run: impl Fn(&mut Cpu, Shard) -> Vec<Picked> + Sync) -> Vec<Picked> {
    let run = |rank, peers: Peers| {
        let b = &mut Cpu::new(1);
        if ranks > 1 {
            b.join(Box::new(peers));
        }
        run(b, Shard { rank, ranks })
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            mesh(ranks).into_iter().enumerate().map(|(rank, peers)| scope.spawn(move || run(rank, peers))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    results.dedup();
    assert_eq!(results.len(), 1, "every rank picks alike");
    results.remove(0)
}

fn run_rank(b: &mut Cpu, model: &Model, shard: Shard, quantize: Quantize, batch: &Batch, pages: usize) -> Vec<Picked> {
    let mut program = load(b, model, shard, quantize, batch).unwrap();
    program.allocate(b, &vec![pages; program.groups().len()], batch.sequences.len()).unwrap();
    let mut work = Work::from(batch.clone());
    work.windows =
        vec![batch.sequences.iter().map(|sequence| sequence.pages.clone()).collect(); program.groups().len() - 1];
    work.states = (0..batch.sequences.len() as u32).map(|slot| StateRun::new(None, slot)).collect();
    program.forward(b, &work).unwrap();
    program.sample(b, &[]).unwrap();
    program.collect(b).unwrap()
}

/// With a context that just holds the batch's longest sequence and one more token.
pub fn load(b: &mut Cpu, model: &Model, shard: Shard, quantize: Quantize, batch: &Batch) -> Result<Program<Cpu>> {
    let limits = Limits {
        tokens: batch.token_count(),
        sequences: batch.sequences.len(),
        picks: batch.token_count(),
        context_tokens: batch.sequences.iter().map(Sequence::end).max().unwrap_or(0) + 1,
        vocabulary: model.vocabulary(),
        heads: model.split(shard.ranks)?,
        drafts: false,
    };
    Program::load(b, model, &Setup::new(shard, quantize, limits.context_tokens), &limits, &NoProgress)
}

/// A channel to and from every rank, so that the panic of one ends the others too.
#[derive(Default)]
struct Peers {
    to: Vec<Sender<Vec<f32>>>,
    from: Vec<Receiver<Vec<f32>>>,
}

fn mesh(ranks: usize) -> Vec<Peers> {
    let mut mesh: Vec<_> = (0..ranks).map(|_| Peers::default()).collect();
    for (source, target) in (0..ranks).flat_map(|source| (0..ranks).map(move |target| (source, target))) {
        let (sender, receiver) = channel();
        mesh[source].to.push(sender);
        mesh[target].from.push(receiver);
    }
    mesh
}

impl Exchange for Peers {
    fn all_gather(&mut self, mine: &[f32]) -> warpline_kernels::Result<Vec<f32>> {
        self.to.iter().for_each(|peer| peer.send(mine.to_vec()).unwrap());
        Ok(self.from.iter().flat_map(|peer| peer.recv().unwrap()).collect())
    }
}
