//! Finding the driver, NVRTC and NCCL, among stand-ins that are built from `gpu_libraries.c`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{tiny, warpline};

const INSTALL: &str = "pip install --upgrade --target ~/.local/share/warpline";

/// A home folder, with `first` and `second` on the library path and a toolkit in `toolkit`.
struct Machine(TempDir);

impl Machine {
    /// `driver` has macros that differ from those of an empty sm_89 card under CUDA 13.0.
    fn new(driver: &str) -> Self {
        Self(TempDir::new().unwrap()).with_driver("second/libcuda.so.1", driver)
    }

    fn with_driver(self, file: &str, macros: &str) -> Self {
        self.with(file, &format!("DRIVER=13000 CAPABILITY=89 IS_STUB=0 IS_EMPTY=1 IS_INTEGRATED=0 {macros}"))
    }

    fn with_nvrtc(self) -> Self {
        self.with("first/libnvrtc.so.13", "VERSION=130 NEWEST_CARD=120")
    }

    fn with(self, file: &str, macros: &str) -> Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/gpu_libraries.c");
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-w", "-o"]).arg(self.path(file)).arg(source);
        assert!(compiler.args(macros.split_whitespace().map(|it| format!("-D{it}"))).status().unwrap().success());
        self
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = warpline(arguments);
        command.env_clear().env("HOME", self.0.path()).env("CUDA_HOME", self.path("toolkit"));
        command.env("LD_LIBRARY_PATH", std::env::join_paths([self.path("first"), self.path("second")]).unwrap());
        command
    }

    /// What `selftest` says of a part, with `variables` naming files of this machine.
    fn survey(&self, part: &str, variables: &[(&str, &str)]) -> String {
        let mut command = self.command(&["selftest", "--json", "--device=cpu"]);
        let mut child = command.envs(variables.iter().map(|(name, file)| (name, self.path(file)))).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let line =
            lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap()).find(|it| it["name"] == part);
        child.kill().and_then(|()| child.wait()).unwrap();
        line.unwrap()["detail"].as_str().unwrap().to_owned()
    }

    /// Why the tiny llama did not run. It never can.
    fn failure(&self, flags: &[&str], variables: &[(&str, &str)]) -> String {
        let model = tiny("llama");
        let mut command = self.command(&[&["run", &model, "--raw", "--prompt=Hi", "--device=cuda"], flags].concat());
        String::from_utf8(command.envs(variables.iter().copied()).output().unwrap().stderr).unwrap()
    }
}

#[track_caller]
fn assert_says(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
}

#[test]
fn a_toolkit_s_stub_does_not_hide_the_driver() {
    let machine = Machine::new("").with_driver("first/libcuda.so", "IS_STUB=1");
    assert_eq!(machine.survey("card", &[]), "0: Stand-in, sm_89, 100 SMs");

    // A real driver would be found behind this stub.
    let detail = Machine::new("IS_STUB=1").survey("driver", &[]);
    assert!(detail.contains("a toolkit's stub") || detail.starts_with("CUDA 1"), "{detail}");
}

#[test]
fn an_nvrtc_that_does_not_suit_is_passed_over_or_refused_with_the_cure() {
    let for_12 = format!("{INSTALL} \"nvidia-cuda-nvrtc-cu12==12.9.*\" nvidia-nccl-cu12");
    for (driver, file, nvrtc, says) in [
        ("CAPABILITY=89", "first/libnvrtc.so.12", "VERSION=123 NEWEST_CARD=90", "12.3, which has no FP8"),
        (
            "CAPABILITY=120",
            "first/libnvrtc.so.12",
            "VERSION=124 NEWEST_CARD=90",
            "12.4, which cannot compile for sm_120",
        ),
        ("CAPABILITY=80", "first/libnvrtc.so.13", "VERSION=130 NEWEST_CARD=120", "13.0, too new for the driver"),
    ] {
        let machine = Machine::new(&format!("DRIVER=12080 {driver}")).with(file, nvrtc);
        let machine = machine.with("toolkit/lib64/libnvrtc.so.12", "VERSION=128 NEWEST_CARD=120");
        // It is the toolkit's, unless the system has one that suits.
        let chosen = machine.survey("NVRTC", &[]);
        assert!(chosen.starts_with("12.") && !says.starts_with(&chosen[..5]), "{chosen}");
        let named = [("WARPLINE_NVRTC", machine.path(file).into_os_string().into_string().unwrap())];
        assert_says(&machine.failure(&[], &[(named[0].0, &named[0].1)]), &["WARPLINE_NVRTC", says, &for_12]);
    }
    let machine = Machine::new("CAPABILITY=80").with("first/libnvrtc.so.12", "VERSION=120 NEWEST_CARD=90");
    assert_says(&machine.survey("NVRTC", &[("WARPLINE_NVRTC", "first/libnvrtc.so.12")]), &["12.0, /"]);
}

