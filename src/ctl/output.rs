//! All that is printed passes through here, so no text from a cluster can steer the terminal.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use comfy_table::{ColumnConstraint, Width, presets::NOTHING};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use super::args::Format;
use crate::api::{Object, text::printable};

/// `printable` for text of any length.
fn harmless(text: &str) -> String {
    text.chars().collect::<Vec<_>>().chunks(1000).map(|part| printable(&String::from_iter(part))).collect()
}

/// Prints a result, and returns false if standard output is closed. A closed pipe is no failure: it must neither cut a change to
/// several hosts short nor hide an exit code.
pub fn offer(text: &str) -> Result<bool> {
    let text = harmless(text);
    let mut stdout = std::io::stdout().lock();
    match writeln!(stdout, "{}", text.trim_end_matches('\n')).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print(text: impl AsRef<str>) -> Result<()> {
    offer(text.as_ref()).map(drop)
}

pub fn remark(text: impl AsRef<str>) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(std::io::stderr(), "{}", harmless(text.as_ref()));
}

pub fn warn(text: impl AsRef<str>) {
    remark(format!("warning: {}", text.as_ref()));
}

/// A value as YAML if that is asked for, and otherwise as JSON.
pub fn serialize(value: &impl Serialize, format: Format) -> Result<String> {
    let json = serde_json::to_string_pretty(value)?;
    if format == Format::Yaml {
        let yaml = serde_saphyr::to_string(value)?;
        // JSON is YAML too, and is the way out for text that only an escape can keep.
        if harmless(&yaml) == yaml {
            return Ok(yaml);
        }
    }
    let mut escaped = String::with_capacity(json.len());
    for (original, shown) in json.chars().zip(harmless(&json).chars()) {
        if original == shown {
            escaped.push(original);
        } else {
            escaped.push_str(&format!("\\u{:04x}", u32::from(original)));
        }
    }
    Ok(escaped)
}

/// Prints objects as kubectl does: one that was asked for alone as it is, and all else in a List.
pub fn print_objects(objects: &[impl Serialize], alone: bool, format: Format) -> Result<()> {
    if let ([object], true) = (objects, alone) {
        return print(serialize(object, format)?);
    }
    let mut list = List::new(format);
    for object in objects {
        print(list.push(object)?)?;
    }
    print(list.end())
}

/// The lines of a List in JSON or YAML, item by item, so that a long one need not be in memory.
pub struct List {
    format: Format,
    has_items: bool,
}

impl List {
    pub fn new(format: Format) -> Self {
        Self { format, has_items: false }
    }

    /// In JSON an item's closing brace comes with the next lines, which know whether a comma follows it.
    pub fn push(&mut self, object: &impl Serialize) -> Result<String> {
        let (text, is_first) = (serialize(object, self.format)?, !std::mem::replace(&mut self.has_items, true));
        if self.format == Format::Yaml {
            let head = if is_first { "apiVersion: v1\nitems:\n" } else { "" };
            return Ok(format!("{head}- {}", Vec::from_iter(text.lines()).join("\n  ")));
        }
        let before = if is_first { "{\n  \"apiVersion\": \"v1\",\n  \"items\": [" } else { "    }," };
        Ok(format!("{before}\n    {}", indented(text.strip_suffix('}').unwrap_or(&text), 4)))
    }

    pub fn end(self) -> &'static str {
        match (self.format, self.has_items) {
            (Format::Yaml, true) => "kind: List",
            (Format::Yaml, false) => "apiVersion: v1\nitems: []\nkind: List",
            (_, true) => "    }\n  ],\n  \"kind\": \"List\"\n}",
            (_, false) => "{\n  \"apiVersion\": \"v1\",\n  \"items\": [],\n  \"kind\": \"List\"\n}",
        }
    }
}

/// For `-o name`, as kubectl prints it.
pub fn kind_and_name<K: kube::Resource<DynamicType = ()>>(object: &K) -> String {
    format!("{}.{}/{}", K::kind(&()).to_lowercase(), K::group(&()), object.name())
}

/// Text whose further lines cannot pass for lines of ours.
pub fn indented(text: &str, columns: usize) -> String {
    text.trim_end().replace('\n', &format!("\n{:columns$}", ""))
}

pub fn seconds_since(time: Option<&Time>, now: Timestamp) -> i64 {
    time.map_or(0, |time| now.duration_since(time.0).as_secs().max(0))
}

pub fn age(time: Option<&Time>, now: Timestamp) -> String {
    match seconds_since(time, now) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Columns that remember their widths, so that rows which are printed later line up.
#[derive(Default)]
pub struct Columns {
    widths: Vec<u16>,
}

impl Columns {
    pub fn render(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        const GAP: u16 = 2;
        let cell = |text: String| if text.is_empty() { "-".into() } else { printable(&text).replace('\n', " ") };
        let mut table = comfy_table::Table::new();
        table.load_style(NOTHING).add_rows(rows.into_iter().map(|row| row.into_iter().map(cell)));
        let needed = table.column_max_content_widths();
        self.widths.resize(needed.len().max(self.widths.len()), 0);
        for ((column, width), needed) in table.column_iter_mut().zip(&mut self.widths).zip(needed) {
            *width = needed.max(*width);
            column.set_padding((0, GAP)).set_constraint(ColumnConstraint::Absolute(Width::Fixed(*width + GAP)));
        }
        table.trim_fmt()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn json_and_yaml_keep_every_character_and_print_none_that_steers() {
        let long = "x".repeat(9000);
        for text in ["a\u{1b}[2J", "\u{9b}\u{7f}\u{202e}", "tab\there", "two\nlines\n", "no", "1e3", "ü😀", &long] {
            let value = json!({"text": text});
            let [json, yaml] = [Format::Json, Format::Yaml].map(|format| serialize(&value, format).unwrap());
            assert_eq!((harmless(&json), harmless(&yaml)), (json.clone(), yaml.clone()));
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), value);
        }
    }

    #[test]
    fn later_rows_line_up_and_a_cell_is_one_line() {
        let row = |cells: [&str; 2]| cells.map(String::from).to_vec();
        let mut columns = Columns::default();
        assert_eq!(columns.render([row(["NAME", "OS"]), row(["node-1", ""])]), "NAME    OS\nnode-1  -");
        assert_eq!(columns.render([row(["a", "b\nc\u{1b}d"])]), "a       b c d");
    }

    #[test]
    fn a_list_that_is_written_item_by_item_is_the_whole_list() {
        let items = [json!({"a": {"b": [1]}}), json!({"text": "\u{1b}"}), json!({"text": "two\n\n lines\n\n"})];
        for count in 0..=items.len() {
            let [json, yaml] = [Format::Json, Format::Yaml].map(|format| {
                let mut list = List::new(format);
                let lines: Vec<_> = items[..count].iter().map(|item| list.push(item).unwrap() + "\n").collect();
                lines.concat() + list.end()
            });
            let whole = json!({"apiVersion": "v1", "items": items[..count], "kind": "List"});
            assert_eq!(json, serialize(&whole, Format::Json).unwrap());
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), whole, "{yaml}");
        }
    }

    #[test]
    fn ages_are_short_and_never_negative() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let ages = [-5, 119, 120, 7200, 172_800].map(|now| age(Some(&Time(at(0))), at(now)));
        assert_eq!(ages, ["0s", "119s", "2m", "2h", "2d"]);
    }
}
