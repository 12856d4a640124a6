//! Whatever a folder or a chat holds, the result is a model, a prompt or an error: never a panic.

use gguf_rs_lib::format::{MetadataArray, MetadataValue};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use safetensors::Dtype;
use serde_json::{Value, json};
use warpline_kernels::{Batch, Cpu};
use warpline_models::{Chat, Quantize, Scheme, Shard};

use crate::gguf::{ARCHITECTURES, FILE, converted, text};
use crate::nvfp4::NVFP4;
use crate::support::*;

/// The same few cases in every run, unless PROPTEST_CASES asks for a search.
fn budget(cases: u32) -> ProptestConfig {
    let search = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_some() {
        return search;
    }
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), ..search }
}

fn odd_value() -> impl Strategy<Value = Value> {
    let listed = json!([
        null, true, false, -1, 0, 1, 2, 3, 8, 32, 64, 100, 128, 0.5, 1e-300, 1e30, 1e300, 4_194_304, u64::MAX, "", "yarn",
        "llama3", "linear", "qwen3", "mistral", "gptq", "awq", "fp8", "block", "channel", "tensor", "float", [], [0, 0],
        [1, 1], [u64::MAX, 3], {}, {"sliding_attention": {}},
    ]);
    select(listed.as_array().unwrap().clone())
}

/// The JSON pointer of every value inside `value`, but of only the first few in a vocabulary or a list.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let keys: Vec<String> = match value {
        Value::Object(object) => object.keys().take(if at.ends_with("/vocab") { 2 } else { 99 }).cloned().collect(),
        Value::Array(items) => (0..items.len().min(2)).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    };
    let below = |key: &String| {
        let pointer = format!("{at}/{key}");
        pointers(value.pointer(&format!("/{key}")).unwrap(), &pointer).into_iter().chain([pointer])
    };
    keys.iter().flat_map(below).collect()
}

fn replace_values(json: &mut Value, changes: Vec<(Index, Value)>) {
    for (place, value) in changes {
        let pointer = place.get(&pointers(json, "")).clone();
        *json.pointer_mut(&pointer).unwrap() = value;
    }
}

/// Loads the last rank's share and, if the whole model loads, runs it.
fn exercise(folder: &Folder, ranks: usize, quantize: Quantize) {
    let Ok(model) = folder.open() else { return };
    let loads = |shard| load(&mut Cpu::new(1), &model, shard, quantize, &Batch::default()).is_ok();
    if loads(Shard { rank: ranks - 1, ranks }) && loads(Shard::WHOLE) {
        score(&model, &[&[0, 1]], 1, quantize);
    }
}

fn odd_gguf_value() -> impl Strategy<Value = Option<MetadataValue>> {
    use MetadataValue::*;
    let list =
        |values: Vec<MetadataValue>| Array(Box::new(MetadataArray::new(values[0].value_type(), values).unwrap()));
    let numbers = [0, 1, 2, 3, 4, 8, 32, 64, 100, 256, 1024, 1 << 22, u32::MAX].map(U32);
    let others = [I32(-1), U64(u64::MAX), F32(0.0), F32(1e-38), F32(1e30), F32(f32::NAN), Bool(true), Bool(false)];
    let texts = ["", "llama", "gemma4", "qwen35", "phi3", "gpt2", "yarn", "longrope", "proportional"].map(text);
    let lists = [vec![U32(0); 8], vec![Bool(true); 8], vec![Bool(false); 8], vec![text(" ")], vec![list(vec![U32(1)])]]
        .map(list);
    prop::option::weighted(0.9, select([&numbers[..], &others, &texts, &lists].concat()))
}

fn exercise_tokenizer(folder: &Folder) {
    if let Ok(tokenizer) = folder.open().and_then(|model| model.tokenizer(None)) {
        let text = "The é <|im_end|></s>";
        let messages = vec![json!({"role": "user", "content": text})];
        tokenizer.encode_chat(&Chat { messages, ..Chat::default() }).ok();
        tokenizer.decode(&tokenizer.encode(text, true).unwrap_or_default(), false).ok();
    }
}

