//! A hub that keeps the last shard on Xet.

use serde_json::json;

use super::*;

const HASH: &str = "1111111111111111111111111111111111111111111111111111111111111111";
const CHUNK_BYTES: usize = 65_536;

/// `store` answers the request for the shard's chunks, given the right answer.
fn on_xet(variables: &[(&str, &str)], store: fn(Answer) -> Answer) -> User {
    let shard = source(LAST_SHARD).unwrap();
    // A chunk's header has a version, its stored length, a method of compression and its true length.
    let pack = |chunk: &[u8]| {
        let length = &(chunk.len() as u32).to_le_bytes()[..3];
        [&[0], length, &[0], length, chunk].concat()
    };
    let block: Vec<u8> = shard.chunks(CHUNK_BYTES).flat_map(pack).collect();
    User::new(variables, move |request| {
        let url = format!("http://{}", request.header("host").unwrap());
        let reply = |body: serde_json::Value| Answer::new(200, body.to_string());
        match request.path.split('/').collect::<Vec<_>>()[1..] {
            ["api", .., "xet-read-token", _] => reply(json!({"accessToken": "t", "exp": u32::MAX, "casUrl": url})),
            ["v1", "reconstructions", _] if request.header("range").is_some_and(|it| !it.starts_with("bytes=0-")) => {
                Answer::new(416, "")
            }
            ["v1", "reconstructions", _] => {
                let range = json!({"start": 0, "end": shard.len().div_ceil(CHUNK_BYTES)});
                let url_range = json!({"start": 0, "end": block.len() - 1});
                reply(json!({
                    "offset_into_first_range": 0,
                    "terms": [{"hash": HASH, "unpacked_length": shard.len(), "range": range}],
                    "fetch_info": {HASH: [{"range": range, "url": url + "/block", "url_range": url_range}]},
                }))
            }
            ["block"] => store(Answer::new(206, &block[..])),
            ["org", .., LAST_SHARD] => hub(request).with("X-Xet-Hash", HASH),
            ["org", ..] => hub(request),
            _ => Answer::new(404, ""),
        }
    })
}

/// How often the shard was asked for by Xet, and by plain HTTP.
fn take_counts(user: &User) -> [usize; 2] {
    let requests = user.server.take_requests();
    ["/block", LAST_SHARD].map(|end| requests.iter().filter(|request| request.is("GET", end)).count())
}

#[test]
fn xet_is_used_unless_it_is_switched_off() {
    for (value, counts) in [("0", [1, 0]), ("1", [0, 1])] {
        let user = on_xet(&[("HF_HUB_DISABLE_XET", value)], |answer| answer);
        user.assert_fetches("org/tiny");
        assert_eq!(take_counts(&user), counts);
    }
}

#[test]
fn a_stalled_xet_transfer_gives_way_to_plain_http() {
    let user = on_xet(&[("HF_HUB_DOWNLOAD_TIMEOUT", "3")], |answer| Answer { stalls: true, ..answer.cut(100) });
    user.assert_fetches("org/tiny");
    assert!(matches!(take_counts(&user), [0 | 1, 1]));
}

#[test]
fn wrong_bytes_from_xet_are_refused() {
    let user = on_xet(&[], |mut answer| {
        answer.body[100_000] ^= 1;
        answer
    });
    user.assert_refuses("org/tiny", &[LAST_SHARD, "damaged", "SHA-256"]);
    user.server.mend();
    user.assert_fetches("org/tiny");
}
