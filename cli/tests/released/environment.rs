//! Environment variables, the hub's cache and the chat history file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{io, ptr, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::commands::CPU;
use crate::support::{Running, assert_has, json_of, succeed, tiny, warpline};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

fn run(model: &str) -> Command {
    warpline(&format!("run {model} --raw --prompt Hi --max-tokens 2 --json {CPU}"))
}

#[test]
fn the_log_has_a_level_and_a_format() {
    assert_eq!(succeed(run("@llama").env("WARPLINE_LOG", "off"), "").1, "");
    let (_, log) = succeed(run("@llama").env("WARPLINE_LOG", "info").env("WARPLINE_LOG_FORMAT", "json"), "");
    let line: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_has(&line, "timestamp:string level:string message:string");
}

#[test]
fn a_model_is_found_in_the_standard_cache() {
    let home = TempDir::new().unwrap();
    let cache = home.path().join(".cache/huggingface/hub");
    let repository = cache.join("models--org--tiny");
    let snapshot = repository.join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).and(fs::create_dir_all(repository.join("refs"))).unwrap();
    fs::write(repository.join("refs/main"), COMMIT).unwrap();
    for file in fs::read_dir(tiny("llama3")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), snapshot.join(file.file_name())).unwrap();
    }
    let expected = json_of(&mut run("@llama3"), "");
    let variables =
        [("HF_HUB_CACHE", 0), ("HUGGINGFACE_HUB_CACHE", 0), ("HF_HOME", 1), ("XDG_CACHE_HOME", 2), ("HOME", 3)];
    for (variable, levels_up) in variables {
        let folder = cache.ancestors().nth(levels_up).unwrap();
        assert_eq!(json_of(run("org/tiny").env(variable, folder), ""), expected, "{variable}");
    }
}

/// Serves the tiny llama3 as `org/tiny@v1`, to those who have the token.
fn answer_as_hub(mut stream: TcpStream) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let file = match request.split([' ', '/']).collect::<Vec<_>>()[..] {
        [_, "", "org", "tiny", "resolve", "v1" | COMMIT, file, "HTTP", _] => file,
        _ => "nothing",
    };
    let (status, body) = match fs::read(Path::new(&tiny("llama3")).join(file)) {
        _ if !head.iter().any(|line| line.ends_with("Bearer hf_example")) => ("401 Unauthorized", Vec::new()),
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 Not Found\r\nX-Error-Code: EntryNotFound", Vec::new()),
    };
    let length = body.len();
    let headers =
        format!("Connection: close\r\nContent-Length: {length}\r\nETag: \"{file}\"\r\nX-Repo-Commit: {COMMIT}");
    let body = if request.starts_with("HEAD") { &[][..] } else { &body };
    stream.write_all(&[format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").as_bytes(), body].concat()).ok();
}

#[test]
fn a_revision_is_downloaded_from_an_endpoint_with_a_token_and_then_needs_no_network() {
    let (home, listener) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().flatten().for_each(answer_as_hub));
    let expected = json_of(&mut run("@llama3"), "");
    let mut online = run("org/tiny@v1");
    online.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint).env("HF_TOKEN", "hf_example");
    for mut command in [online, run("org/tiny@v1")] {
        assert_eq!(json_of(command.env("HF_HOME", home.path()), ""), expected);
    }
}

/// Starts `command` on a terminal of its own, and returns the side of it that a user has.
fn start_on_terminal(mut command: Command) -> (Running, File) {
    let (mut user, mut program) = (0, 0);
    // SAFETY: the two pointers outlive the call, and the others may be null. Nothing else owns the new descriptors.
    let (user, program) = unsafe {
        assert_eq!(libc::openpty(&mut user, &mut program, ptr::null_mut(), ptr::null(), ptr::null()), 0);
        libc::fcntl(user, libc::F_SETFD, libc::FD_CLOEXEC);
        libc::fcntl(program, libc::F_SETFD, libc::FD_CLOEXEC);
        (File::from_raw_fd(user), OwnedFd::from_raw_fd(program))
    };
    // SAFETY: neither call touches memory.
    let take_terminal = || match unsafe { libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY, 0) == 0 } {
        true => Ok(()),
        false => Err(io::Error::last_os_error()),
    };
    // SAFETY: between fork and exec the closure makes only system calls.
    unsafe { command.pre_exec(take_terminal) };
    (Running::start(command.env("TERM", "xterm").stdin(program)), user)
}

#[test]
fn an_old_chat_history_is_recalled_and_added_to() {
    const HISTORY: &str = "#V2\nTwo\\nlines, and a \\\\\n/exit\nHello\n";
    for (variable, levels_up) in [("WARPLINE_HISTORY", 0), ("XDG_STATE_HOME", 2), ("HOME", 4)] {
        let home = TempDir::new().unwrap();
        let file = home.path().join(".local/state/warpline/history");
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, HISTORY)).unwrap();
        let mut command = warpline(&format!("chat @qwen2 {CPU}"));
        command.env(variable, file.ancestors().nth(levels_up).unwrap());
        let (mut chat, mut terminal) = start_on_terminal(command);

        let mut screen = Vec::new();
        while !screen.ends_with(b"> ") {
            let mut byte = [0];
            terminal.read_exact(&mut byte).unwrap();
            screen.extend(byte);
        }
        // Up, Up and Enter.
        terminal.write_all(b"\x1b[A\x1b[A\r").unwrap();
        let mut lines = BufReader::new(&terminal).split(b'\n');
        assert!(String::from_utf8_lossy(&lines.next().unwrap().unwrap()).contains("/exit"), "{variable}");
        assert!(chat.child.wait().unwrap().success());
        let history = fs::read_to_string(&file).unwrap();
        assert!(history.contains("Hello") && history.matches("/exit").count() == 2, "{variable}: {history}");
    }
}
