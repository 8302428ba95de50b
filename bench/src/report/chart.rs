//! Line charts in SVG.

use itertools::Itertools;
use maud::{Markup, Render, html};
use ohm_cellstate::{Bytes, Span};

use crate::lab::Spread;

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
pub(super) const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"];
/// So that a line which lies on another still shows.
const DASHES: [&str; 4] = ["none", "7 3", "2 3", "9 3 2 3"];
/// The plot's edges within the picture.
const LEFT: f64 = 48.0;
const RIGHT: f64 = 368.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 188.0;
/// With more points than this, a line has no marks.
const MARKED_POINTS: usize = 24;
/// Shorter times are drawn as this on a logarithmic axis.
const SHORTEST_TIME: f64 = 1e-4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unit {
    Number,
    Count,
    Percent,
    Seconds,
    Bytes,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize;
        let trimmed = |text: String| {
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
        };
        match self {
            Self::Number => trimmed(format!("{value:.decimals$}")),
            Self::Count => {
                let digits = format!("{value:.0}");
                digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",")
            }
            Self::Percent => trimmed(format!("{:.1}", 100.0 * value)) + "%",
            Self::Bytes => Bytes(value as i64).to_string(),
            Self::Seconds if value == 0.0 => "0".into(),
            Self::Seconds if (1.0..60.0).contains(&value) => Self::Number.show(value) + "s",
            Self::Seconds => Span::from_secs_f64(value).to_string(),
        }
    }
}

pub(crate) struct Series {
    pub name: String,
    pub points: Vec<(f64, Spread)>,
}

impl Series {
    pub fn exact(name: impl ToString, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let points = points.into_iter().map(|(x, y)| (x, Spread { mean: y, least: y, most: y }));
        Self { name: name.to_string(), points: points.collect() }
    }
}

pub(crate) struct Chart<'a> {
    pub title: &'a str,
    pub x_name: &'a str,
    pub x_unit: Unit,
    /// The only values that x takes, each with its label. With none, it runs over a range.
    pub x_marks: Vec<(f64, String)>,
    pub y_unit: Unit,
    pub series: Vec<Series>,
}

