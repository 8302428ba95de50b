//! `fair-scheduler.xml`: nested queues, or the pools of Hadoop 1.

use ohm_cellstate::{Invalid, JobSpec, Mapping, UserSpec, require};

use super::draft::{Draft, Queue, may_restrict, why_not};
use super::values::{ANYONE, Quantity, Resources, access_list, count, decimal, number, percent, resources};
use super::xml::Element;

/// What holds for every queue that does not say otherwise.
#[derive(Default)]
struct Defaults {
    limit: Option<Quantity>,
    running: Option<i64>,
    is_fifo: bool,
}

fn is_queue(element: &&Element) -> bool {
    matches!(&*element.name, "queue" | "pool")
}

fn parse<T>(element: &Element, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Invalid> {
    parse(&element.text).map_err(|cause| Invalid::new(element.place(), cause))
}

fn name_of(element: &Element) -> Result<&str, Invalid> {
    element.attribute("name").ok_or_else(|| Invalid::new(element.place(), "has no `name`"))
}

fn is_fifo(text: &str) -> Result<bool, String> {
    match &*text.trim().to_lowercase() {
        "fifo" => Ok(true),
        "fair" | "drf" => Ok(false),
        other => Err(format!("{other:?} is none of fifo, fair and drf")),
    }
}

/// Amounts, or one percentage of the cell, which may be written once for each resource.
fn quantity(text: &str) -> Result<Quantity, String> {
    let Some((percents, _)) = text.rsplit_once('%') else { return resources(text).map(Quantity::Fixed) };
    let last_word = |part: &str| percent(part.trim_end().rsplit([' ', ',', '=']).next().unwrap_or(part));
    let percents: Vec<_> = percents.split('%').map(last_word).collect::<Result<_, _>>()?;
    match percents.iter().all(|percent| *percent == percents[0]) {
        true => Ok(Quantity::Percent(percents[0])),
        false => Err("ohm takes one percentage for all resources; write one, or amounts".into()),
    }
}

pub fn convert(root: &Element) -> Result<Draft, Invalid> {
    let (mut draft, mut defaults) = (Draft::new("fair"), Defaults::default());
    let mut tops = Vec::new();
    let mut own = Queue::default();
    for element in &root.children {
        match &*element.name {
            "queue" | "pool" if name_of(element)?.eq_ignore_ascii_case("root") => {
                tops.extend(element.children.iter().filter(is_queue));
                read_root(element, &mut own, &mut draft)?;
            }
            "queue" | "pool" => tops.push(element),
            "user" => {
                for setting in &element.children {
                    match &*setting.name {
                        "maxrunningapps" | "maxrunningjobs" => {
                            _ = draft.users.insert(name_of(element)?.into(), parse(setting, count)?)
                        }
                        _ => leave_out(setting, &mut draft)?,
                    }
                }
            }
            "usermaxappsdefault" | "usermaxjobsdefault" => {
                _ = draft.users.insert(UserSpec::OTHERS.into(), parse(element, count)?)
            }
            "queuemaxappsdefault" | "poolmaxjobsdefault" => defaults.running = Some(parse(element, count)?),
            "queuemaxresourcesdefault" => defaults.limit = Some(parse(element, quantity)?),
            "defaultqueueschedulingpolicy" | "defaultqueueschedulingmode" | "defaultpoolschedulingmode" => {
                defaults.is_fifo = parse(element, is_fifo)?
            }
            "queueplacementpolicy" => {}
            _ => leave_out(element, &mut draft)?,
        }
    }
    require!(!tops.is_empty(), root.place(), "has no <queue> below the root");
    let children: Vec<_> = tops.iter().map(|top| child_of(&own, top)).collect::<Result<_, _>>()?;
    draft.queues.push(own);
    for (element, queue) in tops.into_iter().zip(children) {
        add_queue(element, queue, &Quantity::Percent(100.0), &defaults, &mut draft)?;
    }
    add_rules(root.child("queueplacementpolicy"), &mut draft)?;
    Ok(draft)
}

fn child_of(parent: &Queue, element: &Element) -> Result<Queue, Invalid> {
    let name = name_of(element)?;
    require!(
        !name.is_empty() && !name.contains('.'),
        element.place(),
        "its name {name:?} is empty or has a dot"
    );
    Ok(parent.child(name))
}

fn leave_out(element: &Element, draft: &mut Draft) -> Result<(), Invalid> {
    let may_matter = may_restrict(&element.name, &element.text);
    require!(
        !may_matter,
        element.place(),
        "is not understood here, and may be a limit or an access list; correct or remove it"
    );
    draft.note(element.place(), why_not(&element.name));
    Ok(())
}

/// Says whether the setting is an access list.
fn read_access(setting: &Element, queue: &mut Queue) -> Result<bool, Invalid> {
    let list = match &*setting.name {
        "aclsubmitapps" => &mut queue.submit,
        "acladministerapps" => &mut queue.admin,
        _ => return Ok(false),
    };
    *list = Some(parse(setting, access_list)?);
    Ok(true)
}

fn read_root(element: &Element, root: &mut Queue, draft: &mut Draft) -> Result<(), Invalid> {
    for setting in element.children.iter().filter(|setting| !is_queue(setting)) {
        let is_idle = match &*setting.name {
            "weight" | "schedulingpolicy" | "schedulingmode" => true,
            "maxresources" => parse(setting, quantity)? == Quantity::Percent(100.0),
            _ => false,
        };
        if !is_idle && !read_access(setting, root)? {
            let is_limit = matches!(&*setting.name, "maxresources" | "maxrunningapps");
            require!(!is_limit, setting.place(), "ohm has no limit on the root; put it on the queues below");
            leave_out(setting, draft)?;
        }
    }
    Ok(())
}

/// `outer` is the nearest limit above it, in amounts or as a percentage of the cell.
fn add_queue(
    element: &Element,
    mut queue: Queue,
    outer: &Quantity,
    defaults: &Defaults,
    draft: &mut Draft,
) -> Result<(), Invalid> {
    let children = Vec::from_iter(element.children.iter().filter(is_queue));
    let (mut least, mut most) = (Resources::new(), defaults.limit.clone());
    let (mut running, mut fifo, mut slots) = (defaults.running, defaults.is_fifo, Vec::new());
    for setting in element.children.iter().filter(|setting| !is_queue(setting)) {
        match &*setting.name {
            "weight" => queue.set("weight", decimal(parse(setting, number)?)),
            "minresources" => least = parse(setting, resources)?,
            "maxresources" => most = Some(parse(setting, quantity)?),
            "maxrunningapps" | "maxrunningjobs" => running = Some(parse(setting, count)?),
            "schedulingpolicy" | "schedulingmode" => fifo = parse(setting, is_fifo)?,
            "minmaps" | "minreduces" => {
                *least.entry("cpu".into()).or_default() += parse(setting, count)?;
                draft.note(setting.place(), "a slot of either kind is counted as one CPU");
            }
            "maxmaps" | "maxreduces" => slots.push(parse(setting, count)?),
            _ if read_access(setting, &mut queue)? => {}
            _ => leave_out(setting, draft)?,
        }
    }
    if !slots.is_empty() {
        most = Some(Quantity::Fixed([("cpu".into(), slots.iter().sum())].into()));
        draft.note(element.place(), "its limits on maps and reduces are one limit on CPUs");
    }
    if let Some(Quantity::Fixed(most)) = &most {
        least
            .iter_mut()
            .for_each(|(name, least)| *least = most.get(name).map_or(*least, |most| *most.min(least)));
    }
    least.retain(|_, least| *least > 0);
    if !least.is_empty() {
        queue.set("guarantee", &Quantity::Fixed(least));
    }
    let limit = most
        .map(|most| limit_within(most, outer))
        .transpose()
        .map_err(|cause| Invalid::new(element.place(), cause))?;
    limit.iter().for_each(|(own, _)| queue.set("limit", own));
    running.into_iter().for_each(|most| queue.set("max_running_jobs", most));
    queue.is_leaf = children.is_empty();
    if queue.is_leaf && fifo {
        queue.set("ordering", "fifo");
    } else if queue.is_leaf && element.attribute("type") == Some("parent") {
        draft.note(element.place(), "ohm does not create queues, so with no children it is a leaf");
    }
    let queues: Vec<_> = children.iter().map(|child| child_of(&queue, child)).collect::<Result<_, _>>()?;
    draft.queues.push(queue);
    let outer = limit.as_ref().map_or(outer, |(_, overall)| overall);
    children
        .into_iter()
        .zip(queues)
        .try_for_each(|(child, queue)| add_queue(child, queue, outer, defaults, draft))
}

/// The limit as ohm takes it, and as it is overall. Here a percentage is of the cell, and in ohm of the parent's limit.
fn limit_within(most: Quantity, outer: &Quantity) -> Result<(Quantity, Quantity), &'static str> {
    match (most, outer) {
        (Quantity::Percent(own), Quantity::Percent(outer)) if own < *outer => {
            Ok((Quantity::Percent(100.0 * own / outer), Quantity::Percent(own)))
        }
        (Quantity::Percent(own), Quantity::Fixed(_)) if own < 100.0 => {
            Err("its limit is a percentage of the cell, below one in amounts; write amounts for both")
        }
        (Quantity::Percent(_), _) => Ok((Quantity::Percent(100.0), outer.clone())),
        (fixed, _) => Ok((fixed.clone(), fixed)),
    }
}

