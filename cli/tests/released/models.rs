//! `warpline-models`, on the backends of `warpline-kernels` and on one from outside.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::{fs, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use warpline_kernels::{
    Backend, Batch, Cpu, Exchange, Heads, KvDtype, KvShape, Limits, Pick, Reference, Sampling, Sequence, Token,
};
use warpline_models::{
    Chat, Checkpoint, Config, Decoder, Error, Family, NoProgress, Progress, Quantize, Result, Scheme, Scratch, Shard,
    Tokenizer,
};

use crate::backend::Outside;
use crate::support::{Golden, tiny};

const _: () = {
    fields! { Config {
        family: Family, vocabulary: usize, hidden: usize, intermediate: usize, layers: usize, heads: Heads,
        context_tokens: usize, longest_context_tokens: usize, eos_token_ids: Vec<u32>,
    } }
    literal! { Quantize { scheme: Option<Scheme>, group_size: Option<usize> } }
    literal! { Shard { rank: usize, ranks: usize } }
    literal! { Chat {
        messages: Vec<Value>, tools: Option<Vec<Value>>, add_generation_prompt: bool, kwargs: Map<String, Value>,
    } }

    variants! { Family { Llama, Mistral, Qwen2, Qwen3 } }
    variants! { Scheme { Int8, Int4, Fp8 } }
    variants! { Error {
        Checkpoint(why: String), Options(why: String), Prompt(why: String), Backend(cause: warpline_kernels::Error),
    } }

    implements!([Copy + Debug + Eq + Send + Sync] for Family, Scheme, Quantize, Shard);
    implements!([Clone + Debug + Send + Sync] for Config, Chat);
    implements!([Copy + Debug + Default + Progress] for NoProgress);
    implements!([Default] for Quantize, Chat);
    implements!([Display] for Scheme);
    implements!([Serialize + DeserializeOwned] for Scheme, Quantize, Shard, Chat);
    implements!([std::error::Error + From<warpline_kernels::Error> + Send + Sync] for Error);
    implements!([Send + Sync] for Checkpoint, Tokenizer, Decoder<Cpu>, Scratch<Cpu>);

    let _: fn(&str) -> std::result::Result<Checkpoint, Error> = Checkpoint::random;
    let _: fn(&Checkpoint, Option<&Path>) -> Result<Tokenizer> = Checkpoint::tokenizer;
};

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(&tiny(name), &NoProgress).unwrap()
}

/// Scores a checkpoint's golden line in two steps, so that the second reads the cache.
fn check_scores<B: Backend>(b: &mut B, name: &str, shard: Shard) {
    let (checkpoint, golden) = (open(name), Golden::of(name));
    let decoder = Decoder::load(b, &checkpoint, shard, Quantize::default(), &NoProgress).unwrap();
    assert!(decoder.step_bytes() > 0);
    let (&Config { vocabulary, layers, .. }, heads) = (checkpoint.config(), decoder.heads());
    let limits = Limits { tokens: 46, sequences: 1, picks: 46, context_tokens: 48, vocabulary, heads, drafts: false };
    let mut scratch: Scratch<B> = decoder.scratch(b, &limits).unwrap();
    let mut step = b.new_step(&limits).unwrap();
    let mut kv = b.new_kv(KvShape { layers, heads, dtype: KvDtype::Bf16, pages: 4 }).unwrap();
    b.prepare(&mut step, |b, step| decoder.forward(b, step, &mut kv, &mut scratch)).unwrap();
    b.record(&mut step, |b, step| decoder.forward(b, step, &mut kv, &mut scratch)).unwrap();

    let sampling = Arc::new(Sampling { logprobs: Some(0), ..Sampling::default() });
    let mut picked = Vec::new();
    for (start, end) in [(0, 46), (46, 47)] {
        let pick = |&id| Pick { sampling: sampling.clone(), target: Some(id) };
        let sequence = Sequence {
            start,
            tokens: golden.tokens[start..end].iter().copied().map(Token::Known).collect(),
            pages: vec![3, 0, 2],
            picks: golden.tokens[start + 1..=end].iter().map(pick).collect(),
        };
        b.load_step(&mut step, &Batch { sequences: vec![sequence] }).unwrap();
        b.forward(&step, |b, step| decoder.forward(b, step, &mut kv, &mut scratch)).unwrap();
        b.sample(&mut step, scratch.logits(), &kv, &[]).unwrap();
        picked.extend(b.collect(&mut step).unwrap());
    }
    golden.assert_matches(picked.iter().map(|picked| picked.logprob.unwrap()));
    assert!(!b.profile(&step, |b, step| decoder.forward(b, step, &mut kv, &mut scratch)).unwrap().is_empty());
}

#[test]
fn an_outside_backend_runs_every_released_family_and_format() {
    let plain = ["llama", "llama3", "llama-bias", "mistral", "qwen2", "qwen3"];
    for name in plain.into_iter().chain(["awq", "gptq", "w4a16", "fp8-block"]) {
        check_scores(&mut Outside(Cpu::new(1)), name, Shard::WHOLE);
    }
}

