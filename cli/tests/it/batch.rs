//! `warpline run-batch`.

use std::collections::BTreeMap;
use std::fs::{self, File};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{json_lines, refusal, succeed, tiny};

struct Batch {
    input: String,
    output: String,
    model: String,
    _folder: TempDir,
}

impl Batch {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name).display().to_string();
        fs::write(path("in.jsonl"), input).unwrap();
        Self { input: path("in.jsonl"), output: path("out.jsonl"), model: tiny("qwen2"), _folder: folder }
    }

    fn arguments(&self) -> [&str; 10] {
        let files = [&self.model, &self.input, &self.output];
        [
            "run-batch",
            files[0],
            "-i",
            files[1],
            "-o",
            files[2],
            "--device=cpu",
            "--threads=1",
            "--max-num-seqs=2",
            "--seed=1",
        ]
    }

    fn written(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    fn run(&self) -> Vec<Value> {
        let (_, log) = succeed(&self.arguments(), "");
        assert!(!log.contains("request{"), "no request gets a line in the log: {log}");
        json_lines(&self.written())
    }
}

fn line(id: &str, url: &str, body: Value) -> String {
    format!("{}\n", json!({"custom_id": id, "method": "POST", "url": url, "body": body}))
}

/// Requests that differ only in their ids.
fn completions(count: usize) -> String {
    (0..count).map(|id| line(&format!("é{id}"), "/v1/completions", json!({"prompt": "Hi", "max_tokens": 6}))).collect()
}

fn texts(rows: &[Value]) -> BTreeMap<String, String> {
    let text = |row: &Value| (row["custom_id"].to_string(), row["response"]["body"]["choices"][0]["text"].to_string());
    rows.iter().map(text).collect()
}

#[test]
fn a_bad_line_gets_an_error_row_and_the_rest_go_on() {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": true});
    let lines = [
        (line("chat", "/v1/chat/completions", chat.clone()), None),
        ("{not json\n".into(), Some("not JSON")),
        ("{not json\n".into(), Some("not JSON")),
        ("[1]\n".into(), Some("no \"custom_id\"")),
        (line("chat", "/v1/chat/completions", chat), Some("same \"custom_id\"")),
        (line("route", "/v1/embeddings", json!({})), Some("no route POST /v1/embeddings")),
        (line("url", "a b", json!({})), Some("must be a path")),
        (line("body", "/v1/completions", json!("Hi")), Some("must be an object")),
        (line("get", "/v1/models", json!({})).replace("POST", "GET"), Some("\"method\"")),
        (line("hot", "/v1/completions", json!({"prompt": "Hi", "temperature": 9})), Some("`temperature`")),
        (line("model", "/v1/completions", json!({"prompt": "Hi", "model": "other"})), Some("does not exist")),
        (format!("{}1\n", " ".repeat(33 << 20)), Some("32 MiB")),
        (line("response", "/v1/responses", json!({"input": "Hi", "max_output_tokens": 16})), None),
    ];
    let batch = Batch::new(lines.iter().map(|line| &*line.0).collect::<String>() + "\n");
    let rows = batch.run();
    assert_eq!(rows.len(), lines.len());
    for (number, cause) in (1..).zip(&lines).filter_map(|(number, line)| Some((number, line.1?))) {
        let mut messages = rows.iter().filter_map(|row| row["error"]["message"].as_str());
        assert!(messages.any(|text| text.starts_with(&format!("line {number}: ")) && text.contains(cause)), "{number}");
    }
    let good: BTreeMap<_, _> = rows
        .iter()
        .filter(|row| row["error"].is_null())
        .map(|row| (row["custom_id"].as_str().unwrap(), &row["response"]))
        .collect();
    assert_eq!((good.len(), &good["chat"]["status_code"]), (2, &json!(200)));
    assert_eq!([&good["chat"]["body"]["object"], &good["response"]["body"]["object"]], ["chat.completion", "response"]);
    assert_eq!(batch.run(), rows, "errors are results too");
}

