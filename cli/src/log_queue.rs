//! Log lines on their way to stderr, so that a server never waits for whoever reads its log.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

/// Lines beyond this many are dropped.
const MAX_WAITING: usize = 16_384;
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);

/// Each write is one line.
#[derive(Clone)]
pub struct LogQueue {
    lines: Sender<Vec<u8>>,
    waiting: Arc<AtomicUsize>,
}

impl LogQueue {
    pub fn start() -> Self {
        let (lines, to_write) = mpsc::channel::<Vec<u8>>();
        let queue = Self { lines, waiting: Arc::default() };
        let waiting = queue.waiting.clone();
        thread::spawn(move || {
            for line in to_write {
                let _ = io::stderr().write_all(&line);
                waiting.fetch_sub(1, Ordering::Relaxed);
            }
        });
        queue
    }

    /// Gives the waiting lines a moment to be written.
    pub fn finish(&self) {
        let deadline = Instant::now() + FINISH_TIMEOUT;
        while self.waiting.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.waiting.load(Ordering::Relaxed) < MAX_WAITING {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            let _ = self.lines.send(line.to_vec());
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
