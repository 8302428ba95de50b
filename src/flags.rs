//! Parsers for the values of command-line flags.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;

pub fn key_value<T: FromStr<Err: ToString>>(text: &str) -> Result<(String, T), String> {
    let (key, value) = text.split_once('=').ok_or("there is no `=` between a name and a value")?;
    Ok((key.into(), value.parse().map_err(|error: T::Err| error.to_string())?))
}

pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}
