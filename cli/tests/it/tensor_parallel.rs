//! `--tp` on the CPU: the same worker processes, sharding and supervision as on GPUs.

use std::io::{BufRead, BufReader, Read, Write, read_to_string};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{fs, thread};

use libc::{SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};

use crate::support::{REAL_MODEL, fixtures, has_gpu, json_lines, refusal, succeed, tiny, tiny_names, warpline};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);
const SECRET: &str = "--rank-secret=0123456789abcdef";
const CPU: [&str; 2] = ["--device=cpu", "--threads=1"];

/// Ranks sum in another order, and a last bit may then round a key or a value the other way in the bf16 cache.
const MAX_MEAN_ERROR_NATS: f64 = 0.005;

fn logprobs(stdout: &str) -> Vec<f64> {
    let lines = json_lines(stdout);
    lines.iter().flat_map(|line| line["logprobs"].as_array().unwrap()).map(|value| value.as_f64().unwrap()).collect()
}

fn score(model: &str, input: &str, flags: &[&str]) -> Vec<f64> {
    logprobs(&succeed(&[&["score", model, "--json"], &CPU[..], flags].concat(), input).0)
}

fn assert_close(split: &[f64], whole: &[f64], case: &str) {
    assert_eq!(split.len(), whole.len(), "{case}");
    let error = split.iter().zip(whole).map(|(a, b)| (a - b).abs()).sum::<f64>() / whole.len() as f64;
    assert!(error < MAX_MEAN_ERROR_NATS, "{case}: the mean error is {error} nats");
}

/// Two lines of token ids.
fn short_input() -> String {
    let line = |length: u32| json!({"tokens": (0..length).map(|index| index * index % 300).collect::<Vec<_>>()});
    format!("{}\n{}\n", line(40), line(7))
}

#[test]
fn every_family_and_format_scores_as_on_one_rank() {
    let published = tiny_names().into_iter().map(|name| (name, "--quant=none"));
    let on_load = ["--quant=int8", "--quant=fp8", "--quant=int4", "--kv-cache-dtype=fp8"];
    for (name, flag) in published.chain(on_load.map(|flag| ("qwen2".to_owned(), flag))) {
        let whole = score(&tiny(&name), &short_input(), &[flag]);
        for split in [&[flag, "--tp=2", "--decode"][..], &[flag, "--tp=4"]] {
            assert_close(&score(&tiny(&name), &short_input(), split), &whole, &format!("{name} {split:?}"));
        }
    }
}

#[test]
fn the_real_model_scores_on_three_ranks_as_on_one() {
    let golden = fs::read_to_string(fixtures().join("smollm2-135m.jsonl")).unwrap();
    let input = golden.lines().min_by_key(|line| line.len()).unwrap();
    let whole = score(REAL_MODEL, input, &[]);
    assert_close(&score(REAL_MODEL, input, &["--tp=3"]), &whole, REAL_MODEL);
}

#[test]
fn ranks_that_share_a_gpu_agree_with_one() {
    if has_gpu("tensor_parallel::ranks_that_share_a_gpu_agree_with_one") {
        let script = fixtures().join("../../scripts/check_tp.py");
        assert!(Command::new(script).arg(env!("CARGO_BIN_EXE_warpline")).status().unwrap().success());
    }
}

#[test]
fn what_cannot_work_is_refused_with_the_fix() {
    let llama = tiny("llama");
    for (model, flags, says) in [
        (&*llama, &["--tp=3"][..], "4 attention heads and 2 key-value heads"),
        (&llama, &["--tp=3"], "that work are 1, 2, 4"),
        (&llama, &["--tp=2", "--devices=0"], "name one for each rank"),
        (&llama, &["--tp=2", "--shard-alone"], "--shard-alone"),
        (&llama, &["--tp=2", "--listen=127.0.0.1:0"], "WARPLINE_RANK_SECRET"),
        (&llama, &["--tp=2", "--listen=127.0.0.1:0", SECRET, "--rank-start-timeout=1"], "rank 1 of 2 did not join"),
        (&llama, &["--tp=2", "--kv-cache-tokens=4000000000"], "the KV cache does not fit"),
    ] {
        let stderr = refusal(&[&["score", model], &CPU[..], flags].concat(), &short_input());
        assert!(stderr.contains(says), "{flags:?}: {stderr}");
    }
    assert!(refusal(&["worker"], "").contains("--join"));
}

/// A process in a group of its own, whose stderr is followed. It is killed when dropped.
struct Running {
    child: Child,
    lines: Receiver<String>,
    log: String,
}

