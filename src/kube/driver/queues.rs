//! Which queue a pod is in. Its namespace is its user, which it cannot choose.

use ohm_cellstate::{JobSpec, Layout, Name, QueueId};

/// The label by which a pod names a queue.
pub const LABEL: &str = "ohm/queue";

/// Each queue is a share of its own, so unless `is_open` a label reaches only those that were opened on purpose.
pub fn choose(
    layout: &Layout,
    namespace: &Name,
    named: Option<&str>,
    is_open: bool,
) -> Result<QueueId, String> {
    let is_allowed = |queue: &QueueId| layout.check_submitter(namespace, *queue).is_ok();
    let own = layout
        .mapped(namespace, false)
        .or_else(|| layout.find_leaf(namespace).filter(is_allowed))
        .or_else(|| layout.find_leaf(JobSpec::DEFAULT_QUEUE));
    let queue = match (named, layout.mapped(namespace, named.is_some())) {
        (_, Some(mapped)) => mapped,
        (None, _) => {
            own.ok_or_else(|| format!("namespace {namespace:?} has no queue; name one in label {LABEL}"))?
        }
        (Some(name), _) => {
            let queue = layout
                .find_leaf(name)
                .ok_or_else(|| format!("there is no queue {name:?} that takes pods"))?;
            let has_list = layout.ancestry(queue).any(|(_, above)| above.submit.is_some());
            if !has_list && !is_open && own != Some(queue) {
                return Err(format!(
                    "queue {name:?} is not that of namespace {namespace:?}, and has no `submit` list to open it to others"
                ));
            }
            queue
        }
    };
    if !is_allowed(&queue) {
        let name = &layout.queue(queue).name;
        return Err(format!("namespace {namespace:?} is on no `submit` list of queue {name:?}"));
    }
    Ok(queue)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::files::{Document, Format};

    #[test]
    fn a_namespace_reaches_only_its_own_queue_and_those_opened_to_it() {
        let text = r#"
            queue = [
                { name = "red" }, { name = "blue", submit = ["green"] }, { name = "spare", submit = ["*"] },
                { name = "ci" },
            ]
            mapping = [{ user = "builds", queue = "ci", override = true }, { user = "pink", queue = "red" }]
        "#;
        let config = Config::parse(&Document::new("test", Format::Toml, text.as_bytes()).unwrap()).unwrap();
        let layout = config.lineup.layout().unwrap();
        for (namespace, named, is_open, expected) in [
            ("red", None, false, Some("red")),
            ("red", Some("red"), false, Some("red")),
            ("pink", None, false, Some("red")),
            ("grey", None, false, Some("default")),
            ("blue", None, false, Some("default")),
            ("green", Some("blue"), false, Some("blue")),
            ("grey", Some("spare"), false, Some("spare")),
            ("builds", Some("spare"), false, Some("ci")),
            ("grey", Some("red"), true, Some("red")),
            ("grey", Some("red"), false, None),
            ("red", Some("default"), false, None),
            ("grey", Some("blue"), true, None),
            ("grey", Some("invented"), true, None),
        ] {
            let chosen = choose(&layout, &namespace.into(), named, is_open).ok();
            assert_eq!(chosen.map(|id| &*layout.queue(id).name), expected, "{namespace} {named:?}");
        }
    }
}