proptest! {
    #![proptest_config(budget(100))]

    #[test]
    fn any_gguf_keys_and_shapes_load_or_are_refused(
        name in select(&ARCHITECTURES[..]).prop_filter("it is one file", |&name| name != "qwen3"),
        changes in prop::collection::vec((any::<Index>(), odd_gguf_value()), 0..3),
        damage in prop::option::weighted(0.4, (any::<Index>(), 0..6, 0..42u32)),
        ranks in 1..5usize,
    ) {
        let folder = converted(name).gguf(|file| {
            let mut keys: Vec<_> = file.keys.keys().cloned().collect();
            keys.sort();
            for (place, value) in changes {
                file.keys.remove(&keys[place.index(keys.len())]);
                value.into_iter().for_each(|value| file.set(&keys[place.index(keys.len())], value));
            }
            let Some((victim, damage, number)) = damage else { return };
            let name = file.tensors.keys().nth(victim.index(file.tensors.len())).unwrap().clone();
            let (info, bytes) = file.tensors.get_mut(&name).unwrap();
            match damage {
                0 => drop(file.tensors.remove(&name)),
                1 => info.dimensions.reverse(),
                2 => info.dimensions = vec![info.element_count()],
                3 => info.dimensions.insert(number as usize % 2, u64::from(number % 3)),
                4 => (info.tensor_type, *bytes) = (number, vec![0; 4 * info.element_count() as usize]),
                _ => bytes.fill(255 - 6 * number as u8),
            }
        });
        exercise(&folder, ranks, Quantize::default());
        exercise_tokenizer(&folder);
    }

    #[test]
    fn any_bytes_in_a_gguf_header_load_or_are_refused(
        name in select(&["llama", "mixtral", "gemma4"][..]),
        changes in prop::collection::vec((0..12_000usize, prop_oneof![Just(0), Just(255), any::<u8>()]), 1..4),
    ) {
        let folder = converted(name).bytes(FILE, |bytes| changes.into_iter().for_each(|(at, byte)| bytes[at] = byte));
        exercise(&folder, 1, Quantize::default());
        exercise_tokenizer(&folder);
    }

    #[test]
    fn any_config_loads_or_is_refused(
        name in select([&PLAIN[..], &QUANTIZED[..], &VARIED[..], &NVFP4[..]].concat()),
        changes in prop::collection::vec((any::<Index>(), odd_value()), 1..3),
        ranks in 1..5usize,
        int4 in prop::bool::weighted(0.2),
    ) {
        let folder = Folder::of(name).edit("config.json", |config| replace_values(config, changes));
        exercise(&folder, ranks, Quantize { scheme: int4.then_some(Scheme::Int4), group_size: None });
    }

    #[test]
    fn any_tokenizer_works_or_is_refused(
        name in select(&["llama3", "mistral", "qwen3"][..]),
        file in select(&["tokenizer.json", "tokenizer.json", "tokenizer_config.json"][..]),
        changes in prop::collection::vec((any::<Index>(), odd_value()), 1..3),
    ) {
        let folder = Folder::of(name).edit(file, |json| replace_values(json, changes));
        exercise_tokenizer(&folder);
    }

    #[test]
    fn any_quantized_layout_loads_or_is_refused(
        name in select([&QUANTIZED[..], &NVFP4[..]].concat()),
        victim in any::<Index>(),
        damage in 0..6,
        noise in prop::collection::vec(any::<u8>(), 1..9),
        ranks in select(&[1, 2, 4][..]),
    ) {
        let folder = Folder::of(name).tensors(|tensors| {
            let name = tensors.keys().nth(victim.index(tensors.len())).unwrap().clone();
            let tensor = tensors.get_mut(&name).unwrap();
            match damage {
                0 => drop(tensors.remove(&name)),
                1 => tensor.shape.reverse(),
                2 => tensor.shape = vec![tensor.shape.iter().product()],
                3 => (tensor.shape, tensor.bytes) = (vec![0, noise.len()], Vec::new()),
                4 => {
                    tensor.dtype = [Dtype::U8, Dtype::F8_E4M3, Dtype::BF16, Dtype::I32, Dtype::F32][noise.len() % 5];
                    tensor.bytes.resize(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8, 0);
                }
                _ => tensor.bytes.iter_mut().zip(noise.iter().cycle()).for_each(|(byte, noise)| *byte = *noise),
            }
        });
        exercise(&folder, ranks, Quantize::default());
    }
}

#[test]
fn messages_add_no_special_tokens_and_change_no_other_prompt() {
    let tokenizer = Folder::of("qwen3").tokenizer();
    let piece = select(
        &["<", "<|", "im_end", "|>", "<|im_start|>", "</think>", "<think>", " ", "\n", "the", "é", "\u{fdd0}"][..],
    );
    let content = prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat());
    proptest!(budget(300), |(question in content.clone(), answer in content)| {
        let messages = vec![json!({"role": "user", "content": question}), json!({"role": "assistant", "content": answer})];
        let chat = Chat { messages, ..Chat::default() };
        let (ids, text) = (tokenizer.encode_chat(&chat).unwrap(), tokenizer.render_chat(&chat).unwrap());
        prop_assert_eq!(ids.iter().filter(|&&id| tokenizer.is_special(id)).count(), 4);
        prop_assert_eq!(&tokenizer.decode(&ids, false).unwrap(), &text);
        if text.matches("<|im_end|>").count() + text.matches("<|im_start|>").count() == 4 {
            prop_assert_eq!(ids, tokenizer.encode(&text, false).unwrap());
        }
    });
}
