//! The webhooks' metrics, which every replica serves.

use std::{sync::Arc, time::Duration};

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};

use super::tls::ReloadingCertificate;
use crate::daemon::{Labels, register_reading};

/// Up to the time after which the API server gives up.
const BUCKETS: [f64; 12] = [0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 5.0, 10.0];

#[derive(Clone, Copy)]
pub enum Outcome {
    Allowed,
    Denied,
    Malformed,
}

pub struct Metrics {
    requests: Family<Labels, Counter>,
    durations: Family<Labels, Histogram>,
}

/// One webhook's series, which a request need not look up.
pub struct WebhookSeries {
    requests: [Counter; 3],
    duration: Histogram,
}

impl Metrics {
    pub fn register(registry: &mut Registry, certificate: Arc<ReloadingCertificate>) -> Self {
        let metrics =
            Self { requests: Family::default(), durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)) };
        let registry = registry.sub_registry_with_prefix("webhook");
        registry.register("requests", "Admission requests, by webhook and result", metrics.requests.clone());
        registry.register("duration_seconds", "From a request's headers to its answer", metrics.durations.clone());
        let expiry = move || {
            let served = certificate.current();
            let (_, certificate) = x509_parser::parse_x509_certificate(served.cert.first()?).ok()?;
            Some((Labels::new(), certificate.validity().not_after.timestamp()))
        };
        register_reading(registry, "certificate_expiry_timestamp_seconds", "When the served certificate ends.", expiry);
        metrics
    }

    pub fn of(&self, webhook: &'static str) -> WebhookSeries {
        let requests = |result| self.requests.get_or_create_owned(&vec![("webhook", webhook), ("result", result)]);
        let duration = self.durations.get_or_create_owned(&vec![("webhook", webhook)]);
        WebhookSeries { requests: ["allowed", "denied", "malformed"].map(requests), duration }
    }
}

impl WebhookSeries {
    pub fn answered(&self, outcome: Outcome, took: Duration) {
        self.requests[outcome as usize].inc();
        self.duration.observe(took.as_secs_f64());
    }
}
