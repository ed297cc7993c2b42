//! A bounded queue between the log and standard error, so that no call or request waits for
//! whatever reads it. When the queue is full, lines are dropped and counted.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use prometheus::IntCounter;

const QUEUED_LINES: usize = 4_096;
/// How long a process that ends waits for its last lines to be read.
const LAST_LINES_WAIT: Duration = Duration::from_secs(1);

enum Entry {
    Line(Vec<u8>),
    /// Dropped once all before it is written.
    Mark(#[expect(dead_code, reason = "its drop is the signal")] SyncSender<()>),
}

pub(super) struct LogQueue {
    entries: SyncSender<Entry>,
    dropped: IntCounter,
}

/// Writes the lines that are still queued, when it is dropped.
#[must_use]
pub(crate) struct Flush(pub(super) Arc<LogQueue>);

impl LogQueue {
    pub(super) fn start() -> anyhow::Result<Arc<Self>> {
        let dropped = prometheus::register_int_counter!(
            "fuseboard_log_lines_dropped_total",
            "Log lines that were dropped because standard error was not being read."
        )?;
        let (entries, queued) = sync_channel(QUEUED_LINES);
        let counter = dropped.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || drain(&queued, &counter))?;
        Ok(Arc::new(Self { entries, dropped }))
    }
}

fn drain(queued: &Receiver<Entry>, dropped: &IntCounter) {
    let mut reported = 0;
    while let Ok(first) = queued.recv() {
        for entry in std::iter::once(first).chain(queued.try_iter()) {
            if let Entry::Line(line) = entry
                && io::stderr().write_all(&line).is_err()
            {
                dropped.inc();
                // Nobody could read a line about this one.
                reported += 1;
            }
        }
        let lines = dropped.get() - reported;
        if lines > 0 {
            reported += lines;
            tracing::error!(lines, "log lines were dropped, since standard error was not read");
        }
    }
}

/// The log writes each line with one call.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.to_vec())).is_err() {
            self.dropped.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        let (mark, reached) = sync_channel(0);
        if self.0.entries.try_send(Entry::Mark(mark)).is_ok() {
            let _: Result<(), RecvTimeoutError> = reached.recv_timeout(LAST_LINES_WAIT);
        }
    }
}
