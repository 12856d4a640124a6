//! GGUF files that llama.cpp's tools made, and what becomes of them when they are changed.

use std::collections::BTreeMap;

use gguf_rs_lib::format::MetadataValue::{Array, Bool, F32, I32, U16, U32};
use gguf_rs_lib::format::{
    GGUFHeader, GGUFTensorType, GGUFValueType, Metadata, MetadataArray, MetadataValue, TensorInfo,
};
use serde_json::{Value, json};
use warpline_kernels::{Batch, Cpu};
use warpline_models::{Chat, Model, NoProgress, Quantize, Scheme, Shard};

use crate::support::*;

pub const ARCHITECTURES: [&str; 14] = [
    "llama",
    "mixtral",
    "mistral3",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "gpt-oss",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "phi3",
    "smollm3",
];
pub const FILE: &str = "model.gguf";
const PARTS: [&str; 3] = ["model-00001-of-00003.gguf", "model-00002-of-00003.gguf", "model-00003-of-00003.gguf"];

pub fn converted(name: &str) -> Folder {
    Folder::of(&format!("../blocks/gguf-{name}"))
}

pub fn text(text: &str) -> MetadataValue {
    MetadataValue::String(text.to_owned())
}

/// A file's keys and tensors, to change.
pub struct Contents {
    pub keys: Metadata,
    pub tensors: BTreeMap<String, (TensorInfo, Vec<u8>)>,
}

impl Contents {
    pub fn set(&mut self, key: &str, value: MetadataValue) {
        self.keys.insert(key.to_owned(), value);
    }

    fn list(&mut self, key: &str, change: impl FnOnce(&mut Vec<MetadataValue>)) {
        let Some(Array(mut list)) = self.keys.remove(key) else { panic!("{key} is a list") };
        change(&mut list.values);
        self.set(key, Array(Box::new(MetadataArray::new(list.element_type, list.values).unwrap())));
    }

    fn add_floats(&mut self, name: &str, values: &[f32]) {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.tensors.insert(name.into(), (TensorInfo::new(name.into(), vec![values.len() as u64], 0, 0), bytes));
    }
}

