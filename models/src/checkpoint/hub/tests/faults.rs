//! Transfers that go wrong.

use super::*;

/// A user whose downloads of the last shard get what `spoil` makes of the right answer.
fn spoiled(mut spoil: impl FnMut(&Request, Answer) -> Answer + Send + 'static) -> User {
    User::new(&[], move |request| match request.is("GET", LAST_SHARD) {
        true => spoil(request, hub(request)),
        false => hub(request),
    })
}

#[test]
fn wrong_bytes_are_refused_and_fetched_again_by_the_next_run() {
    let flipped: fn(Vec<u8>) -> Vec<u8> = |mut bytes| {
        bytes[100_000] ^= 1;
        bytes
    };
    for (spoil, says) in [(flipped, "SHA-256"), (|bytes| bytes.repeat(2), "longer than")] {
        let mut user = spoiled(move |_, answer| Answer::new(200, spoil(answer.body)).without("Content-Length"));
        user.assert_refuses("org/tiny", &[LAST_SHARD, "damaged", says]);
        user.hub.0.offline = true;
        user.assert_refuses("org/tiny", &["not complete"]);
        user.hub.0.offline = false;
        user.server.mend();
        user.assert_fetches("org/tiny");
        assert_eq!(user.take_starts(), [0]);
    }
}

#[test]
fn a_download_that_keeps_dropping_goes_on_from_where_it_stopped() {
    for announces_length in [true, false] {
        let user = spoiled(move |_, answer| match announces_length {
            true => answer.cut(20_000),
            false => answer.cut(20_000).without("Content-Length"),
        });
        user.assert_fetches("org/tiny");
        assert_eq!(user.take_starts(), Vec::from_iter((0..source(LAST_SHARD).unwrap().len()).step_by(20_000)));
    }
}

#[test]
fn a_server_that_gets_ranges_wrong_starts_over() {
    for status in [200, 206, 416] {
        let mut is_first = true;
        let user = spoiled(move |request, answer| match request.header("range") {
            None if std::mem::take(&mut is_first) => answer.cut(20_000),
            None => answer,
            Some(_) => Answer::new(status, source(LAST_SHARD).unwrap()).with("Content-Range", "bytes 0-161175/161176"),
        });
        user.assert_fetches("org/tiny");
        assert_eq!(user.take_starts()[..2], [0, 20_000]);
    }
}

#[test]
fn a_download_that_gets_no_further_ends_and_the_next_run_goes_on() {
    let error_page: fn() -> Answer = || Answer::new(403, "Request has expired");
    let no_ranges = || Answer::new(200, source(LAST_SHARD).unwrap()).cut(20_000);
    let sign_in_page = || Answer::new(200, "<html>Sign in to this network</html>");
    for later in [error_page, sign_in_page, no_ranges] {
        let user = spoiled(move |request, answer| request.header("range").map_or(answer.cut(20_000), |_| later()));
        user.assert_refuses("org/tiny", &[LAST_SHARD, "interrupted", "again"]);
        user.server.mend();
        user.assert_fetches("org/tiny");
        assert_eq!(user.take_starts(), [20_000]);
    }
}

#[test]
fn a_stalled_download_is_tried_once_more_and_then_given_up() {
    let mut user = spoiled(|request, answer| Answer {
        stalls: true,
        ..answer.cut(if request.header("range").is_none() { 20_000 } else { 0 })
    });
    user.hub.0.patience = settings(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")], user.home.path()).patience;
    user.assert_refuses("org/tiny", &[LAST_SHARD, "nothing arrived for 2 s"]);
    assert_eq!(user.take_starts(), [0, 20_000]);
}

#[test]
fn a_hub_that_fails_now_and_then_is_asked_again() {
    let mut answers = [false, true].into_iter().cycle();
    let handler = move |request: &Request| if answers.next().unwrap() { hub(request) } else { Answer::new(503, "") };
    User::new(&[], handler).assert_fetches("org/tiny");
}

#[test]
fn an_unreachable_hub_is_named() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let user = User::new(&[("HF_ENDPOINT", &endpoint)], hub);
    user.assert_refuses("org/tiny", &["cannot download org/tiny", &endpoint, "network"]);
}

#[test]
fn what_is_not_a_hub_is_told_from_one() {
    type Handler = fn(&Request) -> Answer;
    let cases: [(Handler, _); 5] = [
        (|_| Answer::new(200, "<html>Sign in to this network</html>"), "has no X-Repo-Commit"),
        (|request| hub(request).without("ETag"), "has no ETag"),
        (|request| hub(request).with("ETag", "\"../up\""), "has the ETag \"../up\""),
        (|request| hub(request).with("X-Repo-Commit", ".."), "has the X-Repo-Commit \"..\""),
        (|request| Answer::redirect(&request.path), "redirected more than 10 times"),
    ];
    for (handler, says) in cases {
        User::new(&[], handler).assert_refuses("org/tiny", &[says, "HF_ENDPOINT"]);
    }
    User::new(&[("HF_ENDPOINT", "localhost:80")], hub).assert_refuses("org/tiny", &["HF_ENDPOINT", "expected a URL"]);
}
