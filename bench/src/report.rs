//! Self-contained HTML reports: no script, and nothing fetched.

use maud::{DOCTYPE, Markup, html};

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;max-width:46rem;margin:2rem auto;padding:0 1rem;color:#222}\
    td,th{padding:.2rem 1.5rem .2rem 0;text-align:left}th{font-weight:400;color:#555}svg{width:100%;font-size:12px}";

pub fn page(title: &str, body: Markup) -> String {
    html! {
        (DOCTYPE)
        html lang="en" {
            head { meta charset="utf-8"; title { (title) } style { (maud::PreEscaped(STYLE)) } }
            body { h1 { (title) } (body) }
        }
    }
    .into_string()
}

pub fn facts(rows: &[(&str, String)]) -> Markup {
    html! { table { @for (name, value) in rows { tr { th { (name) } td { (value) } } } } }
}

/// The share of `sorted` at or below each value.
pub fn distribution(sorted: &[f64], unit: &str) -> Markup {
    let (left, top, width, height) = (50.0, 10.0, 620.0, 220.0);
    let largest = sorted.last().copied().unwrap_or(1.0);
    let magnitude = 10f64.powf((largest / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0]
        .map(|factor| factor * magnitude)
        .into_iter()
        .find(|step| step * 5.0 >= largest)
        .unwrap_or(largest);
    let (x, y) =
        (|value: f64| left + width * value / (5.0 * step), |share: f64| top + height * (1.0 - share));
    let point = |(rank, value): (usize, &f64)| {
        format!("{:.1},{:.1}", x(*value), y((rank + 1) as f64 / sorted.len() as f64))
    };
    html! {
        svg viewBox="0 0 700 260" role="img" {
            @for tick in (0..=5).map(f64::from) {
                line x1=(left) x2=(left + width) y1=(y(tick / 5.0)) y2=(y(tick / 5.0)) stroke="#ddd" {}
                text x=(left - 8.0) y=(y(tick / 5.0) + 4.0) text-anchor="end" { (tick * 20.0) "%" }
                text x=(x(tick * step)) y=(top + height + 20.0) text-anchor="middle" { ((tick * step) as f32) " " (unit) }
            }
            polyline points=(Vec::from_iter(sorted.iter().enumerate().map(point)).join(" ")) fill="none" stroke="#1f5fbf" stroke-width="2" {}
        }
    }
}
