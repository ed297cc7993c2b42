//! Values as Spring and Hystrix spell them. A failure says what was expected.

use std::time::Duration;

type Parsed<T> = Result<T, String>;

const SECOND: u128 = 1_000_000_000;

pub(super) fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("`true` or `false`".to_owned()),
    }
}

/// A Java `int` of at least `least`.
pub(super) fn integer(min: u32) -> impl Fn(&str) -> Parsed<u32> {
    move |text| {
        let number = text.parse::<i32>().ok().and_then(|number| u32::try_from(number).ok());
        let wanted = || format!("a whole number from {min} to {}", i32::MAX);
        number.filter(|&number| number >= min).ok_or_else(wanted)
    }
}

pub(super) fn percent(text: &str) -> Parsed<f64> {
    number(text, "a number from 1 to 100", |rate| (1.0..=100.0).contains(&rate))
}

pub(super) fn multiplier(text: &str) -> Parsed<f64> {
    number(text, "a number above 0", |factor| factor > 0.0 && factor.is_finite())
}

pub(super) fn fraction(text: &str) -> Parsed<f64> {
    number(text, "a number from 0 to below 1", |factor| (0.0..1.0).contains(&factor))
}

fn number(text: &str, wanted: &str, allowed: impl Fn(f64) -> bool) -> Parsed<f64> {
    text.parse().ok().filter(|&number| allowed(number)).ok_or_else(|| wanted.to_owned())
}

/// The constant of a Java enum. Only letters and digits are compared, in any case.
pub(super) fn one_of(names: &'static [&'static str]) -> impl Fn(&str) -> Parsed<&'static str> {
    let bare = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    move |text| {
        let found = names.iter().find(|name| bare(name) == bare(text));
        found.copied().ok_or_else(|| names.join(" or "))
    }
}

/// A Spring duration of at least `least`.
pub(super) fn duration(min: Duration) -> impl Fn(&str) -> Parsed<Duration> {
    move |text| {
        let text = text.strip_prefix('+').unwrap_or(text).to_ascii_lowercase();
        let nanos = text.strip_prefix('p').map_or_else(|| with_unit(&text), iso_8601);
        match nanos.map(|nanos| Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))) {
            Some(time) if time >= min => Ok(time),
            Some(_) => Err(format!("at least {}", humantime::format_duration(min))),
            None => Err("a duration as Spring takes it, such as 1500ms, 2s or PT1.5S".to_owned()),
        }
    }
}

fn with_unit(text: &str) -> Option<u128> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        "ns" => 1,
        "us" => 1_000,
        "ms" | "" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3_600 * SECOND,
        "d" => 86_400 * SECOND,
        _ => return None,
    };
    Some(u128::from(digits.parse::<u64>().ok()?) * unit)
}

/// What follows the `p` of `p1dt2h3m4.5s`. As in Java, only seconds may have a fraction.
fn iso_8601(text: &str) -> Option<u128> {
    let (days, mut time) = text.split_once('t').unwrap_or((text, ""));
    if text.is_empty() || text.ends_with('t') || !(days.is_empty() || days.ends_with('d')) {
        return None;
    }
    let mut nanos = if days.is_empty() { 0 } else { with_unit(days)? };
    for unit in ['h', 'm'] {
        if let Some((count, rest)) = time.split_once(unit) {
            nanos += with_unit(&format!("{}{unit}", count.parse::<u64>().ok()?))?;
            time = rest;
        }
    }
    if !time.is_empty() {
        let seconds = time.strip_suffix('s')?;
        let (whole, part) = seconds.split_once(['.', ',']).unwrap_or((seconds, ""));
        let part = (part.len() <= 9).then(|| format!("{part:0<9}"))?;
        nanos += u128::from(whole.parse::<u64>().ok()?) * SECOND;
        nanos += u128::from(part.parse::<u64>().ok()?);
    }
    Some(nanos)
}