struct Axis {
    is_logarithmic: bool,
    from: f64,
    to: f64,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Logarithmic if on a straight scale most of the values would lie on top of each other.
    fn over(values: Vec<f64>, unit: Unit, may_be_logarithmic: bool) -> Self {
        let sorted = Vec::from_iter(values.into_iter().sorted_by(f64::total_cmp));
        let most = sorted.last().copied().filter(|most| *most > 0.0).unwrap_or(1.0);
        let positive = &sorted[sorted.partition_point(|value| *value <= 0.0)..];
        let is_skewed = positive.get(positive.len() / 3).is_some_and(|low| most > 20.0 * low);
        if may_be_logarithmic && is_skewed && unit == Unit::Seconds && most > 10.0 * SHORTEST_TIME {
            let marks = [
                1e-4,
                1e-3,
                0.01,
                0.1,
                1.0,
                10.0,
                60.0,
                600.0,
                3600.0,
                21_600.0,
                86_400.0,
                864_000.0,
                8_640_000.0,
            ];
            let first = marks.partition_point(|mark| *mark <= positive[0]).saturating_sub(1);
            let first = first.saturating_sub(usize::from(positive.len() < sorted.len()));
            let marks = &marks[first..marks.len().min(marks.partition_point(|mark| *mark < most) + 1)];
            let label = |mark: &f64| {
                format!(
                    "{}{}",
                    if *mark == marks[0] && sorted[0] < *mark { "≤" } else { "" },
                    unit.show(*mark)
                )
            };
            let ticks =
                marks.iter().step_by(marks.len().div_ceil(8)).map(|mark| (*mark, label(mark))).collect();
            return Self {
                is_logarithmic: true,
                from: marks[0],
                to: most.max(marks[marks.len() - 1]),
                ticks,
            };
        }
        let whole = [86_400.0, 3600.0, 60.0]
            .into_iter()
            .find(|whole| unit == Unit::Seconds && most >= 3.0 * whole)
            .unwrap_or(1.0);
        let magnitude = whole * 10f64.powf((most / whole / 6.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].map(|factor| factor * magnitude).into_iter().find(|step| 6.001 * step >= most);
        let step = step.unwrap_or(10.0 * magnitude).max(if unit == Unit::Count { 1.0 } else { 0.0 });
        let steps = (most / step - 1e-3).ceil();
        let ticks = (0..=steps as u32)
            .map(|tick| f64::from(tick) * step)
            .map(|tick| (tick, unit.show(tick)))
            .collect();
        Self { is_logarithmic: false, from: 0.0, to: steps * step, ticks }
    }

    fn marked(ticks: Vec<(f64, String)>) -> Self {
        let (from, to) = ticks.iter().map(|(value, _)| *value).minmax().into_option().unwrap_or_default();
        Self { is_logarithmic: from > 0.0 && to >= 10.0 * from, from, to, ticks }
    }

    /// From 0 to 1.
    fn part(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_logarithmic { value.max(self.from).ln() } else { value };
        if self.from == self.to {
            0.5
        } else {
            (scaled(value) - scaled(self.from)) / (scaled(self.to) - scaled(self.from))
        }
    }
}

impl Render for Chart<'_> {
    fn render(&self) -> Markup {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x_axis = match self.x_marks.is_empty() {
            true => Axis::over(points().map(|(x, _)| *x).collect(), self.x_unit, true),
            false => Axis::marked(self.x_marks.clone()),
        };
        let y_axis = Axis::over(points().flat_map(|(_, y)| [y.least, y.most]).collect(), self.y_unit, true);
        let tenths = |position: f64| (position * 10.0).round() / 10.0;
        let x = |value| tenths(LEFT + (RIGHT - LEFT) * x_axis.part(value));
        let y = |value| tenths(BOTTOM - (BOTTOM - TOP) * y_axis.part(value));
        // A label that would run into the one before it is left out.
        let mut taken = f64::MIN;
        let x_ticks = x_axis.ticks.iter().sorted_by(|a, b| a.0.total_cmp(&b.0)).filter(|(tick, label)| {
            let half = 3.2 * label.chars().count() as f64;
            x(*tick) - half > taken && {
                taken = x(*tick) + half;
                true
            }
        });
        let style = |at: usize| (COLOURS[at % COLOURS.len()], DASHES[at % DASHES.len()]);
        // The first line is drawn first, so where there are many it has to be wider to show.
        let is_crowded = self.series.len() > 2 && !self.x_marks.is_empty();
        let scale = |axis: &Axis| if axis.is_logarithmic { " (log scale)" } else { "" };
        html! { figure {
            figcaption { (self.title) (scale(&y_axis)) }
            svg viewBox="0 0 380 226" role="img" aria-label=(self.title) {
                @for (tick, label) in &y_axis.ticks {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(*tick)) y2=(y(*tick)) stroke="#e2e2e2" {}
                    text x=(LEFT - 6.0) y=(y(*tick) + 4.0) text-anchor="end" { (label) }
                }
                @for (tick, label) in x_ticks {
                    line x1=(x(*tick)) x2=(x(*tick)) y1=(BOTTOM) y2=(BOTTOM + 4.0) stroke="#999" {}
                    text x=(x(*tick)) y=(BOTTOM + 16.0) text-anchor="middle" { (label) }
                }
                text x=(LEFT.midpoint(RIGHT)) y=(BOTTOM + 33.0) text-anchor="middle" { (self.x_name) (scale(&x_axis)) }
                @for (at, series) in self.series.iter().enumerate() {
                    @let line = series.points.iter().map(|(at, value)| format!("{},{}", x(*at), y(value.mean))).join(" ");
                    @let width = if at == 0 && is_crowded { 4.0 } else { 1.8 };
                    g stroke=(style(at).0) fill=(style(at).0) {
                        polyline points=(line) fill="none" stroke-width=(width) stroke-dasharray=(style(at).1) {}
                        @for (at, value) in series.points.iter().filter(|_| series.points.len() <= MARKED_POINTS) {
                            line x1=(x(*at)) x2=(x(*at)) y1=(y(value.least)) y2=(y(value.most)) {}
                            circle cx=(x(*at)) cy=(y(value.mean)) r=(width + 0.7) { title { (series.name) ": " (self.y_unit.show(value.mean)) } }
                        }
                    }
                }
            }
            div.legend {
                @for (at, series) in self.series.iter().enumerate().filter(|(_, series)| !series.name.is_empty()) {
                    span {
                        svg viewBox="0 0 26 8" { line x2="26" y1="4" y2="4" stroke=(style(at).0) stroke-width="2.5" stroke-dasharray=(style(at).1) {} }
                        (series.name)
                    }
                }
            }
        } }
    }
}
