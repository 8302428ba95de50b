//! An XML file as a tree of elements that know their lines.

use std::fmt::Display;

use ohm_cellstate::{Invalid, require};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

const DEEPEST: usize = 64;

/// Names of elements and attributes are in lower case.
#[derive(Debug, Default)]
pub struct Element {
    pub name: String,
    /// As it was written.
    pub tag: String,
    pub line: usize,
    pub text: String,
    pub children: Vec<Element>,
    attributes: Vec<(String, String)>,
}

impl Element {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, value)| value.trim())
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().rfind(|child| child.name == name)
    }

    pub fn place(&self) -> String {
        format!("line {}, <{}>", self.line, self.tag)
    }

    fn open(start: &BytesStart<'_>, line: usize) -> quick_xml::Result<Self> {
        let tag = start.local_name().into_inner().to_owned();
        let mut element = Self { name: tag.to_lowercase(), tag, line, ..Self::default() };
        for attribute in start.attributes() {
            let attribute = attribute?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0)?;
            element.attributes.push((attribute.key.0.to_lowercase(), value.into()));
        }
        Ok(element)
    }
}

pub fn parse(text: &str) -> Result<Element, Invalid> {
    let (mut reader, mut open) = (Reader::from_str(text), vec![Element::default()]);
    reader.config_mut().expand_empty_elements = true;
    let (mut line, mut counted) = (1, 0);
    loop {
        let at = reader.buffer_position() as usize;
        line += text.as_bytes()[counted..at].iter().filter(|byte| **byte == b'\n').count();
        counted = at;
        let fault = |cause: &dyn Display| Invalid::new(format_args!("line {line}"), cause);
        let (event, depth) = (reader.read_event().map_err(|error| fault(&error))?, open.len());
        let current = open.last_mut().expect("the reader refuses an end that has no start");
        match event {
            Event::Start(_) if depth > DEEPEST => {
                return Err(fault(&format!("is over {DEEPEST} elements deep")));
            }
            Event::Start(start) => {
                let element = Element::open(&start, line).map_err(|error| fault(&error))?;
                require!(
                    element.name != "include",
                    element.place(),
                    "other files are not read; paste its content in"
                );
                open.push(element);
            }
            Event::End(_) => {
                let closed = open.remove(depth - 1);
                open[depth - 2].children.push(closed);
            }
            Event::Text(part) => current.text += &part,
            Event::CData(part) => current.text += &part,
            Event::GeneralRef(name) => {
                current.text +=
                    &quick_xml::escape::unescape(&format!("&{};", &*name)).map_err(|error| fault(&error))?
            }
            Event::Eof if depth > 1 => return Err(Invalid::new(current.place(), "is never closed")),
            Event::Eof => break,
            _ => {}
        }
    }
    let mut top = open.swap_remove(0).children.into_iter();
    match (top.next(), top.next()) {
        (Some(root), None) => Ok(root),
        (_, Some(second)) => Err(Invalid::new(second.place(), "comes after the end of the document")),
        _ => Err(Invalid::new("line 1", "there is no XML element")),
    }
}
