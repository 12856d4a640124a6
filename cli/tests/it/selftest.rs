//! `warpline selftest`.

use crate::support::{has_gpu, json_lines, succeed};

fn check(device: &str) {
    let checks = json_lines(&succeed(&["selftest", "--json", "--device", device], "").0);
    let (parts, checks): (Vec<_>, Vec<_>) = checks.into_iter().partition(|line| line["found"].is_boolean());
    assert!(parts.iter().any(|part| part["name"] == "NVRTC"), "{parts:?}");
    assert!(checks.iter().all(|check| check["passed"] == true), "{checks:?}");
    for name in ["device", "model llama, int4", "model mistral, bf16", "model qwen2, bf16", "model qwen3, bf16"] {
        assert!(checks.iter().any(|check| check["name"] == name), "{name} was not checked");
    }
}

#[test]
fn the_cpu_passes() {
    check("cpu");
}

#[test]
fn the_gpu_passes() {
    if has_gpu("selftest::the_gpu_passes") {
        check("cuda");
    }
}
