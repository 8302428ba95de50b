//! Selectors of pods, namespaces and nodes.

use serde::Deserialize;

use super::{Labels, Text, or_default};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Requirement {
    pub key: Text,
    pub operator: Operator,
    #[serde(default, deserialize_with = "or_default")]
    pub values: Box<[Text]>,
}

impl Requirement {
    pub fn equals(key: &Text, value: &Text) -> Self {
        Self { key: key.clone(), operator: Operator::In, values: [value.clone()].into() }
    }

    /// A malformed one holds for nothing.
    pub fn holds_for(&self, value: Option<&Text>) -> bool {
        let is_listed = || value.is_some_and(|value| self.values.contains(value));
        let compared = || match &*self.values {
            [bound] => Some(value?.parse::<i64>().ok()?.cmp(&bound.parse().ok()?)),
            _ => None,
        };
        match self.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !self.values.is_empty() && !is_listed(),
            Operator::Exists => self.values.is_empty() && value.is_some(),
            Operator::DoesNotExist => self.values.is_empty() && value.is_none(),
            Operator::Gt => compared().is_some_and(|order| order.is_gt()),
            Operator::Lt => compared().is_some_and(|order| order.is_lt()),
            Operator::Unknown => false,
        }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.holds_for(labels.get(&self.key))
    }

    /// The API server lets a node selector have values that no label could, and kube-scheduler then drops the term.
    fn has_only_label_values(&self) -> bool {
        self.values.iter().all(|value| {
            let is_inner = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            value.len() <= 63
                && value.chars().all(is_inner)
                && value.trim_matches(['-', '_', '.']) == &**value
        })
    }
}

/// Requirements that must all hold, so an empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "WrittenSelector")]
pub struct LabelSelector(Box<[Requirement]>);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenSelector {
    match_labels: Labels,
    #[serde(deserialize_with = "or_default")]
    match_expressions: Vec<Requirement>,
}

impl From<WrittenSelector> for LabelSelector {
    fn from(written: WrittenSelector) -> Self {
        let labels = written.match_labels.iter().map(|(key, value)| Requirement::equals(key, value));
        labels.chain(written.match_expressions).collect()
    }
}

impl FromIterator<Requirement> for LabelSelector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        let mut requirements: Vec<_> = requirements.into_iter().collect();
        requirements.sort();
        requirements.dedup();
        Self(requirements.into())
    }
}

impl LabelSelector {
    pub fn requirements(&self) -> &[Requirement] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

/// Terms of which one must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct NodeSelector {
    #[serde(rename = "nodeSelectorTerms", default, deserialize_with = "or_default")]
    pub terms: Box<[NodeTerm]>,
}

impl NodeSelector {
    pub fn matches(&self, name: &Text, labels: &Labels) -> bool {
        self.terms.iter().any(|term| term.matches(name, labels))
    }
}

/// An empty or malformed one has no requirements, and matches no node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "WrittenTerm")]
pub struct NodeTerm {
    pub on_labels: Box<[Requirement]>,
    pub on_name: Box<[Requirement]>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenTerm {
    #[serde(deserialize_with = "or_default")]
    match_expressions: Box<[Requirement]>,
    #[serde(deserialize_with = "or_default")]
    match_fields: Box<[Requirement]>,
}

impl From<WrittenTerm> for NodeTerm {
    fn from(WrittenTerm { match_expressions: on_labels, match_fields: on_name }: WrittenTerm) -> Self {
        let is_on_name = |field: &Requirement| {
            field.key == "metadata.name"
                && field.values.len() == 1
                && matches!(field.operator, Operator::In | Operator::NotIn)
        };
        if on_labels.iter().all(Requirement::has_only_label_values) && on_name.iter().all(is_on_name) {
            Self { on_labels, on_name }
        } else {
            Self::default()
        }
    }
}

impl NodeTerm {
    pub fn matches(&self, name: &Text, labels: &Labels) -> bool {
        self.on_labels.len() + self.on_name.len() > 0
            && self.on_name.iter().all(|requirement| requirement.holds_for(Some(name)))
            && self.on_labels.iter().all(|requirement| requirement.matches(labels))
    }
}
