//! The listening socket and its connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The system lowers this to its own limit (`net.core.somaxconn`).
const BACKLOG: u32 = 8192;
const MAX_HEAD_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_secs(5);
/// The system ends a connection whose peer takes none of our data for so long.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT: Duration = Duration::from_secs(120);
const HANG_UP_POLL: Duration = Duration::from_millis(500);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    raise_open_file_limit();
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves connections until `stop`, then closes the port and waits for the requests that are under way.
pub(crate) async fn serve(listener: TcpListener, router: Router, read_timeout: Duration, stop: impl Future) {
    // Each connection hears through this that it should end, and lets go of it once it has.
    let closing = watch::Sender::new(());
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(converse(stream, router.clone(), read_timeout, closing.subscribe()));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}; if files ran out, raise `ulimit -n`");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    tokio::select! {
        _ = accept => {}
        _ = stop => {}
    }
    drop(listener);
    closing.send_replace(());
    closing.closed().await;
}

async fn converse(mut stream: TcpStream, router: Router, read_timeout: Duration, mut closing: watch::Receiver<()>) {
    // A token must not wait for the one before it to be acknowledged.
    let _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(UNREAD_TIMEOUT));
    let (socket, routes, has_begun) = (stream.as_raw_fd(), TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_begun.store(true, Ordering::Relaxed);
        routes.call(request)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(read_timeout)
        .max_header_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(&mut stream), service);
    let outcome = {
        let mut connection = pin!(connection);
        let drained = async {
            tokio::select! {
                biased;
                outcome = connection.as_mut() => return outcome,
                _ = closing.changed() => connection.as_mut().graceful_shutdown(),
            }
            // hyper would wait for the rest of a first head, though not of a later one.
            if has_begun.load(Ordering::Relaxed) { connection.await } else { Ok(()) }
        };
        tokio::select! {
            biased;
            outcome = drained => outcome,
            () = hung_up(socket) => Ok(()),
        }
    };
    drop(closing);
    if !outcome.is_err_and(|error| error.is_timeout()) {
        // Closing on unread input resets the connection, and a client that is still sending would lose our refusal.
        let _ = stream.shutdown().await;
        let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    }
}

/// Ends once the peer has closed its side. hyper does not look while it holds bytes that came after a request.
async fn hung_up(socket: RawFd) {
    #[cfg(target_os = "linux")]
    let events = libc::POLLRDHUP;
    #[cfg(not(target_os = "linux"))]
    let events = libc::POLLHUP;
    loop {
        sleep(HANG_UP_POLL).await;
        let mut watched = libc::pollfd { fd: socket, events, revents: 0 };
        // SAFETY: the call touches only `watched`, which outlives it, and does not wait.
        if unsafe { libc::poll(&mut watched, 1, 0) } > 0 {
            return;
        }
    }
}

/// Every stream is an open file, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls touch only `limit`, which outlives them.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 20));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
