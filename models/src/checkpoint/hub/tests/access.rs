//! Tokens, rate limits and mirrors.

use std::time::Instant;

use super::*;

const TOKEN: [(&str, &str); 1] = [("HF_TOKEN", "hf_secret\n")];

#[test]
fn the_token_is_the_one_that_python_would_send() {
    let home = TempDir::new().unwrap();
    fs::create_dir_all(home.path().join(".cache/huggingface")).unwrap();
    fs::write(home.path().join(".cache/huggingface/token"), "saved\n").unwrap();
    fs::write(home.path().join("token"), "\u{feff}other\r\n").unwrap();
    for (variables, expected) in [
        (&[][..], Some("saved")),
        (&[("HF_TOKEN", " new\r\n"), ("HUGGING_FACE_HUB_TOKEN", "old")], Some("new")),
        (&[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "old\n")], Some("old")),
        (&[("HF_TOKEN", "\n"), ("HUGGING_FACE_HUB_TOKEN", "old")], Some("saved")),
        (&[("HF_TOKEN_PATH", "~/token")], Some("other")),
        (&[("HF_HOME", "~")], Some("other")),
        (&[("HF_TOKEN_PATH", "~/none")], None),
        (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("new")),
        (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], None),
    ] {
        let token = settings(variables, home.path()).token.map(|token| token.secret);
        assert_eq!(token.as_deref(), expected, "{variables:?}");
    }
    let user = User::new(&[("HF_TOKEN", "hf_secret”")], hub);
    assert!(!user.assert_refuses("org/tiny", &["HF_TOKEN", "stray character"]).contains("secret"));
}

#[test]
fn mistyped_and_gated_models_say_what_to_do() {
    for variables in [&[][..], &TOKEN] {
        let user = User::new(variables, hub);
        user.assert_refuses("org/tinny", &["org/tinny", "not found", "spelling"]);
        user.assert_refuses("org/tiny@v2", &["v2", "not found"]);
        user.assert_refuses("org/gated", &["is gated", "/org/gated", "HF_TOKEN"]);
    }
}

#[test]
fn an_expired_token_is_blamed_and_not_shown() {
    for words in ["User Access Token \"laptop\" is expired", "Invalid credentials in Authorization header", ""] {
        let refuse = move |_: &Request| Answer::new(401, "").with("X-Error-Message", words);
        let user = User::new(&[("HUGGING_FACE_HUB_TOKEN", "hf_secret")], refuse);
        let message = user.assert_refuses("org/tiny", &["token in HUGGING_FACE_HUB_TOKEN", "expired", words]);
        assert!(!message.contains("hf_secret") && !message.contains("not found"), "{message}");
        User::new(&[], refuse).assert_refuses("org/tiny", &["not found"]);
    }
}

#[test]
fn a_rate_limit_is_sat_out_if_it_ends_soon() {
    for (method, name, value) in [("HEAD", "RateLimit", "\"resolvers\";r=0;t=1"), ("GET", "Retry-After", "1")] {
        let mut since = None;
        let user = User::new(&[], move |request| {
            let is_limited = request.is(method, LAST_SHARD)
                && since.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1);
            if is_limited { Answer::new(429, "").with(name, value) } else { hub(request) }
        });
        user.assert_fetches("org/tiny");
        assert_eq!(user.server.take_requests().iter().filter(|request| request.is(method, LAST_SHARD)).count(), 2);
    }
    for (limit, requests, says) in [("\"a\";r=9;t=1, \"b\"; r=0; t=3600", 1, "in 3600 s"), ("", 4, "a few minutes")] {
        let user = User::new(&[], move |_| Answer::new(429, "").with("RateLimit", limit));
        user.assert_refuses("org/tiny", &["limiting requests", says]);
        assert_eq!(user.server.take_requests().len(), requests);
    }
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_endpoint() {
    let to_another_hub: fn(&str, &Request) -> Answer =
        |url, request| Answer::redirect(&format!("{url}{}", request.path));
    let with_commit = |url: &str, request: &Request| {
        Answer::redirect(&format!("{url}{}", request.path)).with("X-Repo-Commit", COMMIT)
    };
    // As the hub does for large files: the redirect describes the file, and its own length is not the file's.
    let to_storage = |url: &str, request: &Request| match hub(request) {
        Answer { status: 200, headers, .. } => Answer::redirect(&format!("{url}{}", request.path))
            .with("X-Repo-Commit", COMMIT)
            .with("X-Linked-Etag", &headers["ETag"])
            .with("ETag", "W/\"of-the-redirect\""),
        answer => answer,
    };
    let storage: fn(&Request) -> Answer = |request| hub(request).without("X-Repo-Commit");
    for (redirect, other) in
        [(to_another_hub, hub as fn(&Request) -> Answer), (with_commit, storage), (to_storage, storage)]
    {
        let other = Server::start(other);
        let url = other.url.clone();
        let user = User::new(&TOKEN, move |request| match request.path.strip_prefix("/Org") {
            Some(rest) => Answer::redirect(&format!("/org{rest}")),
            None => redirect(&url, request),
        });
        user.assert_fetches("org/tiny");
        user.hub.fetch("Org/tiny", &NoProgress, &|_| Ok(())).unwrap();
        let (ours, theirs) = (user.server.take_requests(), other.take_requests());
        assert!(ours.iter().all(|request| request.header("authorization") == Some("Bearer hf_secret")));
        assert!(!theirs.is_empty() && theirs.iter().all(|request| request.header("authorization").is_none()));
    }
}

#[test]
fn a_mirror_need_not_give_lengths_or_digests() {
    let mirrors: [fn(&Request) -> Answer; 4] = [
        |request| hub(request).without("Content-Length"),
        |request| if request.method == "HEAD" { hub(request).with("Content-Length", 0) } else { hub(request) },
        |request| hub(request).with("ETag", format!("W/\"{}\"", request.path.replace(['/', '.'], "-"))),
        |request| {
            let hash = hub(request).headers.get("ETag").map_or("", |etag| etag.trim_matches('"')).replace('1', "2");
            hub(request).with("ETag", &hash).with("X-Xet-Hash", hash)
        },
    ];
    for mirror in mirrors {
        User::new(&[("HF_HUB_DISABLE_XET", "1")], mirror).assert_fetches("org/tiny");
    }
}
