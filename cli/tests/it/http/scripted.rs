//! A checkpoint that says what a test needs it to say.
//!
//! Its layers are zero, so each token alone decides the next: the output head maps a cue character to the first
//! piece of its script, each piece to the one after it, and everything else to the stop token.

use std::fs;
use std::process::Command;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::server::{Server, command};

const HIDDEN: usize = 64;
const SPECIAL: [&str; 6] = ["<|end|>", "<|start|>", "<s>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"];

/// A cue and the tokens that follow it. No piece is in two places, and none is a single byte.
const SCRIPTS: &[(u8, &[&[u8]])] = &[
    (b'A', &[b"a ", b"b c", b" d", b" e"]),
    (b'E', &[b"Hi \xf0", b"\x9f\x8c", b"\x8d!"]),
    (b'T', &[b"<think>", b"\nHm.\n</th", b"ink>\n\n", b"Yes."]),
    (
        b'H',
        &[b"On it.\n<tool", b"_call>\n{\"name\": \"add\", ", b"\"arguments\": {\"a\": 1}}\n</tool_call>\n", HERMES_END],
    ),
    (
        b'L',
        &[b"<|python_tag|>", br#"{"name": "add", "parameters": {"a": 1}}; "#, br#"{"name": "now", "parameters": {}}"#],
    ),
    (
        b'M',
        &[b"[TOOL_CALLS]", br#" [{"name": "add", "arguments": {"a": 1}}, "#, br#"{"name": "now", "arguments": {}}]"#],
    ),
    (b'N', &[b"[TOOL_CALLS]ad", b"d[CALL_ID]x", b"[ARGS]", br#"{"a": 1}[TOOL_CALLS]now[ARGS]{}"#]),
    (b'U', &[b"<think>Use ", b"<tool_call> tags.</think>\n", b"<tool_call>\n{\"name\": \"add\""]),
    (b'\t', &[b"Use <tool_call> tags.</think>", b"\n<tool_call>\n{\"name\": \"add\""]),
    (b'V', &[b"<b>Hi</b>"]),
    (b'W', &[br#"{"name": "Ada"}"#]),
    (b'X', &[br#"{"type": "function", "name":"add""#, br#", "parameters": {"a": 1}}"#]),
];
const HERMES_END: &[u8] = b"<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";

/// Knows no tools and no developer. Like all templates here it writes BOS, and ends with the request's `cue`.
pub const PLAIN: &str = "<s>{% for m in messages %}<|start|>{{ m.role + ':' + m.content }}<|end|>{% endfor %}{{ cue }}";

pub struct Scripted {
    pub server: Server,
    _folder: TempDir,
}

impl std::ops::Deref for Scripted {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// A greedy chat request whose reply is the script of `cue`.
pub fn cued(cue: &str) -> Value {
    json!({"messages": [{"role": "user", "content": "Go"}], "temperature": 0, "chat_template_kwargs": {"cue": cue}})
}

/// A completion that outlasts any test.
pub fn endless() -> Value {
    json!({"prompt": "A", "max_tokens": 250_000, "ignore_eos": true})
}

pub fn serve(template: &str, flags: &[&str]) -> Scripted {
    serve_with(template, |command| command.args(flags))
}

/// Lets `adjust` change the command before it starts.
pub fn serve_with(template: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Scripted {
    start(checkpoint(template, SCRIPTS, &SPECIAL), adjust)
}

/// Serves [`reciting`].
pub fn recite(template: &str, special: &[&str], script: &str, flags: &[&str]) -> Scripted {
    start(reciting(template, special, script), |command| command.args(flags))
}

/// A checkpoint that answers the cue `A` with `script`, whose tokens are parted by `¦`.
pub fn reciting(template: &str, special: &[&str], script: &str) -> TempDir {
    let pieces: Vec<_> = script.split('¦').map(str::as_bytes).collect();
    checkpoint(template, &[(b'A', &pieces)], &[&["<eos>", "<pad>", "<s>"], special].concat())
}

pub fn start(folder: TempDir, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Scripted {
    let server = Server::spawn(adjust(command(folder.path().to_str().unwrap()).args(["--port", "0"])));
    Scripted { server, _folder: folder }
}

/// The first `special` token ends a reply, and the third is `<s>`.
fn checkpoint(template: &str, scripts: &[(u8, &[&[u8]])], special: &[&str]) -> TempDir {
    let is_special = |piece: &[u8]| special.iter().any(|special| special.as_bytes() == piece);
    let mut vocabulary: Vec<Vec<u8>> = (0..=255).map(|byte| vec![byte]).collect();
    vocabulary.extend(
        scripts.iter().flat_map(|(_, pieces)| *pieces).filter(|piece| !is_special(piece)).map(|piece| piece.to_vec()),
    );
    let end = vocabulary.len();
    vocabulary.extend(special.iter().map(|text| Vec::from(*text)));
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary.len(),
        "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_hidden_layers": 1, "num_attention_heads": 1,
        "max_position_embeddings": 1 << 18, "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "eos_token_id": end,
    });
    let folder = tempfile::tempdir().unwrap();
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
    write("config.json", config.to_string().as_bytes());
    write("chat_template.jinja", template.as_bytes());
    write("tokenizer.json", tokenizer(&vocabulary, special).to_string().as_bytes());
    write("model.safetensors", &weights(&vocabulary, scripts, end));
    folder
}

/// Byte-level BPE with no merges, which adds `<s>` to plain text.
fn tokenizer(vocabulary: &[Vec<u8>], special: &[&str]) -> Value {
    let first_special = vocabulary.len() - special.len();
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let spell = |&byte: &u8| match is_visible(&byte) {
        true => char::from(byte),
        false => char::from_u32(256 + (0..byte).filter(|other| !is_visible(other)).count() as u32).unwrap(),
    };
    let ordinary = vocabulary[..first_special].iter().enumerate();
    let words: Map<_, _> = ordinary.map(|(id, bytes)| (bytes.iter().map(spell).collect(), id.into())).collect();
    let added = special.iter().zip(first_special..).map(|(text, id)| {
        json!({
            "id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let with_bos = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let bos = json!({"<s>": {"id": "<s>", "ids": [first_special + 2], "tokens": ["<s>"]}});
    json!({
        "added_tokens": added.collect::<Value>(), "pre_tokenizer": bytes, "decoder": bytes,
        "post_processor": {"type": "TemplateProcessing", "single": with_bos, "pair": with_bos, "special_tokens": bos},
        "model": {"type": "BPE", "vocab": words, "merges": []},
    })
}

fn weights(vocabulary: &[Vec<u8>], scripts: &[(u8, &[&[u8]])], end: usize) -> Vec<u8> {
    let id = |piece: &[u8]| vocabulary.iter().position(|token| token == piece).unwrap();
    let mut next = vec![None; vocabulary.len()];
    for (cue, pieces) in scripts {
        pieces.iter().fold(*cue as usize, |before, piece| *next[before].insert(id(piece)));
    }
    // A token with a successor has a dimension of its own; the others share dimension 0.
    let (mut table, mut head, mut dimension) = (vec![0.0; next.len() * HIDDEN], vec![0.0; next.len() * HIDDEN], 0);
    for (token, next) in next.iter().enumerate() {
        dimension += usize::from(next.is_some());
        let column = next.map_or(0, |_| dimension);
        (table[token * HIDDEN + column], head[next.unwrap_or(end) * HIDDEN + column]) = (1.0, 4.0);
    }

    let (mut header, mut data) = (Map::new(), Vec::new());
    let mut add = |name: &str, shape: &[usize], values: &[f32]| {
        let offsets = [data.len(), data.len() + size_of_val(values)];
        header.insert(format!("{name}.weight"), json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    };
    add("model.embed_tokens", &[next.len(), HIDDEN], &table);
    add("lm_head", &[next.len(), HIDDEN], &head);
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        add(&format!("model.{norm}"), &[HIDDEN], &[1.0; HIDDEN]);
    }
    for matrix in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        add(&format!("model.layers.0.{matrix}_proj"), &[HIDDEN, HIDDEN], &[0.0; HIDDEN * HIDDEN]);
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