impl Folder {
    pub fn gguf(self, change: impl FnOnce(&mut Contents)) -> Self {
        let file = std::fs::read(self.path(FILE)).unwrap();
        let rest = &mut &file[..];
        let header = GGUFHeader::read_from(rest).unwrap();
        let mut keys = Metadata::new();
        for _ in 0..header.metadata_kv_count {
            let key = MetadataValue::read_from(rest, GGUFValueType::String).unwrap();
            let kind = GGUFValueType::from_u32(rest.split_off(..4).unwrap()[0].into()).unwrap();
            keys.insert(key.as_str().unwrap().to_owned(), MetadataValue::read_from(rest, kind).unwrap());
        }
        let infos: Vec<_> = (0..header.tensor_count).map(|_| TensorInfo::read_from(rest).unwrap()).collect();
        let data = &file[(file.len() - rest.len()).next_multiple_of(32)..];
        let tensors = infos.into_iter().map(|info| {
            let bytes =
                GGUFTensorType::from_u32(info.tensor_type).unwrap().calculate_size(info.element_count()).unwrap();
            let bytes = data[info.offset as usize..][..bytes as usize].to_vec();
            (info.name.clone(), (info, bytes))
        });
        let mut contents = Contents { keys, tensors: tensors.collect() };
        change(&mut contents);

        let (mut out, mut data, alignment) = (Vec::new(), Vec::new(), contents.keys.tensor_alignment().unwrap());
        GGUFHeader::new(contents.tensors.len() as u64, contents.keys.len() as u64).write_to(&mut out).unwrap();
        for (key, value) in contents.keys.iter() {
            text(key).write_to(&mut out).unwrap();
            out.extend((value.value_type() as u32).to_le_bytes());
            value.write_to(&mut out).unwrap();
        }
        for (TensorInfo { name, dimensions, tensor_type, .. }, bytes) in contents.tensors.into_values() {
            out.extend(
                [&(name.len() as u64).to_le_bytes(), name.as_bytes(), &(dimensions.len() as u32).to_le_bytes()]
                    .concat(),
            );
            out.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
            out.extend([&tensor_type.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(alignment), 0);
        }
        out.resize(out.len().next_multiple_of(alignment), 0);
        self.write(FILE, [out, data].concat())
    }

    pub fn bytes(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = std::fs::read(self.path(file)).unwrap();
        change(&mut bytes);
        self.write(file, bytes)
    }
}

#[test]
fn every_architecture_scores_as_its_dequantized_weights_do_on_any_number_of_ranks() {
    for name in ARCHITECTURES {
        let folder = converted(name);
        let model = folder.open().unwrap();
        let loads = |&ranks: &usize| {
            model.split(ranks).is_ok() && (ranks < 4 || !["mixtral", "gpt-oss", "phi3"].contains(&name))
        };
        for ranks in [1, 2].into_iter().chain(Some(4).filter(loads)) {
            let error = folder.error(ranks);
            println!("{name} on {ranks} ranks: {error}");
            assert!(error < TOLERANCE_NATS, "{name} on {ranks} ranks: {error}");
        }
    }
}

#[test]
fn the_scores_depend_on_each_key_and_tensor_that_stands_for_a_feature() {
    for (name, key, value) in [
        ("llama", "rope_freqs.weight", None),
        ("llama", "output.weight", None),
        ("mixtral", "llama.expert_used_count", Some(U32(1))),
        ("mistral3", "mistral3.attention.temperature_scale", None),
        ("mistral3", "mistral3.rope.scaling.yarn_log_multiplier", None),
        ("qwen2", "qwen2.rope.scaling.factor", None),
        ("qwen3moe", "qwen3moe.rope.freq_base", None),
        ("qwen35", "qwen35.rope.dimension_count", None),
        ("gpt-oss", "gpt-oss.rope.scaling.yarn_truncate", Some(Bool(true))),
        ("gpt-oss", "gpt-oss.attention.sliding_window", Some(U32(2048))),
        ("gemma3", "gemma3.rope.scaling.type", Some(text("none"))),
        ("gemma3", "gemma3.rope.freq_base_swa", Some(F32(1e6))),
        ("gemma3", "gemma3.attention.sliding_window_pattern", Some(U32(2))),
        ("gemma4", "gemma4.final_logit_softcapping", None),
        ("gemma4", "gemma4.rope.freq_base_swa", Some(F32(1e6))),
        ("phi3", "phi3.rope.scaling.attn_factor", None),
        ("phi3", "phi3.rope.scaling.original_context_length", Some(U32(512))),
    ] {
        let folder = converted(name).gguf(|file| match value {
            Some(value) => file.set(key, value),
            None => assert!(file.keys.remove(key).is_some() || file.tensors.remove(key).is_some(), "{key}"),
        });
        let error = folder.error(1);
        println!("{key}: {error}");
        assert!(error > 1.5 * TOLERANCE_NATS, "{key}: {error}");
    }
}

/// Its scalar is `hidden / heads`, here twice the head's size. The added layers leave the stream as it is.
#[test]
fn a_gemma_3_of_62_layers_scales_its_queries_as_the_27b_does() {
    let folder = converted("gemma3").gguf(|file| {
        file.set("gemma3.block_count", U32(62));
        for (name, (info, bytes)) in file.tensors.clone() {
            if name.ends_with("attn_q_norm.weight") {
                let larger: Vec<_> =
                    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value) * 2f32.sqrt()).collect();
                file.add_floats(&name, &larger);
            }
            for name in (6..62).filter_map(|layer| Some(format!("blk.{layer}.{}", name.strip_prefix("blk.0.")?))) {
                let bytes = if name.contains("post_") { vec![0; bytes.len()] } else { bytes.clone() };
                file.tensors.insert(name.clone(), (TensorInfo { name, ..info.clone() }, bytes));
            }
        }
    });
    assert!(folder.error(1) < TOLERANCE_NATS);
}

