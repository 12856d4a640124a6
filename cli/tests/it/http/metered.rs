//! A server under a cap on its memory, and what each request costs it.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::process::CommandExt;

use reqwest::Method;

use super::scripted::{self, Scripted};

/// What one request may add to the server's resident memory.
pub const MAX_GROWTH_MIB: usize = 256;
/// Of the server's own processor time, which a busy machine does not stretch. It tells bounded work from unbounded in
/// a build without optimization, and says nothing of speed.
const MAX_SECONDS: f64 = 30.0;
/// Counts memory that is reserved and never touched, such as the compiler's stacks. It protects the machine.
const CAP_BYTES: u64 = 3 << 30;

/// Writes tools with deep indentation, has no calls of its own, and ends with the request's `cue`.
const TEMPLATE: &str = "<s>{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}\
                        {% for m in messages %}<|start|>{{ m.role + ':' + m.content }}{{ gap }}<|end|>{% endfor %}{{ cue }}";

pub fn serve(flags: &[&str]) -> Scripted {
    let cap = || {
        let limit = libc::rlimit { rlim_cur: CAP_BYTES, rlim_max: CAP_BYTES };
        // SAFETY: the call only reads `limit`.
        if unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) } == 0 {
            Ok(())
        } else {
            Err(std::io::Error::last_os_error())
        }
    };
    // SAFETY: the hook only makes a system call, which is sound between fork and exec.
    scripted::serve_with(TEMPLATE, |command| unsafe { command.args(flags).pre_exec(cap) })
}

/// One of the server's figures in `/proc`.
fn status_kib(server: &Scripted, name: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).expect("the server is alive");
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Lowers the cap to `mib` above what the server has reserved.
pub fn leave_room(server: &Scripted, mib: u64) {
    let bytes = ((status_kib(server, "VmData:") as u64) << 10) + (mib << 20);
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: CAP_BYTES };
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::prlimit(server.child.id() as i32, libc::RLIMIT_DATA, &limit, std::ptr::null_mut()) }, 0);
}

/// The most that the server's memory grows by during `work`, in MiB, and the processor time that it takes.
pub fn measure<T>(server: &Scripted, work: impl FnOnce() -> T) -> (T, usize, f64) {
    let path = |file| format!("/proc/{}/{file}", server.child.id());
    let peak_mib = || status_kib(server, "VmHWM:") >> 10;
    // The time in user and in kernel mode, in hundredths of a second.
    let seconds = || {
        let stat = fs::read_to_string(path("stat")).unwrap();
        stat.rsplit_once(')')
            .unwrap()
            .1
            .split(' ')
            .skip(12)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
            .sum::<f64>()
    };
    // This sets the peak back to what is resident now.
    fs::write(path("clear_refs"), "5").unwrap();
    let before = (peak_mib(), seconds());
    let outcome = work();
    (outcome, peak_mib().saturating_sub(before.0), seconds() - before.1)
}

/// The status and text of the answer to a request that must stay within the bounds.
#[track_caller]
pub fn send(server: &Scripted, name: &str, path: &str, body: String) -> (u16, String) {
    let ask = || {
        let response =
            server.request(Method::POST, path).body(body).send().unwrap_or_else(|error| panic!("{name}: {error}"));
        (response.status().as_u16(), response.text().unwrap())
    };
    let ((status, text), mib, seconds) = measure(server, ask);
    println!("{status} {mib:4} MiB {seconds:5.2} s  {name:.300}");
    assert!(mib <= MAX_GROWTH_MIB && seconds <= MAX_SECONDS, "{mib} MiB and {seconds} s for {name}");
    (status, text)
}
