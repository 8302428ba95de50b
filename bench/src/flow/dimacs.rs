//! The DIMACS format for minimum-cost flow.

use std::ops::RangeInclusive;
use std::path::Path;
use std::str::SplitWhitespace;

use anyhow::Result;
use ohm_cellstate::{Invalid, require};
use ohm_schedulers::mincost::{Cost, MAX_ARCS, MAX_COST, MAX_TASKS, MAX_UNITS, Units};
use rustc_hash::FxHashSet;

use crate::trace::source::{Place, Source};

const PROBLEM_LINE: &str = "p min NODES ARCS";

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub tail: usize,
    pub head: usize,
    pub capacity: Units,
    pub cost: Cost,
}

/// What lower bounds force has been sent already.
#[derive(Debug, Default)]
pub struct Problem {
    pub file: String,
    /// By node, up to the highest that a line names.
    pub supplies: Vec<Units>,
    pub links: Vec<Link>,
    pub forced_cost: i128,
    pub doubts: Vec<String>,
}

struct Header {
    place: Place,
    nodes: i64,
    arcs: usize,
}

struct Fields<'a> {
    words: SplitWhitespace<'a>,
    place: &'a Place,
}

impl Fields<'_> {
    fn number(&mut self, what: &str, range: RangeInclusive<i64>) -> Result<i64> {
        let word =
            self.words.next().ok_or_else(|| self.place.fault(format_args!("the {what} is missing")))?;
        word.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            self.place.fault(format_args!(
                "the {what} must be a whole number from {least} to {most}, not `{word:.40}`"
            ))
        })
    }

    fn header(&mut self) -> Result<Header> {
        let kind = self.words.next().unwrap_or_default();
        require!(
            kind.eq_ignore_ascii_case("min"),
            self.place,
            "expected `{PROBLEM_LINE}`, not `p {kind:.40}`"
        );
        let nodes = self.number("count of nodes", 0..=MAX_TASKS as i64)?;
        let arcs = self.number("count of arcs", 0..=MAX_ARCS as i64)? as usize;
        Ok(Header { place: self.place.clone(), nodes, arcs })
    }
}

impl Problem {
    pub fn read(path: &Path) -> Result<Self> {
        let (mut source, mut buffer) = (Source::open(path)?, Vec::new());
        let mut problem = Self { file: path.display().to_string(), ..Self::default() };
        let (mut header, mut described) = (None, FxHashSet::default());
        while let Some(line) = source.next_line(&mut buffer)? {
            let place = &source.place;
            let mut fields = Fields { words: line.split_whitespace(), place };
            match (fields.words.next().unwrap_or("c"), &header) {
                (comment, _) if comment.starts_with(['c', 'C']) => continue,
                ("p" | "P", None) => header = Some(fields.header()?),
                ("p" | "P", Some(first)) => {
                    return Err(place.fault(format_args!("repeats the problem line of {}", first.place)));
                }
                (word, None) => {
                    return Err(place.fault(format_args!("expected `{PROBLEM_LINE}`, not `{word:.40}`")));
                }
                ("n" | "N", Some(header)) => {
                    let node = fields.number("node", 1..=header.nodes)? as usize;
                    require!(described.insert(node), place, "node {node} has a supply already");
                    problem.supply(node, fields.number("supply", -MAX_UNITS..=MAX_UNITS)?);
                }
                ("a" | "A", Some(Header { nodes, arcs, .. })) => {
                    require!(
                        problem.links.len() < *arcs,
                        place,
                        "is one arc more than the problem line's {arcs}"
                    );
                    problem.read_arc(&mut fields, *nodes)?;
                }
                (word, _) => {
                    return Err(place.fault(format_args!("a line starts with c, n or a, not `{word:.40}`")));
                }
            }
            if let Some(word) = fields.words.next() {
                return Err(place.fault(format_args!("`{word:.40}` is one field too many")));
            }
        }
        let header = header
            .ok_or_else(|| Invalid::new(&problem.file, format_args!("has no line `{PROBLEM_LINE}`")))?;
        problem.check(&header)?;
        Ok(Self { doubts: source.doubts, ..problem })
    }

    fn read_arc(&mut self, fields: &mut Fields, nodes: i64) -> Result<()> {
        let tail = fields.number("tail", 1..=nodes)? as usize;
        let head = fields.number("head", 1..=nodes)? as usize;
        let least = fields.number("lower bound", -MAX_UNITS..=MAX_UNITS)?;
        let most = fields.number("capacity", least..=MAX_UNITS + least.min(0))?;
        let cost = fields.number("cost", -MAX_COST..=MAX_COST)?;
        self.supply(tail, -least);
        self.supply(head, least);
        self.forced_cost += i128::from(least) * i128::from(cost);
        self.links.push(Link { tail, head, capacity: most - least, cost });
        Ok(())
    }

    fn supply(&mut self, node: usize, units: Units) {
        if node >= self.supplies.len() {
            self.supplies.resize(node + 1, 0);
        }
        self.supplies[node] += units;
    }

    fn check(&self, Header { place, arcs, .. }: &Header) -> Result<()> {
        let found = self.links.len();
        require!(found == *arcs, place, "promises {arcs} arcs, but the file has {found}; is it cut short?");
        for (node, units) in self.supplies.iter().enumerate() {
            let is_small = units.abs() <= MAX_UNITS;
            require!(
                is_small,
                &self.file,
                "with its arcs' lower bounds, node {node} has a supply beyond {MAX_UNITS}"
            );
        }
        let sum: Units = self.supplies.iter().sum();
        require!(sum == 0, &self.file, "the supplies add up to {sum}, not to 0");
        Ok(())
    }
}