#[test]
fn a_second_run_keeps_what_is_there_and_does_the_rest() {
    let batch = Batch::new(completions(40));
    let (expected, whole) = (texts(&batch.run()), batch.written());
    assert!(expected.len() == 40 && expected.values().any(|text| Some(text) != expected.values().next()));
    let kept = whole.split_inclusive('\n').take(9).collect::<String>();
    let in_character = whole[kept.len()..].find('é').unwrap() + 1;
    for cut in [kept.len() - 1, kept.len(), kept.len() + 3, kept.len() + in_character] {
        fs::write(&batch.output, &whole.as_bytes()[..cut]).unwrap();
        let rows = batch.run();
        assert!(batch.written().starts_with(&kept) && rows.len() == 40, "{cut}");
        assert_eq!(texts(&rows), expected);
    }

    let utf16 = format!("\u{feff}{}", completions(41).replace('\n', "\r\n").replace("\":", "\": "));
    fs::write(&batch.input, utf16.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    let before = batch.written();
    assert!(batch.run().len() == 41 && batch.written().starts_with(&before), "an input may grow, and be saved anew");

    let before = format!("\u{feff}{}", batch.written().replace('\n', "\r\n"));
    fs::write(&batch.input, completions(42).replace('\n', "\r")).and(fs::write(&batch.output, &before)).unwrap();
    succeed(&batch.arguments(), "");
    let added = json_lines(batch.written().strip_prefix(&before).expect("so may the output"));
    assert_eq!(added.iter().map(|row| &row["custom_id"]).collect::<Vec<_>>(), ["é41"]);
}

#[test]
fn an_output_that_is_not_this_inputs_is_left_alone() {
    let mut batch = Batch::new(completions(3));
    batch.run();
    let (input, results) = (completions(3), batch.written());
    let refuses = |batch: &Batch, cause| {
        let (before, stderr) = (batch.written(), refusal(&batch.arguments(), ""));
        assert!(stderr.contains(cause) && batch.written() == before, "{stderr}");
    };
    for (input, output) in [
        (&*input.replace("Hi", "Ho"), &*results),
        (&completions(2), &(results.clone() + "{\"id")),
        (&input, "notes with no line break"),
        (&input, completions(1).trim_end()),
    ] {
        fs::write(&batch.input, input).and(fs::write(&batch.output, output)).unwrap();
        refuses(&batch, "not a result of this input");
    }
    fs::write(&batch.output, results).and(fs::write(&batch.input, "\n")).unwrap();
    refuses(&batch, "holds no request");
    fs::write(&batch.input, input).unwrap();
    batch.model = tiny("llama");
    refuses(&batch, "not a result of this input and model");
    let held = File::open(&batch.output).unwrap();
    held.lock().unwrap();
    refuses(&batch, "another run is writing");
    batch.output = batch.input.replace("in.jsonl", "./in.jsonl");
    refuses(&batch, "is the input");
}

#[test]
fn a_file_in_another_format_is_refused_and_leaves_no_output() {
    let list = Value::from(json_lines(&completions(2)));
    for (input, cause) in [(format!("\n{list:#}"), "line 2: it is not JSON"), (list.to_string(), "line 1: it has no")] {
        let batch = Batch::new(input);
        let stderr = refusal(&batch.arguments(), "");
        assert!(stderr.contains("holds no request") && stderr.contains(cause), "{stderr}");
        fs::write(&batch.input, completions(2)).unwrap();
        assert_eq!(batch.run().len(), 2);
    }
}

#[test]
fn requests_that_all_name_another_model_are_refused_and_leave_no_output() {
    let batch = Batch::new(line("a", "/v1/completions", json!({"model": "gpt-4o", "prompt": "Hi", "max_tokens": 1})));
    assert!(refusal(&batch.arguments(), "").contains("add --served-model-name gpt-4o"));
    succeed(&[&batch.arguments()[..], &["--served-model-name", "first", "gpt-4o"]].concat(), "");
    assert_eq!(json_lines(&batch.written())[0]["response"]["status_code"], 200);
}

#[test]
fn with_no_model_the_first_request_names_it() {
    let batch = Batch::new(line("a", "/v1/completions", json!({"model": tiny("llama"), "prompt": "Hi"})));
    succeed(&["run-batch", "--input_file", &batch.input, "--output-file", &batch.output, "--device=cpu"], "");
    assert_eq!(json_lines(&batch.written())[0]["response"]["body"]["model"], tiny("llama"));
}