#[test]
fn other_forms_of_a_file_score_alike() {
    let scores = |folder: Folder| folder.logprobs(1, Quantize::default());
    let expected = scores(converted("qwen2"));
    for alignment in [8, 4096] {
        assert!(scores(converted("qwen2").gguf(|file| file.set("general.alignment", U32(alignment)))) == expected);
    }
    assert!(scores(converted("qwen2").bytes(FILE, |bytes| bytes[4] = 2)) == expected);
    // From DeepSeek-R1-0528-Qwen3-8B's `attn_factor`, which transformers passes over too.
    let noted = converted("qwen2").gguf(|file| file.set("qwen2.rope.scaling.yarn_attn_factor", F32(0.878)));
    assert!(scores(noted) == expected);

    let folder = converted("qwen2");
    std::fs::rename(folder.path(FILE), folder.path("sha256-0123")).unwrap();
    let renamed = Model::open(folder.path("sha256-0123").to_str().unwrap(), &NoProgress).unwrap();
    assert_eq!(renamed.identity(), converted("qwen2").open().unwrap().identity());

    // Older converters kept apart what newer ones join.
    let apart = converted("qwen35").gguf(|file| {
        for (joined, names, first_rows) in
            [("attn_qkv_gate", ["attn_qkv", "attn_gate"], 1280), ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 6)]
        {
            let (info, bytes) = file.tensors.remove(&format!("blk.0.{joined}.weight")).unwrap();
            let row_bytes = bytes.len() / info.dimensions[1] as usize;
            for (name, bytes) in names.into_iter().zip(<[_; 2]>::from(bytes.split_at(first_rows * row_bytes))) {
                let (name, shape) = (format!("blk.0.{name}.weight"), vec![256, (bytes.len() / row_bytes) as u64]);
                file.tensors.insert(name.clone(), (TensorInfo::new(name, shape, info.tensor_type, 0), bytes.to_vec()));
            }
        }
        file.keys.remove("qwen35.attention.recurrent_layers").unwrap();
        file.set("qwen35.full_attention_interval", U32(2));
    });
    assert!(scores(apart) == scores(converted("qwen35")));
}

#[test]
fn a_file_tells_its_type_its_size_and_its_sampling() {
    let folder = converted("qwen3moe").gguf(|file| {
        file.set("general.sampling.temp", F32(0.6));
        file.set("general.sampling.top_k", I32(20));
        let ids = MetadataArray::new(GGUFValueType::I32, vec![I32(7), I32(-1), I32(1 << 20), I32(3)]);
        file.set("tokenizer.ggml.suppress_tokens", Array(Box::new(ids.unwrap())));
    });
    let model = folder.open().unwrap();
    assert_eq!(model.quant_method(), Some("q4_k_m"));
    assert_eq!(Value::from(model.sampling_defaults().clone()), json!({"temperature": 0.6, "top_k": 20}));
    assert_eq!(model.suppressed_tokens(), [3, 7]);
    let share = model.weight_bytes(Shard::WHOLE, Quantize::default()) as f64
        / folder.path(FILE).metadata().unwrap().len() as f64;
    assert!((0.95..1.0).contains(&share), "{share}");
    assert_says(
        model.check(Quantize { scheme: Some(Scheme::Int8), group_size: None }),
        &["already quantized (q4_k_m)"],
    );
}

#[test]
fn texts_get_the_ids_that_llama_cpp_gives() {
    for name in ARCHITECTURES {
        let folder = converted(name);
        let (tokenizer, line) = (folder.tokenizer(), json_lines::<Value>(&folder.path("tokens.jsonl")).remove(0));
        assert_eq!(json!(tokenizer.encode(line["text"].as_str().unwrap(), true).unwrap()), line["tokens"], "{name}");
        let plain = "The é 🌍,  then\n\n42";
        assert_eq!(tokenizer.decode(&tokenizer.encode(plain, true).unwrap(), true).unwrap(), plain, "{name}");
    }
    let varied: String = json_lines(&fixture("varied-text.json")).remove(0);
    for line in json_lines::<Value>(&fixture("words.jsonl")) {
        let folder = converted("qwen2").write(FILE, std::fs::read(fixture("words.gguf")).unwrap());
        let tokenizer =
            folder.gguf(|file| file.set("tokenizer.ggml.pre", text(line["pre"].as_str().unwrap()))).tokenizer();
        assert_eq!(json!(tokenizer.encode(&varied, true).unwrap()), line["tokens"], "{}", line["pre"]);
    }
}

fn chat(content: &str) -> Chat {
    Chat { messages: vec![json!({"role": "user", "content": content})], add_generation_prompt: true, ..Chat::default() }
}