fn add_rules(policy: Option<&Element>, draft: &mut Draft) -> Result<(), Invalid> {
    let Some(policy) = policy else {
        draft.map("", ANYONE, Mapping::USER, false);
        draft.note(
            "the default placement",
            "a job that names no queue goes to its user's only if that exists, and else to `default`",
        );
        return Ok(());
    };
    let mut overrides = true;
    for rule in &policy.children {
        let name = name_of(rule)?.to_lowercase();
        if name == "specified" {
            overrides = false;
        } else if name == "reject" {
            let has_default = draft.leaves().any(|leaf| leaf == JobSpec::DEFAULT_QUEUE);
            draft.note(
                rule.place(),
                if has_default {
                    "such jobs go to `default`; give that a `submit` list"
                } else {
                    "such jobs are refused for want of a queue"
                },
            );
        } else {
            draft.map(&rule.place(), ANYONE, &target(rule)?, overrides);
        }
        let may_create = !matches!(&*name, "default" | "reject" | "secondarygroupexistingqueue");
        if may_create && !rule.attribute("create").is_some_and(|create| create.eq_ignore_ascii_case("false"))
        {
            draft.note(rule.place(), "ohm does not create queues, so it applies only to those that exist");
        }
    }
    Ok(())
}

fn target(rule: &Element) -> Result<String, Invalid> {
    Ok(match &*name_of(rule)?.to_lowercase() {
        "user" | "nesteduserqueue" if let Some(parent) = rule.child("rule") => {
            format!("{}.{}", target(parent)?, Mapping::USER)
        }
        "user" => Mapping::USER.into(),
        "primarygroup" | "secondarygroupexistingqueue" => Mapping::GROUP.into(),
        "default" => rule.attribute("queue").unwrap_or(JobSpec::DEFAULT_QUEUE).into(),
        other => {
            return Err(Invalid::new(
                rule.place(),
                format_args!("there is no rule {other:?} that could stand here"),
            ));
        }
    })
}
