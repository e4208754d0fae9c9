//! Obeying an API server that asks for a pause.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, header::RETRY_AFTER};
use kube::Client;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Less than the usual time after which a silent host is called offline.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// After a response with `Retry-After`, each request of this client waits for that time, and for up to half as long
/// again, so that those who were turned away together do not return together.
pub fn obeying_retry_after(client: Client) -> Client {
    let (namespace, not_before) = (client.default_namespace().to_owned(), Arc::new(Mutex::new(Instant::now())));
    let send = move |request| {
        let (client, not_before) = (client.clone(), not_before.clone());
        async move {
            let pause_ends = *not_before.lock();
            if pause_ends > Instant::now() {
                sleep_until(pause_ends).await;
            }
            let response = client.send(request).await?;
            if let Some(pause) = pause(response.headers(), fastrand::f64()) {
                *not_before.lock() = Instant::now() + pause;
            }
            Ok::<_, kube::Error>(response)
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

fn pause(headers: &HeaderMap, jitter: f64) -> Option<Duration> {
    let seconds: u32 = headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.into()).mul_f64(1.0 + jitter / 2.0).min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use kube::client::Body;

    use super::*;

    #[test]
    fn a_pause_is_what_the_server_asks_for_within_bounds() {
        for (header, jitter, seconds) in [
            ("4", 0.0, Some(4)),
            ("4", 1.0, Some(6)),
            ("4294967295", 1.0, Some(60)),
            ("-1", 0.0, None),
            ("Fri, 31 Dec 1999 23:59:59 GMT", 0.0, None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, header.parse().unwrap())]);
            assert_eq!(pause(&headers, jitter), seconds.map(Duration::from_secs), "{header}");
        }
    }

    #[tokio::test]
    async fn the_next_request_waits() {
        let arrivals = Arc::new(Mutex::new(Vec::new()));
        let seen = arrivals.clone();
        let busy = tower::service_fn(move |_| {
            seen.lock().push(Instant::now());
            std::future::ready(http::Response::builder().status(429).header(RETRY_AFTER, 1).body(Body::empty()))
        });
        let client = obeying_retry_after(Client::new(busy, "default"));
        for _ in 0..2 {
            assert!(matches!(client.apiserver_version().await, Err(kube::Error::Api(status)) if status.code == 429));
        }
        let arrivals = arrivals.lock();
        assert!(arrivals[1] - arrivals[0] >= Duration::from_secs(1));
    }
}