impl Running {
    fn start(arguments: &[&str]) -> Self {
        let mut child = warpline(arguments).process_group(0).spawn().unwrap();
        let (stderr, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), channel());
        thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines, log: String::new() }
    }

    /// A server of `model` on the CPU, and its URL.
    fn serve(model: &str, flags: &[&str]) -> (Self, String) {
        let mut server =
            Self::start(&[&["serve", model, "--port=0", "--served-model-name=m"], &CPU[..], flags].concat());
        let url = server.text_after("serving m at ");
        (server, url)
    }

    /// A server with a reply under way that would take minutes.
    fn serve_a_long_reply(flags: &[&str]) -> (Self, Response) {
        let model = format!("random:{}", tiny("llama"));
        let (server, url) = Self::serve(&model, &[&["--max-model-len=200000"], flags].concat());
        let mut stream = complete(&url, json!({"prompt": [1, 2, 3], "max_tokens": 190_000, "stream": true}));
        stream.read_exact(&mut [0]).unwrap();
        (server, stream)
    }

    /// A `score` of the tiny llama that waits for workers, and the flag with which they join.
    fn listen(flags: &[&str]) -> (Self, String) {
        let command = ["score", &tiny("llama"), "--json", "--listen=127.0.0.1:0", SECRET];
        let mut leader = Self::start(&[&command[..], &CPU, flags].concat());
        leader.child.stdin.take().unwrap().write_all(short_input().as_bytes()).unwrap();
        let join = format!("--join={}", leader.text_after("workers can join at "));
        (leader, join)
    }

    fn next_line(&mut self) -> Option<String> {
        let line = self.lines.recv_timeout(PATIENCE);
        assert_ne!(line, Err(RecvTimeoutError::Timeout), "nothing more came after:\n{}", self.log);
        line.ok().inspect(|line| self.log += &format!("{line}\n"))
    }

    fn text_after(&mut self, marker: &str) -> String {
        while let Some(line) = self.next_line() {
            if let Some((_, rest)) = line.split_once(marker) {
                return rest.to_owned();
            }
        }
        panic!("{marker:?} never came:\n{}", self.log);
    }

    /// Waits for the exit, and for stderr to close, which it does only once every local worker is gone too.
    fn ends_with(&mut self, code: Option<i32>, says: &str) {
        while self.next_line().is_some() {}
        assert_eq!(self.child.wait().unwrap().code(), code, "{}", self.log);
        assert!(self.log.contains(says) && !self.log.contains("panicked"), "no {says:?} in:\n{}", self.log);
    }

    fn id(&self) -> i32 {
        self.child.id() as i32
    }

    /// Waits until the process has `count` workers, and returns their ids in the order of their start.
    fn workers(&self, count: usize) -> Vec<i32> {
        let is_worker = |id: &i32| {
            let read = |file| fs::read_to_string(format!("/proc/{id}/{file}")).unwrap_or_default();
            read("status").contains(&format!("PPid:\t{}\n", self.id())) && read("cmdline").contains("\0worker\0")
        };
        let started = Instant::now();
        loop {
            let ids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            let workers: Vec<_> = ids.filter(is_worker).collect();
            if workers.len() == count {
                return workers;
            }
            assert!(started.elapsed() < PATIENCE, "there are {} workers, not {count}", workers.len());
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn signal(id: i32, signal: i32) {
    // SAFETY: it touches no memory. The id is of a process, or a group, that this test started.
    assert_eq!(unsafe { libc::kill(id, signal) }, 0);
}

fn complete(url: &str, mut request: Value) -> Response {
    request["model"] = "m".into();
    request["ignore_eos"] = true.into();
    let client = Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
    client.post(format!("{url}/v1/completions")).json(&request).send().unwrap().error_for_status().unwrap()
}

/// Runs cases that mostly wait, all at once.
fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| check(case)))));
}

#[test]
fn batching_preemption_drafts_and_the_prefix_cache_change_no_reply() {
    let draft_model = format!("--draft-model={}", tiny("llama"));
    check_under_pressure("qwen3", &["--speculate=ngram"]);
    check_under_pressure("qwen3", &["--speculate=draft", &draft_model]);
    check_under_pressure("../mtp/moe", &["--speculate=mtp"]);
}

fn check_under_pressure(model: &str, drafting: &[&str]) {
    let flags = [&["--tp=2", "--kv-cache-tokens=160", "--max-num-batched-tokens=24"], drafting].concat();
    let (_pressed, pressed) = Running::serve(&tiny(model), &flags);
    let (_roomy, roomy) = Running::serve(&tiny(model), &["--tp=2", "--no-prefix-cache", "--max-num-seqs=1"]);
    let prompts: Vec<Vec<u32>> = (0..4).map(|last| (0..35).map(|index| index % 9).chain([last]).collect()).collect();
    for temperature in [0, 1] {
        let request =
            json!({"prompt": prompts, "max_tokens": 50, "ignore_eos": true, "temperature": temperature, "seed": 7});
        let choices = |url| complete(url, request.clone()).json::<Value>().unwrap()["choices"].take();
        let replies = choices(&pressed);
        assert_eq!(replies.as_array().unwrap().len(), 4);
        assert_eq!(replies, choices(&roomy));
    }
    let client = Client::builder().no_proxy().build().unwrap();
    let metrics = client.get(format!("{pressed}/metrics")).send().unwrap().text().unwrap();
    for name in
        ["warpline_preemptions_total ", "warpline_prefix_cache_hit_tokens_total ", "warpline_draft_tokens_total "]
    {
        let value = metrics.lines().find_map(|line| line.strip_prefix(name));
        assert!(value.unwrap().parse::<f64>().unwrap() > 0.0, "{name}");
    }
}

