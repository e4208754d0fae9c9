//! Runs work on a directory that may be a share whose server is gone, where any call can hang for ever.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::{Semaphore, oneshot};

/// A thread that hangs cannot be ended, so their number is bounded.
static THREADS: Semaphore = Semaphore::const_new(4);

/// Runs `work` on a thread of its own. Dropping the future, or the timeout, ends it at its next await.
pub async fn detached<T: Send + 'static>(
    timeout: Duration,
    work: impl AsyncFnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let permit = THREADS.try_acquire().context("earlier attempts still hang. Check the directory's mount")?;
    let (mut sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _permit = permit;
        let until_abandoned = async {
            tokio::select! {
                result = work() => result,
                () = sender.closed() => Err(anyhow!("abandoned")),
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let result = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(until_abandoned));
        // Nobody may be waiting any more.
        let _ = sender.send(result);
    })?;
    let overdue = |_| anyhow!("it did not finish within {}", humantime::format_duration(timeout));
    tokio::time::timeout(timeout, receiver).await.map_err(overdue)??
}
