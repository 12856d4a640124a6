//! A repository of GGUF files.

use serde_json::json;

use super::*;

const FILES: [&str; 12] = [
    "README.md",
    "config.json",
    "mmproj-F16.gguf",
    "Tiny-BF16.gguf",
    "Tiny.f16.gguf",
    "Tiny-IQ2_M.gguf",
    "Tiny-UD-Q4_K_M.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-Q4_K_S.gguf",
    "Q8_0/Tiny-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-Q8_0-00002-of-00002.gguf",
    "Tiny-Q6_K-00001-of-00002.gguf",
];

/// `org/tiny` has these files, each of which holds its own name.
fn user_of(files: &'static [&str]) -> User {
    User::new(&[], move |request| {
        let file = request.path.splitn(6, '/').nth(5).unwrap_or_default();
        if request.path.starts_with("/api/models/org/tiny/revision/") {
            let siblings: Vec<_> = files.iter().map(|file| json!({"rfilename": file})).collect();
            Answer::new(200, json!({"sha": COMMIT, "siblings": siblings}).to_string())
        } else if !request.path.starts_with("/org/tiny/") {
            Answer::new(401, "")
        } else if files.contains(&file) {
            serve(request, &source(file).unwrap_or(file.into()))
        } else {
            Answer::new(404, "")
        }
    })
}

fn downloads(user: &User) -> Vec<String> {
    let requests = user.server.take_requests().into_iter().filter(|request| request.is("GET", ".gguf"));
    requests.map(|request| request.path.split_once(&format!("{COMMIT}/")).unwrap().1.to_owned()).collect()
}

#[test]
fn only_the_parts_of_the_named_type_are_downloaded_and_only_once() {
    for (model, expected) in [
        ("org/tiny:q4_k_m", &FILES[7..8]),
        ("org/tiny", &FILES[7..8]),
        ("org/tiny:UD-Q4_K_M", &FILES[6..7]),
        ("org/tiny:F16@v1", &FILES[4..5]),
        ("org/tiny@v1:Tiny-Q4_K_S.gguf", &FILES[8..9]),
        ("org/tiny:Q8_0", &FILES[9..11]),
    ] {
        let user = user_of(&FILES);
        let first = user.hub.fetch(model, &NoProgress, &|_| Ok(())).unwrap();
        assert_eq!(fs::read_to_string(&first).unwrap(), expected[0]);
        assert_eq!(downloads(&user), expected);
        assert_eq!(user.hub.fetch(model, &NoProgress, &|_| Ok(())).unwrap(), first);
        assert!(user.server.take_requests().is_empty(), "{model}");
    }
}

#[test]
fn a_part_that_left_the_cache_is_fetched_again() {
    let mut user = user_of(&FILES);
    let first = user.hub.fetch("org/tiny:Q8_0", &NoProgress, &|_| Ok(())).unwrap();
    fs::remove_file(first.with_file_name("Tiny-Q8_0-00002-of-00002.gguf").canonicalize().unwrap()).unwrap();
    user.server.take_requests();
    user.hub.0.offline = true;
    user.assert_refuses("org/tiny:Q8_0", &["HF_HUB_OFFLINE"]);
    user.hub.0.offline = false;
    user.hub.fetch("org/tiny:Q8_0", &NoProgress, &|_| Ok(())).unwrap();
    assert_eq!(downloads(&user), FILES[10..11]);
}

#[test]
fn a_type_that_cannot_be_had_costs_no_download() {
    let user = user_of(&FILES);
    user.assert_refuses("org/tiny:Q4_K", &["no GGUF file of type Q4_K", "BF16, F16, Q4_K_M, Q4_K_S, Q6_K, Q8_0,"]);
    user.assert_refuses("org/tiny:iq2_m", &["iq2_m are not supported", "org/tiny:Q2_K"]);
    user.assert_refuses("org/tiny:Q6_K", &["has no Tiny-Q6_K-00002-of-00002.gguf"]);
    user.assert_refuses("org/other:Q4_K_M", &["org/other was not found"]);
    assert!(downloads(&user).is_empty());
    user_of(&FILES[2..5])
        .assert_refuses("org/tiny", &["no GGUF file of type Q4_K_M", "BF16, F16, as in org/tiny:BF16"]);
    user_of(&["../../Tiny-Q4_0.gguf", "/Tiny-Q4_0.gguf"]).assert_refuses("org/tiny:Q4_0", &["no GGUF file"]);
}

#[test]
fn safetensors_come_before_a_cached_gguf_file_unless_its_type_is_named() {
    let user = user_of(&[
        "Tiny-Q4_K_M.gguf",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        super::super::INDEX_FILE,
        "model-00001-of-00002.safetensors",
        LAST_SHARD,
    ]);
    assert!(user.hub.fetch("org/tiny:Q4_K_M", &NoProgress, &|_| Ok(())).unwrap().is_file());
    user.assert_fetches("org/tiny");
}