#[test]
fn a_worker_that_dies_or_stops_ends_the_server_and_is_named() {
    let cases = [SIGKILL, SIGSTOP].into_iter().flat_map(|fault| ["start", "idle", "step"].map(|when| (fault, when)));
    side_by_side(cases, |(fault, when)| {
        let flags = ["--tp=4", if fault == SIGSTOP { "--rank-timeout=5" } else { "--rank-timeout=600" }];
        let (mut leader, count, stream) = match when {
            "start" => (Running::listen(&[&flags[..], &["--local-ranks=3"]].concat()).0, 2, None),
            "idle" => (Running::serve(&tiny("llama"), &flags).0, 3, None),
            _ => {
                let (server, stream) = Running::serve_a_long_reply(&flags);
                (server, 3, Some(stream))
            }
        };
        let worker = leader.workers(count)[1];
        signal(worker, fault);
        if let Some(stream) = stream {
            let events = read_to_string(stream).unwrap();
            assert!(events.contains("\"error\""), "{events}");
        }
        leader.ends_with(Some(1), &format!("(process {worker}) failed"));
    });
}

#[test]
fn no_worker_outlives_rank_0_even_if_it_is_stopped() {
    let (mut server, _stream) = Running::serve_a_long_reply(&["--tp=4", "--rank-timeout=600"]);
    signal(server.workers(3)[0], SIGSTOP);
    signal(server.id(), SIGKILL);
    server.ends_with(None, "");
}

#[test]
fn a_signal_to_the_process_group_spares_the_workers_while_rank_0_drains() {
    side_by_side([SIGINT, SIGTERM], |stop| {
        let (mut server, url) = Running::serve(&tiny("llama"), &["--tp=2"]);
        let mut stream = complete(&url, json!({"prompt": [1, 2, 3], "max_tokens": 400, "stream": true}));
        stream.read_exact(&mut [0]).unwrap();
        signal(-server.id(), stop);
        let events = read_to_string(stream).unwrap();
        assert!(events.contains("\"length\"") && events.contains("[DONE]"), "{events}");
        server.ends_with(Some(0), "draining");
    });
}

#[test]
fn workers_join_over_tcp_and_strangers_hold_nobody_up() {
    let (mut leader, join) = Running::listen(&["--tp=4", "--local-ranks=2"]);
    let address = join.strip_prefix("--join=").unwrap();
    let _silent = TcpStream::connect(address).unwrap();
    TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(leader.text_after("was not admitted").contains("over the limit"));
    Running::start(&["worker", &join, "--rank-secret=not-the-right-secret"]).ends_with(Some(1), "the secrets differ");

    let mut workers = Running::start(&["worker", &join, SECRET, "--devices=0,1", "--threads=1", "--log-format=json"]);
    (0..2).for_each(|_| assert!(workers.text_after(r#""message":"joined as rank "#).contains(" of 4")));
    workers.ends_with(Some(0), "rank 3 of 4");
    leader.ends_with(Some(0), "rank 3 joined");
    let stdout = read_to_string(leader.child.stdout.take().unwrap()).unwrap();
    assert_close(&logprobs(&stdout), &score(&tiny("llama"), &short_input(), &[]), "over TCP");
}

#[test]
fn a_worker_with_another_checkpoint_fails_the_start_on_both_machines() {
    let (mut leader, join) = Running::listen(&["--tp=2"]);
    let mut worker = Running::start(&["worker", &join, SECRET, "--model", &tiny("mistral")]);
    worker.ends_with(Some(1), "is not the one that rank 0 has");
    leader.ends_with(Some(1), "is not the one that rank 0 has");
}

#[test]
fn a_worker_that_never_finishes_loading_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Command::new("mkfifo").arg(folder.path().join("config.json")).status().unwrap().success());
    let (mut leader, join) = Running::listen(&["--tp=2", "--rank-start-timeout=5"]);
    let mut worker = Running::start(&["worker", &join, SECRET, "--model", folder.path().to_str().unwrap()]);
    leader.ends_with(Some(1), "it held up loading for 5s");
    worker.ends_with(Some(1), "rank 0 was lost");
}

#[test]
fn a_remote_worker_leaves_when_rank_0_dies_or_stops() {
    side_by_side([(SIGKILL, "it ended"), (SIGSTOP, "no sign of life")], |(fault, says)| {
        let command =
            ["serve", &tiny("llama"), "--port=0", "--tp=2", "--listen=127.0.0.1:0", SECRET, "--rank-timeout=5"];
        let mut leader = Running::start(&[&command[..], &CPU].concat());
        let join = format!("--join={}", leader.text_after("workers can join at "));
        let mut worker = Running::start(&["worker", &join, SECRET, "--threads=1"]);
        leader.text_after("serving ");
        signal(leader.id(), fault);
        worker.ends_with(Some(1), says);
    });
}
