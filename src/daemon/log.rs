//! The log on standard error: text, or JSON with the keys that Cluster API's controllers use.

use std::{
    fmt,
    io::{IsTerminal, Write},
    sync::OnceLock,
};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    EnvFilter,
    filter::filter_fn,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use super::flags::{LogFlags, LogFormat};

/// klog's level for debug messages.
const DEBUG: u8 = 4;

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub fn start_logging(flags: &LogFlags) {
    let ours = if flags.verbosity >= DEBUG { "debug" } else { "info" };
    // kube logs each failed request, which we report ourselves with its context.
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(format!("warn,kube=off,byoh={ours}")));
    // Whatever RUST_LOG says: this module logs the whole of an answer that it cannot decode, which may be a Secret.
    let log = tracing_subscriber::registry().with(filter).with(filter_fn(|it| it.target() != "kube_client::client"));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    match FORMAT.get_or_init(|| flags.logging_format) {
        LogFormat::Text => log.with(lines.with_target(false).with_ansi(std::io::stderr().is_terminal())).init(),
        LogFormat::Json => {
            log.with(lines.event_format(Json)).init();
            std::panic::set_hook(Box::new(|panic| last_words(&panic.to_string())));
        }
    }
}

/// Says why the binary or a task ends, whatever the filter lets through.
pub fn last_words(message: &str) {
    let _ = match FORMAT.get() {
        Some(LogFormat::Json) => {
            let line = Line { msg: message.into(), ..Line::new(Level::ERROR) };
            writeln!(std::io::stderr(), "{line}")
        }
        Some(LogFormat::Text) | None => writeln!(std::io::stderr(), "{message}"),
    };
}

#[derive(Serialize)]
struct Line {
    /// Milliseconds since 1970.
    ts: f64,
    level: &'static str,
    /// As in Kubernetes, an error has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    v: Option<u8>,
    msg: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl Line {
    fn new(level: Level) -> Self {
        let (level, v) = match level {
            Level::ERROR => ("error", None),
            Level::WARN => ("warn", Some(0)),
            Level::INFO => ("info", Some(0)),
            Level::DEBUG => ("debug", Some(DEBUG)),
            Level::TRACE => ("trace", Some(DEBUG + 1)),
        };
        let ts = Timestamp::now().as_microsecond() as f64 / 1000.0;
        Self { ts, level, v, msg: String::new(), fields: Map::new() }
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        let (key, value) = match (field.name(), value.into()) {
            ("message", Value::String(message)) => return self.msg = message,
            ("error", value) => ("err".into(), value),
            (taken @ ("ts" | "level" | "v" | "msg"), value) => (format!("_{taken}"), value),
            (name, value) => (name.into(), value),
        };
        self.fields.insert(key, value);
    }
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}

struct Json;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Json {
    fn format_event(&self, _: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        let mut line = Line::new(*event.metadata().level());
        event.record(&mut line);
        writeln!(writer, "{line}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_is_one_object_on_one_line() {
        let (file, message) = (tempfile::NamedTempFile::new().unwrap(), "a \"b\"\n{\"level\":\"info\"}\u{1b}[2J ü");
        let log = tracing_subscriber::fmt().event_format(Json).with_writer(file.reopen().unwrap()).finish();
        tracing::subscriber::with_default(log, || {
            tracing::warn!(name = "n", count = 2, level = true, error = %"gone", absent = None::<&str>, "{message}");
            tracing::error!("bad");
        });
        let text = std::fs::read_to_string(file.path()).unwrap();
        let mut lines: Vec<Map<_, _>> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        for line in &mut lines {
            let age = Timestamp::now().as_millisecond() as f64 - line.remove("ts").unwrap().as_f64().unwrap();
            assert!(age.abs() < 600_000.0, "{text}");
        }
        let warning =
            json!({"level": "warn", "v": 0, "msg": message, "name": "n", "count": 2, "_level": true, "err": "gone"});
        assert_eq!(json!(lines), json!([warning, {"level": "error", "msg": "bad"}]));
    }
}