#[test]
fn a_card_that_no_nvrtc_knows_is_told_which_to_install() {
    let failure = Machine::new("DRIVER=13070 CAPABILITY=990").with_nvrtc().failure(&[], &[]);
    let cure = format!("{INSTALL} \"nvidia-cuda-nvrtc==13.7.*\" nvidia-nccl-cu13");
    assert_says(&failure, &["no NVRTC that suits", "libnvrtc.so.13 is version 13.0, which cannot compile", &cure]);
}

#[test]
fn an_integrated_card_counts_the_page_cache_as_free() {
    // Weights that fit get as far as NCCL.
    let gets_past_sizing = |driver| {
        let machine = Machine::new(driver).with_nvrtc().with("first/libnccl.so.2", "");
        machine.failure(&["--devices=0,0"], &[]).contains("the interface is")
    };
    assert!(gets_past_sizing("IS_EMPTY=0 IS_INTEGRATED=1") && !gets_past_sizing("IS_EMPTY=0"));
}

#[test]
fn nccl_is_kept_to_loopback_unless_ranks_are_elsewhere_or_the_user_chose() {
    let machine = Machine::new("").with_nvrtc().with("first/libnccl.so.2", "");
    for (flags, variables, interface) in [
        (&["--devices=0,0"][..], &[][..], "lo"),
        (&["--devices=0,0"], &[("NCCL_SOCKET_IFNAME", "eth7")], "eth7"),
        (&["--tp=2", "--listen=127.0.0.1:0"], &[], "any"),
    ] {
        assert_says(&machine.failure(flags, variables), &[&format!("the interface is {interface}\n")]);
    }
}

#[test]
fn a_library_user_s_workers_get_nccl_s_variables_and_its_own_process_does_not() {
    use std::os::unix::fs::PermissionsExt;

    use warpline_engine::{Config, DeviceChoice, Engine, NoProgress, RankOptions};

    let folder = TempDir::new().unwrap();
    let (worker_program, seen) = (folder.path().join("worker"), folder.path().join("worker.seen"));
    // Written by a child, since a file that this process has open for writing may be "busy" in another test's fork.
    let script = "#!/bin/sh\necho \"$NCCL_SOCKET_IFNAME $NCCL_HOSTID\" >\"$0.seen\"\n";
    let write = ["-c", "printf %s \"$1\" >\"$0\"", worker_program.to_str().unwrap(), script];
    assert!(Command::new("sh").args(write).status().unwrap().success());
    fs::set_permissions(&worker_program, fs::Permissions::from_mode(0o755)).unwrap();

    let before = std::env::var("NCCL_SOCKET_IFNAME");
    let ranks = RankOptions { worker_program, ..RankOptions::default() };
    let config = Config { model: tiny("llama"), device: DeviceChoice::Cpu, tp: 2, ranks, ..Config::default() };
    Engine::load(&Config { devices: Some(vec![0, 0]), ..config }, &NoProgress).unwrap_err();
    assert_eq!(fs::read_to_string(seen).unwrap(), format!("{} warpline-rank-1\n", before.as_deref().unwrap_or("lo")));
    assert_eq!(std::env::var("NCCL_SOCKET_IFNAME"), before);
}