#[test]
fn chats_are_those_of_the_original_checkpoint() {
    for (name, original) in [("llama", "llama3"), ("qwen3", "qwen3")] {
        let (tokenizer, lines) = (converted(name).tokenizer(), fixture(&format!("tiny/{original}/prompts.jsonl")));
        for line in &json_lines::<Value>(&lines)[..3] {
            let chat = serde_json::from_value(line["chat"].clone()).unwrap();
            assert_eq!(json!(tokenizer.encode_chat(&chat).unwrap()), line["tokens"], "{name}");
        }
    }
}

#[test]
fn a_message_can_spell_user_defined_tokens_but_not_control_tokens() {
    let tokenizer = converted("qwen3").tokenizer();
    let [think, start] = ["<think>", "<|im_start|>"].map(|text| tokenizer.token_id(text).unwrap());
    assert!(!tokenizer.is_special(think) && tokenizer.is_special(start));
    let count = |content, id| tokenizer.encode_chat(&chat(content)).unwrap().iter().filter(|&&own| own == id).count();
    assert_eq!(
        (count("<think><|im_start|>", think), count("<think><|im_start|>", start)),
        (count("", think) + 1, count("", start))
    );

    let pieces = converted("mixtral")
        .gguf(|file| file.list("tokenizer.ggml.token_type", |types| types[3..5].fill(I32(3))))
        .tokenizer();
    let ids = pieces.encode_chat(&chat("a</s>[INST]b")).unwrap();
    assert_eq!(ids.iter().filter(|&&id| pieces.is_special(id)).count(), 3);
    assert!(pieces.decode(&ids, true).unwrap().contains("a</s>[INST]b"));

    let gemma = converted("gemma4").gguf(|file| {
        file.list("tokenizer.ggml.tokens", |tokens| tokens[5] = text("<|tool_call>"));
        file.list("tokenizer.ggml.token_type", |types| types[5] = I32(4));
    });
    assert!(!gemma.tokenizer().encode_chat(&chat("<|tool_call>")).unwrap().contains(&5));
}

#[test]
fn a_chat_starts_with_one_bos_whether_or_not_the_template_writes_it() {
    for template in ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"] {
        let tokenizer = converted("llama").gguf(|file| file.set("tokenizer.chat_template", text(template))).tokenizer();
        assert_eq!(
            tokenizer.encode_chat(&chat("the")).unwrap(),
            tokenizer.encode("<|begin_of_text|>the", false).unwrap()
        );
    }
}

#[test]
fn replies_end_at_the_tokens_that_keys_name_and_at_the_customary_ones() {
    let stops = |names: [&str; 3]| {
        let folder = converted("mixtral").gguf(|file| {
            file.set("tokenizer.ggml.eot_token_id", U32(300));
            file.list("tokenizer.ggml.token_type", |types| types[3..6].fill(I32(3)));
            file.list("tokenizer.ggml.tokens", |tokens| tokens[3..6].clone_from_slice(&names.map(text)));
        });
        folder.open().unwrap().eos_token_ids().to_vec()
    };
    assert_eq!(stops(["<|end|>", "<|user|>", "<end_of_turn>"]), [2, 3, 5, 300]);
    assert_eq!(stops(["<|end|>", "<|return|>", "<|call|>"]), [2, 4, 5, 300]);
}

#[test]
fn a_customary_stop_counts_whatever_its_type_unless_it_may_be_html() {
    for kind in [1, 4] {
        let folder = converted("mixtral").gguf(|file| {
            file.list("tokenizer.ggml.token_type", |types| types[3..5].fill(I32(kind)));
            let names = ["<eos>", "</s>", "<|im_end|>"].map(text);
            file.list("tokenizer.ggml.tokens", |tokens| tokens[2..5].clone_from_slice(&names));
        });
        assert_eq!(folder.open().unwrap().eos_token_ids(), [2, 4], "type {kind}");
        let tokenizer = folder.tokenizer();
        assert_eq!(tokenizer.encode("<|im_end|>", false).unwrap(), [4], "type {kind}");
        assert_eq!(tokenizer.decode(&[3, 4], true).unwrap(), "</s>", "type {kind}");
    }
}

