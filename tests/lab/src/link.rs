//! The one link over which the mirror and the registry send, which can be made as slow as a branch site's.

use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};

const CHUNK: usize = 128 << 10;
/// A sender that wakes up late may catch up by this much.
const SLACK: Duration = Duration::from_millis(50);

struct Link {
    bits_per_second: Option<f64>,
    free_at: Option<Instant>,
    sent: u64,
}

fn link() -> MutexGuard<'static, Link> {
    static LINK: Mutex<Link> = Mutex::new(Link { bits_per_second: None, free_at: None, sent: 0 });
    LINK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For all hosts together.
pub fn limit(bits_per_second: Option<f64>) {
    link().bits_per_second = bits_per_second;
}

/// The bytes that it has carried under a limit.
pub fn sent() -> u64 {
    link().sent
}

pub(crate) fn send(content: Bytes) -> Response {
    let Some(bits_per_second) = link().bits_per_second else { return content.into_response() };
    let length = content.len();
    let chunks = (0..length).step_by(CHUNK).map(move |start| content.slice(start..length.min(start + CHUNK)));
    let paced = stream::iter(chunks).then(move |chunk| async move {
        let arrives = {
            let (mut link, earliest) = (link(), Instant::now() - SLACK);
            let leaves = link.free_at.unwrap_or(earliest).max(earliest);
            link.sent += chunk.len() as u64;
            *link.free_at.insert(leaves + Duration::from_secs_f64(chunk.len() as f64 * 8.0 / bits_per_second))
        };
        tokio::time::sleep_until(arrives.into()).await;
        Ok::<_, Infallible>(chunk)
    });
    ([(CONTENT_LENGTH, length)], Body::from_stream(paced)).into_response()
}
