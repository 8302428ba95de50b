//! Integer quantities, and how people write them.
//!
//! In TOML, YAML and JSON a quantity is a number or a text such as `"500m"`. Binary formats hold the integer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::limits::MAX_SPAN;

/// Thousandths: of a CPU, of a GPU, or of a weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Milli(pub i64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub i64);

/// A length of time, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub i64);

/// Microseconds since the driver's origin: 1970 for the server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub i64);

impl Milli {
    pub const ONE: Self = Self(1000);

    pub const fn whole(count: i64) -> Self {
        Self(count * 1000)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl Span {
    pub const ZERO: Self = Self(0);

    pub const fn from_millis(millis: i64) -> Self {
        Self(millis * 1000)
    }

    pub const fn from_secs(seconds: i64) -> Self {
        Self(seconds * 1_000_000)
    }

    pub fn from_secs_f64(seconds: f64) -> Self {
        Self((seconds * 1e6).round() as i64)
    }

    pub fn times(self, factor: f64) -> Self {
        Self((self.0 as f64 * factor).round() as i64)
    }

    /// For showing a guess: to a second, or to a tenth if it is short.
    pub fn rounded(self) -> Self {
        let step = if self < Self::from_secs(10) { Self::from_millis(100) } else { Self::from_secs(1) };
        Self(self.0.saturating_add(step.0 / 2) / step.0 * step.0)
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / 1e6
    }
}

impl Time {
    pub const NEVER: Self = Self(i64::MAX);
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.as_micros().try_into().unwrap_or(i64::MAX))
    }
}

/// A negative span is no time at all.
impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Duration::from_micros(span.0.try_into().unwrap_or(0))
    }
}

impl Add<Span> for Time {
    type Output = Time;
    fn add(self, span: Span) -> Time {
        Time(self.0.saturating_add(span.0))
    }
}

impl Sub<Span> for Time {
    type Output = Time;
    fn sub(self, span: Span) -> Time {
        Time(self.0.saturating_sub(span.0))
    }
}

impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Time) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl Sub for Span {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Span {
    type Output = Span;
    fn add(self, other: Span) -> Span {
        Span(self.0.saturating_add(other.0))
    }
}

fn unsigned(text: &str) -> Result<&str, String> {
    let text = text.trim();
    if text.starts_with('-') { Err(format!("{text} is negative")) } else { Ok(text) }
}

/// Reads a decimal number as a count of 10^-`places`, exactly. `None` if it is not a decimal number at all.
pub(crate) fn scaled_decimal(text: &str, places: usize) -> Option<Result<i64, &'static str>> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if whole.len() + fraction.len() == 0 || !whole.bytes().chain(fraction.bytes()).all(|b| b.is_ascii_digit())
    {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    if fraction.len() > places {
        return Some(Err("too fine"));
    }
    Some(format!("0{whole}{fraction:0<places$}").parse().map_err(|_| "too large"))
}

impl FromStr for Milli {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = unsigned(text)?;
        let (digits, places) = text.strip_suffix('m').map_or((text, 3), |digits| (digits, 0));
        match scaled_decimal(digits, places) {
            Some(Ok(milli)) => Ok(Self(milli)),
            Some(Err(fault)) => Err(format!("{text} is {fault}; amounts are counted in thousandths")),
            None => Err(format!("{text:?} is not an amount; write a number such as 2 or 0.5, or \"500m\"")),
        }
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = unsigned(text)?;
        let size = bytesize::ByteSize::from_str(text).map_err(|_| {
            format!("{text:?} is not a size; write bytes, or a size such as \"512Mi\" or \"2G\"")
        })?;
        size.0.try_into().map(Self).map_err(|_| format!("{text} is too large"))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = unsigned(text)?;
        let span = match text.parse::<f64>() {
            Ok(seconds) if seconds.is_finite() => Some(Self::from_secs_f64(seconds)),
            _ => text
                .parse::<jiff::Span>()
                .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()))
                .ok()
                .and_then(|duration| Duration::try_from(duration).ok())
                .map(Self::from),
        };
        match span {
            Some(span) if span > MAX_SPAN => Err(format!("{text} is longer than the limit of {MAX_SPAN}")),
            Some(span) => Ok(span),
            None => {
                Err(format!("{text:?} is not a duration; write seconds, or \"100ms\", \"1h30m\" or \"2d\""))
            }
        }
    }
}

