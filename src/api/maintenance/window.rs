//! The time of the week in which a ByoMaintenance may start on a host.

use jiff::{
    Timestamp, ToSpan,
    civil::{Date, Time},
    tz::TimeZone,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::unset;

pub const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// When work on a host may start. Work that has started is finished, but a drain is given up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens, such as Saturday. By default every day.
    #[serde(default, skip_serializing_if = "unset")]
    #[schemars(extend("items" = {"type": "string", "enum": DAYS}))]
    pub days: Vec<String>,
    /// When it opens, such as "22:00".
    pub start: String,
    /// When it closes. A time that is not after start is on the next day.
    pub end: String,
    /// A name from the time zone database, such as Europe/Berlin. By default UTC.
    #[serde(default, skip_serializing_if = "unset")]
    pub time_zone: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WindowState {
    OpenUntil(Timestamp),
    ClosedUntil(Timestamp),
}

impl Window {
    /// `Err` names the field that is wrong.
    pub fn state(&self, now: Timestamp) -> Result<WindowState, String> {
        let zone = match self.time_zone.as_str() {
            "" => TimeZone::UTC,
            name => TimeZone::get(name)
                .map_err(|_| format!("window.timeZone {name:?} is no time zone; write one such as Europe/Berlin"))?,
        };
        let time = |field: &str, text: &str| {
            Time::strptime("%H:%M", text.trim()).map_err(|_| format!("window.{field} must be a time such as \"22:00\""))
        };
        let (start, end) = (time("start", &self.start)?, time("end", &self.end)?);
        let at = |date: Date, time| zone.to_timestamp(date.to_datetime(time)).ok();
        let is_chosen = |date: &Date| {
            let day = DAYS[usize::from(date.weekday().to_monday_zero_offset().unsigned_abs())];
            self.days.is_empty() || self.days.iter().any(|chosen| chosen == day)
        };
        let opening =
            |date: Date| Some((at(date, start)?, at(if end > start { date } else { date.tomorrow().ok()? }, end)?));
        // The change to summer time can swallow a whole window, so the next may be two weeks away.
        let dates = zone.to_datetime(now).date().saturating_sub(1.day()).series(1.day()).take(16);
        match dates.filter(is_chosen).filter_map(opening).find(|(opens, closes)| opens < closes && now < *closes) {
            Some((opens, closes)) if opens <= now => Ok(WindowState::OpenUntil(closes)),
            Some((opens, _)) => Ok(WindowState::ClosedUntil(opens)),
            None => Err(format!("window.days must be among {}", DAYS.join(", "))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_its_time_zone() {
        // 28 March 2026 is a Saturday. Berlin's clocks skip from 2 to 3 in the night after it.
        for (days, start, end, zone, now, expected) in [
            ("", "02:00", "05:00", "", "03-27T02:00", "OpenUntil(2026-03-27T05:00"),
            ("", "02:00", "05:00", "", "03-27T05:00", "ClosedUntil(2026-03-28T02:00"),
            ("", "2:00", "5:00", "Europe/Berlin", "03-27T00:59", "ClosedUntil(2026-03-27T01:00"),
            ("Saturday", "22:00", "04:00", "Europe/Berlin", "03-29T01:30", "OpenUntil(2026-03-29T02:00"),
            ("Saturday", "22:00", "04:00", "Europe/Berlin", "03-29T21:30", "ClosedUntil(2026-04-04T20:00"),
            ("Sunday", "02:00", "03:00", "Europe/Berlin", "03-23T12:00", "ClosedUntil(2026-04-05T00:00"),
            ("Saturday", "00:00", "00:00", "Pacific/Auckland", "03-27T12:00", "OpenUntil(2026-03-28T11:00"),
            ("", "02:00", "05:00", "Berlin", "03-27T02:00", "is no time zone"),
            ("", "2am", "05:00", "", "03-27T02:00", "window.start must be"),
            ("Sat", "02:00", "05:00", "", "03-27T02:00", "window.days must be"),
        ] {
            let days = days.split_whitespace().map(String::from).collect();
            let window = Window { days, start: start.into(), end: end.into(), time_zone: zone.into() };
            let state = format!("{:?}", window.state(format!("2026-{now}Z").parse().unwrap()));
            assert!(state.contains(expected), "{state} for {window:?} at {now}");
        }
    }
}
