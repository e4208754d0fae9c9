//! Serving metrics.

use std::{fmt, sync::Arc};

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text::encode},
    metrics::{MetricType, info::Info},
    registry::Registry,
};

/// Values are constants, so that nothing from a host or a user can add a series.
pub type Labels = Vec<(&'static str, &'static str)>;

pub fn new_registry() -> Registry {
    let mut registry = Registry::with_prefix("byoh");
    registry.register("build", "The running release", Info::new([("version", crate::api::VERSION)]));
    registry
}

/// Adds a gauge whose series `read` gives at each scrape. What is not known has no series, rather than a zero.
pub fn register_reading<Series: IntoIterator<Item = (Labels, i64)>>(
    registry: &mut Registry,
    name: &'static str,
    help: &'static str,
    read: impl Fn() -> Series + Send + Sync + 'static,
) {
    let read = Box::new(move || read().into_iter().collect());
    registry.register_collector(Box::new(Reading { name, help, read }));
}

struct Reading {
    name: &'static str,
    help: &'static str,
    read: Box<dyn Fn() -> Vec<(Labels, i64)> + Send + Sync>,
}

impl fmt::Debug for Reading {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

impl Collector for Reading {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = encoder.encode_descriptor(self.name, self.help, None, MetricType::Gauge)?;
        (self.read)().iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => gauge.encode_gauge(value),
            false => gauge.encode_family(labels)?.encode_gauge(value),
        })
    }
}

pub fn metrics_routes(registry: Registry) -> Router {
    let registry = Arc::new(registry);
    let metrics = move || async move {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    };
    Router::new().route("/metrics", get(metrics))
}