impl fmt::Display for Milli {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

/// Rounded for reading, in the units that files use.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.unsigned_abs().checked_ilog(1024).unwrap_or(0);
        let tenths = (self.0 as f64 / 1024f64.powi(power as i32) * 10.0).round();
        write!(
            f,
            "{}{}",
            tenths / 10.0,
            [if self.0 == 0 { "" } else { "B" }, "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize]
        )
    }
}

/// Rounded for reading, in the units that files use.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = self.0.max(0);
        let seconds = micros / 1_000_000;
        let ((large, large_unit), (small, small_unit)) = match seconds {
            0 if micros < 10_000 => return write!(f, "{}ms", (micros / 10) as f64 / 100.0),
            0 => return write!(f, "{}ms", micros / 1000),
            1..60 => return write!(f, "{}s", (micros / 100_000) as f64 / 10.0),
            60..3600 => ((seconds / 60, "m"), (seconds % 60, "s")),
            3600..86_400 => ((seconds / 3600, "h"), (seconds % 3600 / 60, "m")),
            _ => ((seconds / 86_400, "d"), (seconds % 86_400 / 3600, "h")),
        };
        write!(f, "{large}{large_unit}")?;
        if small > 0 { write!(f, "{small}{small_unit}") } else { Ok(()) }
    }
}

/// Sends numbers through the text parser too, so that `0.1` and `"0.1"` mean exactly the same.
pub(crate) struct NumberOrText<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for NumberOrText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! quantity_serde {
    ($($name:ident: $expected:literal, $exact_suffix:literal;)*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(&format_args!("{}{}", self.0, $exact_suffix))
                } else {
                    serializer.serialize_i64(self.0)
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    deserializer.deserialize_any(NumberOrText($expected, PhantomData))
                } else {
                    i64::deserialize(deserializer).map(Self)
                }
            }
        }
    )*};
}

quantity_serde! {
    Milli: "an amount such as 2, 0.5 or \"500m\"", "m";
    Bytes: "a size such as \"512Mi\", \"2G\" or a number of bytes", "";
    Span: "a duration such as \"90s\", \"1h30m\" or a number of seconds", "us";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_exact() {
        for (text, milli) in [("2", 2000), ("0.1", 100), (".5", 500), ("500m", 500), (" 1.250 ", 1250)] {
            assert_eq!(text.parse(), Ok(Milli(milli)), "{text}");
        }
        for (text, cause) in
            [("-1", "negative"), ("0.0001", "too fine"), ("1e30", "not an amount"), ("", "not an amount")]
        {
            assert!(text.parse::<Milli>().unwrap_err().contains(cause), "{text}");
        }
        assert!("99999999999999999999".parse::<Milli>().unwrap_err().contains("too large"));
    }

    #[test]
    fn sizes_tell_binary_from_decimal() {
        for (text, bytes) in [("512Mi", 512 << 20), ("2G", 2_000_000_000), ("1.5 GiB", 3 << 29), ("7", 7)] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
        assert!("99999Ei".parse::<Bytes>().unwrap_err().contains("too large"));
        assert_eq!(Bytes(3 << 29).to_string(), "1.5Gi");
    }

    #[test]
    fn durations_take_units_or_seconds() {
        for (text, millis) in [("100ms", 100), ("1h30m", 5_400_000), ("2d", 172_800_000), ("1.5", 1500)] {
            assert_eq!(text.parse(), Ok(Span::from_millis(millis)), "{text}");
        }
        for text in ["soon", "NaN", "1h ago", "-3", "1e300", "99999d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
        assert_eq!(Span::from_secs(5400).to_string(), "1h30m");
        assert_eq!(format!("{}us", MAX_SPAN.0).parse(), Ok(MAX_SPAN));
    }
}
