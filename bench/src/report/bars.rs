//! Bar charts in SVG.

use maud::{Markup, Render, html};

use super::Unit;
use super::chart::COLOURS;
use crate::lab::Spread;

/// Where the bars begin and may end within the picture, and the height of each row.
const LEFT: f64 = 132.0;
const RIGHT: f64 = 330.0;
const ROW: f64 = 19.0;

/// The first bar stands out.
pub(crate) struct Bars<'a> {
    pub title: &'a str,
    pub unit: Unit,
    pub bars: Vec<(String, Spread)>,
}

impl Render for Bars<'_> {
    fn render(&self) -> Markup {
        let most = self.bars.iter().map(|(_, spread)| spread.most).fold(f64::MIN_POSITIVE, f64::max);
        let x = |value: f64| (LEFT + (RIGHT - LEFT) * value / most).round();
        html! { @if !self.bars.is_empty() { figure {
            figcaption { (self.title) }
            svg viewBox={ "0 0 380 " (ROW * self.bars.len() as f64) } role="img" aria-label=(self.title) {
                @for (at, (name, spread)) in self.bars.iter().enumerate() {
                    @let y = ROW * (at as f64 + 0.5);
                    text x=(LEFT - 6.0) y=(y + 4.0) text-anchor="end" { (name) }
                    rect x=(LEFT) y=(y - 7.0) width=(x(spread.mean) - LEFT) height="14" fill=(if at == 0 { COLOURS[0] } else { "#bbb" }) {}
                    line x1=(x(spread.least)) x2=(x(spread.most)) y1=(y) y2=(y) stroke="#222" {}
                    text x=(x(spread.most) + 5.0) y=(y + 4.0) { (self.unit.show(spread.mean)) }
                }
            }
        } } }
    }
}
