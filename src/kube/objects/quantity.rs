//! Kubernetes quantities, such as `100m` and `1.5Gi`, read exactly.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};

use super::Map;

/// In billionths, which is all the precision that Kubernetes keeps. It saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(i128);

/// So much of each resource, by name.
pub type Resources = Map<Quantity>;

const PLACES: i64 = 9;
const ONE: i128 = 10i128.pow(PLACES as u32);

impl Quantity {
    /// Rounded up.
    pub fn units(self) -> i64 {
        self.in_steps_of(ONE)
    }

    /// Rounded up.
    pub fn thousandths(self) -> i64 {
        self.in_steps_of(ONE / 1000)
    }

    fn in_steps_of(self, step: i128) -> i64 {
        let steps = self.0.unsigned_abs().div_ceil(step as u128).try_into().unwrap_or(i64::MAX);
        steps * self.0.signum() as i64
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity")]
pub struct NotAQuantity(String);

impl FromStr for Quantity {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, NotAQuantity> {
        parse(text).ok_or_else(|| NotAQuantity(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<Quantity> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let (power_of_two, power_of_ten) = powers(suffix)?;

    // The digits, last first, are multiplied as on paper: there may be more of them than any integer holds.
    let mut digits = whole.bytes().chain(fraction.bytes()).rev().map(|digit| u128::from(digit - b'0'));
    let mut place = power_of_ten + PLACES - fraction.len() as i64;
    let (mut total, mut carry, mut is_inexact) = (0i128, 0, false);
    while let Some(digit) = digits.next().or((carry > 0).then_some(0)) {
        let product = (digit << power_of_two) + carry;
        carry = product / 10;
        match u32::try_from(place) {
            Ok(place) => {
                total =
                    total.saturating_add(10i128.saturating_pow(place).saturating_mul((product % 10) as i128))
            }
            Err(_) => is_inexact |= product % 10 != 0,
        }
        place += 1;
    }
    let total = total.saturating_add(is_inexact.into());
    Some(Quantity(if text.starts_with('-') { -total } else { total }))
}

/// The powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(u32, i64)> {
    let place = |suffixes: &[&str]| suffixes.iter().position(|own| *own == suffix);
    if let Some(at) = place(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        Some((0, 3 * at as i64 - 9))
    } else if let Some(at) = place(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some((10 * (at as u32 + 1), 0))
    } else {
        Some((0, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into()))
    }
}

impl<'de> Deserialize<'de> for Quantity {
    /// A custom resource keeps a number as it was written.
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Reader;
        impl Visitor<'_> for Reader {
            type Value = Quantity;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a quantity")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
                Ok(Quantity(i128::from(number) * ONE))
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
                Ok(Quantity(i128::from(number) * ONE))
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }
        }
        from.deserialize_any(Reader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_causes_a_panic() {
        crate::fuzz::fuzz(&["100m", "+1.5Gi", "-15e-1"], 3000, |bytes| {
            let quantity = parse(&String::from_utf8_lossy(bytes));
            quantity.map(|own| (own + own).units().max(own.thousandths())).is_some()
        });
    }

    #[test]
    fn quantities_are_read_exactly_and_rounded_up() {
        for (text, thousandths, units) in [
            ("100m", 100, 1),
            (".5", 500, 1),
            ("5.", 5_000, 5),
            ("+1k", 1_000_000, 1_000),
            ("-1500m", -1_500, -2),
            ("1e3", 1_000_000, 1_000),
            ("1E3", 1_000_000, 1_000),
            ("15e-1", 1_500, 2),
            ("1E", i64::MAX, 10i64.pow(18)),
            ("1.5Gi", 1_610_612_736_000, 1_610_612_736),
            ("0.0009765625Ki", 1_000, 1),
            ("0.000976562500000000000000000000000000000000001Ki", 1_001, 2),
            ("1n", 1, 1),
            ("1e-2000000000", 1, 1),
            ("0e2000000000", 0, 0),
            ("9007199254740993", 9_007_199_254_740_993_000, 9_007_199_254_740_993),
            ("8Ei", i64::MAX, i64::MAX),
            ("9e99", i64::MAX, i64::MAX),
        ] {
            let quantity: Quantity = text.parse().unwrap();
            assert_eq!((quantity.thousandths(), quantity.units()), (thousandths, units), "{text}");
        }
    }

    #[test]
    fn other_texts_are_refused() {
        for text in ["", ".", "1K", "1ki", "Mi", "1.2.3", "1e", "1e1.5", "--1", "1 ", "1mm", "１"] {
            assert_eq!(text.parse::<Quantity>(), Err(NotAQuantity(text.to_owned())));
        }
    }
}