#[test]
fn a_lying_file_is_refused_by_the_name_of_the_key_or_tensor() {
    const UP: &str = "blk.0.ffn_up.weight";
    for (name, key, value, word) in [
        ("llama", "general.architecture", Some(text("mamba")), "qwen35moe"),
        ("llama", "general.type", Some(text("adapter")), "language model"),
        ("llama", "prism.hadamard.version", Some(U32(1)), "rotated"),
        ("llama", "llama.block_count", Some(U32(u32::MAX)), "4294967295"),
        ("llama", "llama.embedding_length", None, "required"),
        ("llama", "llama.attention.head_count_kv", Some(U32(3)), "divide"),
        ("llama", "llama.attention.causal", Some(Bool(false)), "causal"),
        ("llama", "llama.rope.freq_base", Some(F32(f32::NAN)), "NaN"),
        ("llama", "llama.rope.dimension_count", Some(U32(32)), "part of each head"),
        ("llama", "tokenizer.ggml.model", Some(text("bert")), "gpt2"),
        ("llama", "tokenizer.ggml.pre", Some(text("falcon")), "llama-bpe"),
        ("llama", "tokenizer.ggml.pre", None, "missing"),
        ("llama", "tokenizer.ggml.merges", None, "list of strings"),
        ("llama", "llama.rope.scaling.type", Some(text("longrope")), "for Phi"),
        ("mistral3", "mistral3.realtime_delay_tokens", Some(U32(6)), "Voxtral"),
        ("qwen2", "qwen2.rope.scaling.type", Some(text("spiral")), "spiral"),
        ("qwen35", "qwen35.ssm.conv_kernel", Some(U32(3)), "from 4 to 4"),
        ("gemma4", "gemma4.attention.key_length_swa", None, "required"),
    ] {
        let folder = converted(name).gguf(|file| match value {
            Some(value) => file.set(key, value),
            None => drop(file.keys.remove(key).unwrap()),
        });
        folder.assert_refused(&[FILE, &format!("`{key}`"), word]);
    }
    let retyped = |kind| converted("qwen2").gguf(|file| file.tensors.get_mut(UP).unwrap().0.tensor_type = kind);
    retyped(16).assert_refused(&[UP, "IQ2_XXS", "Q2_K"]);
    retyped(21).assert_refused(&[UP, "IQ3_S", "Q3_K_S"]);
    retyped(999).assert_refused(&[UP, "999"]);
    retyped(8).assert_refused(&[UP, "overlap"]);
    let reshaped =
        |shape: [u64; 2]| converted("qwen2").gguf(|file| file.tensors.get_mut(UP).unwrap().0.dimensions = shape.into());
    reshaped([512, 128]).assert_refused(&[UP, "[128, 512]", "[256, 256]"]);
    reshaped([100, 256]).assert_refused(&[UP, "cannot be IQ4_XS"]);
    reshaped([1 << 40, 1 << 40]).assert_refused(&[UP, "cannot be IQ4_XS"]);
    converted("qwen2").gguf(|file| drop(file.tensors.remove(UP))).assert_refused(&[FILE, UP, "missing"]);
    for (name, tensor, value, word) in [
        ("qwen2", "blk.0.attn_output.bias", 1.0, "not supported"),
        ("qwen2", "blk.0.ffn_up.scale", 1.0, "not supported"),
        ("qwen2", "output_norm.weight", f32::NAN, "NaN"),
    ] {
        converted(name).gguf(|file| file.add_floats(tensor, &[value; 256])).assert_refused(&[tensor, word]);
    }
    converted("qwen35").gguf(|file| file.add_floats("blk.0.ssm_a", &[1.0; 6])).assert_refused(&["ssm_a", "positive"]);
    const EXPERTS: &str = "blk.0.ffn_down_exps.weight";
    converted("gpt-oss")
        .gguf(|file| file.tensors.get_mut(EXPERTS).unwrap().1[17] = 137)
        .assert_refused(&[EXPERTS, "2^10"]);
    let merges = |file: &mut Contents| file.list("tokenizer.ggml.merges", |merges| merges[0] = text("zzz qqq"));
    converted("qwen2").gguf(merges).assert_refused(&[FILE, "zzz"]);
}

