//! Converts YARN's `capacity-scheduler.xml` and `fair-scheduler.xml` into a configuration.

mod capacity;
mod draft;
mod fair;
mod values;
mod xml;

use std::path::Path;

use ohm_cellstate::Invalid;
use serde::Serialize;

use crate::config::Config;
use crate::files::{Document, Format, read_text};

#[derive(Serialize)]
pub struct Converted {
    /// In TOML, beginning with `not_carried` as comments.
    pub configuration: String,
    /// Each setting that was left out or changed, and why.
    pub not_carried: Vec<String>,
}

pub fn convert(file: &Path) -> Result<Converted, Invalid> {
    let text = read_text(file)?;
    let convert = || {
        let root = xml::parse(&text)?;
        let converted = match &*root.name {
            "configuration" => capacity::convert(&root)?,
            "allocations" => fair::convert(&root)?,
            _ => return Err(Invalid::new(root.place(), "expected <configuration> or <allocations>")),
        };
        let converted = converted.finish();
        Config::parse(&Document::new("as converted", Format::Toml, converted.configuration.as_bytes())?)?;
        Ok(converted)
    };
    convert().map_err(|fault| fault.within(file.display()))
}
