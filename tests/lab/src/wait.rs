//! Waiting on conditions.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

/// Far longer than anything should take, because the machine may be very busy.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(180);

/// Whether the lab itself runs under software emulation, as `BYOH_LAB_EMULATED` says. Every deadline is then longer.
pub(crate) static IS_EMULATED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("BYOH_LAB_EMULATED").is_some());

pub(crate) fn stretched(limit: Duration) -> Duration {
    if *IS_EMULATED { 5 * limit } else { limit }
}

/// Calls `check` until it succeeds, and returns its value. After three minutes it fails with the last error.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    eventually_within(TIMEOUT, what, check).await
}

/// [`eventually`] with a deadline of one's own.
pub async fn eventually_within<T>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let (start, limit) = (Instant::now(), stretched(limit));
    let mut last = anyhow!("the first look never returned");
    while let Some(left) = limit.checked_sub(start.elapsed()) {
        match tokio::time::timeout(left, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        // What is quick is seen quickly, and what is slow is not slowed further by being watched.
        let longest = stretched(Duration::from_millis(500));
        tokio::time::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), longest)).await;
    }
    Err(anyhow!("waited {limit:?} in vain for: {what}\nlast seen: {last:#}"))
}
