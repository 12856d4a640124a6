//! `warpline-server`. [`crate::http`] has what it serves.

use std::io;
use std::time::Duration;

use warpline_engine::Engine;
use warpline_server::{Error, Options, Server};

const _: () = {
    literal! { Options {
        host: String, port: u16, model_name: String, api_key: Option<String>, allowed_origins: Vec<String>,
        read_timeout: Duration, stream_keep_alive: Duration, drain_timeout: Duration,
    } }
    variants! { Error {
        Listen { host: String, port: u16, cause: io::Error }, System(cause: io::Error), Engine(why: String),
    } }

    implements!([Clone + Send + Sync] for Options);
    implements!([Send + Sync] for Server);
    implements!([std::error::Error + From<io::Error> + Send + Sync] for Error);

    let _: fn(Options) -> Result<Server, Error> = Server::listen;
    let _: fn(Server, Engine) -> Result<(), Error> = Server::serve;
    let _: fn() = warpline_server::raise_open_file_limit;
    let _ = |server: &Server, owned: String| -> Option<String> { server.load(move || owned) };
};
