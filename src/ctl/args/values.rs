//! Checks of the values that arguments take.

use crate::api::{names, preflight::Minor, text::printable, version::KubernetesVersion};

pub fn minor_or_whole_version(text: &str) -> Result<String, &'static str> {
    text.parse::<Minor>().map(|_| format!("v{}", text.trim().trim_start_matches(['v', 'V'])))
}

pub fn whole_version(text: &str) -> Result<String, String> {
    text.parse::<KubernetesVersion>()?;
    Ok(minor_or_whole_version(text)?)
}

pub fn reason(text: &str) -> Result<String, &'static str> {
    let line = printable(text).split_whitespace().collect::<Vec<_>>().join(" ");
    (line.chars().count() <= 200).then_some(line).ok_or("a reason is up to 200 characters")
}

/// So that what `-o name` prints can be given back.
pub fn without_kind<'a>(kind: &str, text: &'a str) -> &'a str {
    text.split_once('/').filter(|(start, _)| start.split('.').next() == Some(kind)).map_or(text, |(_, name)| name)
}

pub fn host_name(text: &str) -> Result<String, &'static str> {
    object_name(without_kind("byohost", &text.to_ascii_lowercase()))
}

/// An unset shell variable must not choose the whole fleet.
pub fn narrowing_selector(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.into()).ok_or("an empty selector would choose every host")
}

pub fn host_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
    names::check_token_label(key.trim(), value.trim()).map(|()| (key.trim().into(), value.trim().into()))
}

pub fn fingerprint(text: &str) -> Result<String, &'static str> {
    let is_digest = (16..=64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    is_digest.then(|| text.to_ascii_lowercase()).ok_or("a fingerprint is 16 to 64 hexadecimal digits")
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    names::is_dns_label(text).then(|| text.into()).ok_or("a namespace is up to 63 small letters, digits and '-'")
}

pub fn object_name(text: &str) -> Result<String, &'static str> {
    names::is_object_name(text).then(|| text.into()).ok_or("a name is up to 253 small letters, digits, '-' and '.'")
}

pub fn lifetime(text: &str) -> Result<i32, String> {
    let seconds = humantime::parse_duration(text).map_err(|error| error.to_string())?.as_secs();
    i32::try_from(seconds).ok().filter(|seconds| *seconds > 0).ok_or("a token lasts from 1s to 68 years".into())
}