#[test]
fn the_host_backends_run_a_decoder() {
    check_scores(&mut Cpu::new(1), "qwen2", Shard::WHOLE);
    check_scores(&mut Reference::default(), "qwen2", Shard::WHOLE);
}

struct Pair {
    rank: usize,
    to: mpsc::Sender<Vec<f32>>,
    from: mpsc::Receiver<Vec<f32>>,
}

impl Exchange for Pair {
    fn all_gather(&mut self, mine: &[f32]) -> warpline_kernels::Result<Vec<f32>> {
        self.to.send(mine.to_vec()).unwrap();
        let mut shares = [mine.to_vec(), self.from.recv().unwrap()];
        shares.rotate_left(self.rank);
        Ok(shares.concat())
    }
}

#[test]
fn two_outside_backends_share_a_model_through_an_outside_exchange() {
    let ((to_first, first), (to_second, second)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        for pair in [Pair { rank: 0, to: to_second, from: first }, Pair { rank: 1, to: to_first, from: second }] {
            scope.spawn(move || {
                let (shard, mut cpu) = (Shard { rank: pair.rank, ranks: 2 }, Cpu::new(1));
                cpu.join(Box::new(pair));
                check_scores(&mut Outside(cpu), "qwen3", shard);
            });
        }
    });
}

#[test]
fn a_checkpoint_describes_itself() {
    let (llama, qwen2) = (open("llama"), open("qwen2"));
    let families = ["llama", "mistral", "qwen2", "qwen3"].map(|name| open(name).config().family);
    assert_eq!(families, [Family::Llama, Family::Mistral, Family::Qwen2, Family::Qwen3]);
    let config = llama.config();
    assert_eq!([config.vocabulary, config.hidden, config.intermediate, config.layers], [384, 128, 256, 2]);
    assert_eq!((config.context_tokens, &config.eos_token_ids[..]), (2048, &[379][..]));
    assert_eq!(config.heads, Heads { query: 4, kv: 2, size: 64 });
    assert_eq!(config.split(2).unwrap(), Heads { query: 2, kv: 1, size: 64 });
    assert_eq!((config.quant_method(), open("awq").config().quant_method()), (None, Some("awq")));
    assert_eq!(qwen2.config().windows().collect::<Vec<_>>(), [None, Some(20)]);
    assert_eq!(llama.folder(), Some(Path::new(&tiny("llama"))));
    assert!(llama.identity() == open("llama").identity() && llama.identity() != qwen2.identity());

    let random = Checkpoint::random(&fs::read_to_string(tiny("llama") + "/config.json").unwrap()).unwrap();
    assert!(random.is_random() && random.folder().is_none() && !llama.is_random());
    for shape in ["smollm2-135m", "qwen3-0.6b", "llama-3.2-1b", "qwen2.5-7b", "llama-3.1-8b", "llama-3.1-70b"] {
        assert!(Checkpoint::open(&format!("random:{shape}"), &NoProgress).unwrap().is_random());
    }
}

#[derive(Default)]
struct Counted([AtomicU64; 3]);

impl Progress for Counted {
    fn start(&self, _label: &str, total_bytes: u64) {
        self.0[0].fetch_add(total_bytes, Relaxed);
    }

    fn advance(&self, bytes: u64) {
        self.0[1].fetch_add(bytes, Relaxed);
    }

    fn finish(&self) {
        self.0[2].fetch_add(1, Relaxed);
    }
}

#[test]
fn weights_are_quantized_while_they_load_and_progress_is_told() {
    let llama = open("llama");
    for (scheme, name) in [(Scheme::Int8, "int8"), (Scheme::Int4, "int4"), (Scheme::Fp8, "fp8")] {
        assert_eq!((scheme.name(), scheme.to_string(), json!(scheme)), (name, name.to_owned(), json!(name)));
        let (quantize, progress) = (Quantize { scheme: Some(scheme), group_size: None }, Counted::default());
        quantize.check(llama.config()).unwrap();
        assert!(llama.weight_bytes(Shard::WHOLE, quantize) < llama.weight_bytes(Shard::WHOLE, Quantize::default()));
        Decoder::load(&mut Outside(Cpu::new(1)), &llama, Shard::WHOLE, quantize, &progress).unwrap();
        assert!(progress.0.iter().all(|count| count.load(Relaxed) > 0));
    }
}

#[test]
fn a_tokenizer_turns_text_and_chats_into_ids() {
    let tokenizer = open("qwen2").tokenizer(None).unwrap();
    let ids: Vec<u32> = tokenizer.encode("Hello", false).unwrap();
    assert_eq!(tokenizer.decode(&ids, true).unwrap(), "Hello");
    assert_eq!(ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect::<Vec<u8>>(), b"Hello");
    assert_eq!(tokenizer.token_id("<|im_end|>"), Some(379));
    assert!(tokenizer.is_special(379) && !tokenizer.is_special(ids[0]));
    assert!(tokenizer.template_source().unwrap().contains("add_generation_prompt"));

    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": true});
    let chat: Chat = serde_json::from_value(chat).unwrap();
    let text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(tokenizer.render_chat(&chat).unwrap(), text);
    assert_eq!(tokenizer.encode_chat(&chat).unwrap(), tokenizer.encode(text, false).unwrap());
}
