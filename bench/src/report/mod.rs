//! Results for people: tables, CSV, and self-contained HTML pages that have no script and fetch nothing.

mod bars;
mod chart;
mod plots;
mod tables;
pub mod text;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub(crate) use self::bars::Bars;
pub(crate) use self::chart::{Chart, Series, Unit};
pub use self::plots::simulation_page;
pub(crate) use self::plots::{details, sweep_plots};
pub(crate) use self::tables::BACKUP_COLUMNS;
pub use self::tables::{Table, csv, notes, tables};

pub(crate) fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    };
    text::escaped(&page.0, &['\n']).into()
}

pub(crate) fn facts(rows: &[(&str, String)]) -> Markup {
    html! { table { @for (name, value) in rows { tr { th { (name) } td { (value) } } } } }
}