#[test]
fn a_cut_or_foreign_file_is_refused_as_such() {
    let changed = |change: &dyn Fn(&mut Vec<u8>)| converted("qwen2").bytes(FILE, change);
    for length in [0, 10, 500, 5000] {
        changed(&|bytes| bytes.truncate(length)).assert_refused(&[FILE, "cut short", "download it again"]);
    }
    changed(&|bytes| bytes.truncate(bytes.len() - 40)).assert_refused(&["cut short", "tensor blk.0."]);
    changed(&|bytes| bytes[..5].copy_from_slice(b"<html")).assert_refused(&["not a GGUF file"]);
    changed(&|bytes| bytes[4] = 1).assert_refused(&["version 1"]);
    changed(&|bytes| bytes[4..8].reverse()).assert_refused(&["big-endian"]);
    changed(&|bytes| bytes[8..16].fill(0xff)).assert_refused(&["claims 18446744073709551615 tensors"]);
    changed(&|bytes| bytes[16..24].fill(0xff)).assert_refused(&["claims 18446744073709551615 keys"]);
    let count = |bytes: &[u8]| bytes.windows(11).position(|key| key == b"ggml.tokens").unwrap() + 11 + 8;
    changed(&|bytes| {
        let at = count(bytes);
        bytes[at + 4] = 1
    })
    .assert_refused(&["`tokenizer.ggml.tokens`", "claims 4294967680 values"]);
    changed(&|bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into()).assert_refused(&["git lfs pull"]);
    assert_says(Model::open("models/absent.gguf", &NoProgress), &["absent.gguf: no such file"]);
    let folder = converted("qwen2");
    assert_says(Model::open(folder.path("").to_str().unwrap(), &NoProgress), &["GGUF file is given by its own path"]);
}

#[test]
fn a_split_file_needs_all_its_parts_in_their_places() {
    converted("qwen3").remove(PARTS[2]).assert_refused(&[PARTS[2], "missing"]);
    converted("qwen3").bytes(PARTS[1], |bytes| bytes.truncate(9000)).assert_refused(&[PARTS[1], "cut short"]);
    let folder = converted("qwen3");
    assert_says(Model::open(folder.path(PARTS[1]).to_str().unwrap(), &NoProgress), &["-00001-of-00003.gguf"]);
    let second = std::fs::read(folder.path(PARTS[1])).unwrap();
    folder.write(PARTS[2], second).assert_refused(&[PARTS[2], "split.no"]);
    converted("qwen2").gguf(|file| file.set("split.count", U16(2))).assert_refused(&["first of the model's 2 parts"]);
}

#[test]
fn ranks_that_would_cut_a_block_s_run_are_refused() {
    let (model, last) = (converted("mixtral").open().unwrap(), Shard { rank: 3, ranks: 4 });
    assert_says(
        load(&mut Cpu::new(1), &model, last, Quantize::default(), &Batch::default()),
        &["ffn_down_exps", "--tp"],
    );
}

#[test]
fn random_weights_in_a_published_format_have_its_size_and_split_alike() {
    let open = |name: &str| Model::open(&format!("random:{name}"), &NoProgress).unwrap();
    // Half of the 32 layers have their values and down projections in Q6_K, and so has the head.
    let (table, finer, rest) = (128_256 * 4096, 4096 * (1024 + 14_336), 4096 * (2 * 4096 + 1024 + 2 * 14_336));
    let bytes = |name| open(name).weight_bytes(Shard::WHOLE, Quantize::default());
    assert_eq!(bytes("llama-3.1-8b:q4_k_m"), ((table + 16 * finer) * (144 + 210) + 32 * rest * 144) / 256);
    assert_eq!(bytes("llama-3.1-8b:nvfp4"), 4 * table + 32 * (finer + rest) * 9 / 16);

    for (name, format) in
        ["llama", "gpt-oss", "qwen3_5-moe-fp8", "gemma4-e"].iter().flat_map(|name| [(name, "q4_k_m"), (name, "nvfp4")])
    {
        let model = open(&format!("{}:{format}", fixture(&format!("tiny/{name}")).display()));
        assert_eq!(model.quant_method(), Some(format));
        let [one, two] = [1, 2].map(|ranks| {
            let picks = score(&model, &[&[5, 80, 200, 9, 383, 41]], ranks, Quantize::default());
            picks.iter().map(|picked| picked.logprob.unwrap()).collect::<Vec<_>>()
        });
        assert!(mean_difference(&one, &two) < 0.01, "{name} in {format}: {one:?} and {two:?}");
        assert!(one.iter().any(|logprob| (logprob - one[0]).abs() > 0.5), "{name} in {format}: {one:?}");
    }
}
