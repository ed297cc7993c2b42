//! The parts of sentences that the server and the commands write for people.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

/// A time in whole seconds, rounded up: `4m 10s`.
pub fn seconds(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64)).to_string()
}

/// An [`attribution`] that names "an operator" if nobody is known.
pub fn by(who: &str, message: &str) -> String {
    attribution(if who.is_empty() { "an operator" } else { who }, message)
}

/// A number with its noun: `1 policy`, `3 policies`.
pub fn count(number: impl TryInto<u8> + Display + Copy, one: &str, many: &str) -> String {
    format!("{number} {}", if matches!(number.try_into(), Ok(1)) { one } else { many })
}

/// A protobuf enum's value without its one-word prefix: `PHASE_ROLLED_BACK` is `rolled_back`.
pub fn enum_value(wire_name: &str) -> String {
    wire_name.split_once('_').map_or(wire_name, |(_, value)| value).to_lowercase()
}

/// A duration from the wire, unless it is absent or negative.
pub fn std_duration(duration: Option<prost_types::Duration>) -> Option<Duration> {
    fuseboard_proto::convert::from_duration(duration?)
}

/// A timestamp from the wire, unless it is absent or outside the years that RFC 3339 can write.
pub fn system_time(timestamp: Option<prost_types::Timestamp>) -> Option<SystemTime> {
    const YEAR_10000: i64 = 253_402_300_800;
    timestamp.filter(|at| (0..YEAR_10000 - 3).contains(&at.seconds))?.try_into().ok()
}

/// RFC 3339 in UTC, to the millisecond.
pub fn timestamp(at: SystemTime) -> String {
    humantime::format_rfc3339_millis(at).to_string()
}

/// A duration as one word with at most two units, for people: `1.2ms`, `4.1s`, `2h5m`.
pub fn brief(duration: Duration) -> String {
    let tenths = |value: f64| (value * 10.0).round() / 10.0;
    let pair = |large: u64, large_unit: char, small: u64, small_unit: char| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    let seconds = duration.as_secs_f64();
    match seconds.round() as u64 {
        _ if duration.is_zero() => "0s".to_owned(),
        _ if seconds < 0.01 => format!("{}ms", tenths(seconds * 1e3)),
        _ if seconds < 1.0 => format!("{}ms", duration.as_millis()),
        0..10 => format!("{}s", tenths(seconds)),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3_600 => pair(whole / 60, 'm', whole % 60, 's'),
        whole @ 3_600..86_400 => pair(whole / 3_600, 'h', whole % 3_600 / 60, 'm'),
        whole => pair(whole / 86_400, 'd', whole % 86_400 / 3_600, 'h'),
    }
}

/// A percentage that is 0% or 100% only when it is exactly that.
pub fn percent(part: u64, whole: u64) -> Option<String> {
    let share = 100.0 * part as f64 / whole as f64;
    (whole > 0).then(|| match share {
        _ if part > 0 && share < 1.0 => "<1%".to_owned(),
        _ if part < whole && share > 99.0 => ">99%".to_owned(),
        _ => format!("{share:.0}%"),
    })
}

/// Calls a second, with a decimal place below 10.
pub fn rate(rate: f64) -> String {
    if rate == 0.0 || rate >= 10.0 { format!("{rate:.0}") } else { format!("{rate:.1}") }
}

/// Who made a change and why, to end a sentence with: ` by ana: failover`.
pub fn attribution(who: &str, message: &str) -> String {
    let part = |lead: &str, text: &str| match text {
        "" => String::new(),
        _ => format!("{lead}{text}"),
    };
    part(" by ", who) + &part(": ", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_duration_is_one_word() {
        let brief = |micros| brief(Duration::from_micros(micros));
        assert_eq!([brief(0), brief(1_240), brief(250_000)], ["0s", "1.2ms", "250ms"]);
        assert_eq!(
            [brief(4_140_000), brief(59_700_000), brief(599_999_000)],
            ["4.1s", "1m", "10m"]
        );
        assert_eq!([brief(7_500_000_000), brief(90_000_000_000)], ["2h5m", "1d1h"]);
    }

    #[test]
    fn a_few_failures_are_not_rounded_away() {
        let shares = [0, 1, 500, 999, 1000].map(|part| percent(part, 1000).unwrap());
        assert_eq!(shares, ["0%", "<1%", "50%", ">99%", "100%"]);
        assert_eq!(percent(0, 0), None);
    }
}
