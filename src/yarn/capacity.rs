//! `capacity-scheduler.xml`: flat properties, in which a queue exists only if its parent lists it.

use std::collections::BTreeMap;

use ohm_cellstate::limits::{MAX_QUEUE_DEPTH, MAX_QUEUES};
use ohm_cellstate::{Invalid, Mapping, UserSpec, require};

use super::draft::{Draft, Queue, may_restrict, why_not};
use super::values::{ANYONE, Quantity, access_list, count, decimal, number, percent, resources};
use super::xml::Element;

const PREFIX: &str = "yarn.scheduler.capacity.";
/// YARN's own default.
const MOST_APPLICATIONS: i64 = 10_000;
/// By how much the percentages of siblings may miss 100.
const ROUNDING: f64 = 0.05;

struct Property<'a> {
    /// Without the prefix.
    name: &'a str,
    value: &'a str,
    line: usize,
}

impl Property<'_> {
    fn place(&self) -> String {
        format!("line {}, {}", self.line, self.name)
    }
}

enum Capacity {
    Percent(f64),
    Weight(f64),
    Fixed(Quantity),
}

/// What holds for every leaf that does not say otherwise.
struct Defaults {
    applications: i64,
    applications_per_queue: Option<i64>,
    parallel: Option<i64>,
    user_percent: f64,
    user_factor: f64,
}

struct Converter<'a> {
    /// Those that have not been read. YARN tells `a` from `A` in the name of a queue; in the rest ohm does not.
    properties: BTreeMap<String, Property<'a>>,
    draft: Draft,
}

pub fn convert(root: &Element) -> Result<Draft, Invalid> {
    let mut converter = Converter { properties: BTreeMap::new(), draft: Draft::new("capacity") };
    root.children.iter().try_for_each(|element| converter.add(element))?;
    let c = &mut converter;
    let defaults = Defaults {
        applications: c.take("maximum-applications", count)?.unwrap_or(MOST_APPLICATIONS),
        applications_per_queue: c.take("global-queue-max-application", unless_lifted(count))?.flatten(),
        parallel: c.take("max-parallel-apps", count)?,
        user_percent: c.take("minimum-user-limit-percent", percent)?.unwrap_or(100.0),
        user_factor: c.take("user-limit-factor", number)?.unwrap_or(1.0),
    };
    c.take("root.capacity", |_| Ok(()))?;
    c.add_queue(Queue::default(), Some(1.0), &defaults)?;
    c.add_users()?;
    c.add_mappings()?;
    c.note_the_rest()?;
    Ok(converter.draft)
}

/// YARN writes -1 for no limit.
fn unless_lifted<T>(parse: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| if number(text) == Ok(-1.0) { Ok(None) } else { parse(text).map(Some) }
}

fn one_of(words: [&'static str; 2]) -> impl Fn(&str) -> Result<bool, String> {
    move |text| {
        let position = words.iter().position(|word| text.trim().eq_ignore_ascii_case(word));
        position
            .map(|at| at == 1)
            .ok_or_else(|| format!("{:?} is neither {} nor {}", text.trim(), words[0], words[1]))
    }
}

fn quantity(text: &str) -> Result<Quantity, String> {
    if text.trim().starts_with('[') {
        resources(text).map(Quantity::Fixed)
    } else {
        percent(text).map(Quantity::Percent)
    }
}

fn capacity(text: &str) -> Result<Capacity, String> {
    match text.trim().strip_suffix(['w', 'W']) {
        Some(weight) => number(weight)
            .ok()
            .filter(|weight| *weight >= 0.0)
            .map(Capacity::Weight)
            .ok_or("is no weight".into()),
        None => quantity(text).map(|own| {
            if let Quantity::Percent(own) = own { Capacity::Percent(own) } else { Capacity::Fixed(own) }
        }),
    }
}

fn key_of(name: &str) -> String {
    let (queue, setting) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    let is_root = queue.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("root."));
    let queue = if is_root { format!("root.{}", &queue[5..]) } else { queue.into() };
    format!("{queue}{}", setting.to_lowercase())
}

fn prefix(queue: &Queue) -> String {
    if queue.path.is_empty() { "root".into() } else { format!("root.{}", queue.path) }
}

impl<'a> Converter<'a> {
    fn add(&mut self, element: &'a Element) -> Result<(), Invalid> {
        require!(element.name == "property", element.place(), "expected <property>");
        let part = |name| element.child(name).map(|child| &*child.text).or(element.attribute(name));
        let name = part("name").ok_or_else(|| Invalid::new(element.place(), "has no <name>"))?.trim();
        let (value, line) = (part("value").unwrap_or_default(), element.line);
        if !name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX)) {
            self.draft
                .note(format_args!("line {line}, {name}"), "it is no setting of the capacity scheduler");
            return Ok(());
        }
        let name = &name[PREFIX.len()..];
        // Hadoop takes an empty value for none, but a space for a list with nobody on it.
        if !value.is_empty()
            && let Some(earlier) = self.properties.insert(key_of(name), Property { name, value, line })
            && earlier.value != value
        {
            self.draft.note(earlier.place(), format_args!("line {line} sets it again"));
        }
        Ok(())
    }

    fn take<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Invalid> {
        let parse = |own: Property<'_>| parse(own.value).map_err(|cause| Invalid::new(own.place(), cause));
        self.properties.remove(key).map(parse).transpose()
    }

    /// `part` is its guaranteed part of the cell, if that is a fraction.
    fn add_queue(&mut self, mut queue: Queue, part: Option<f64>, defaults: &Defaults) -> Result<(), Invalid> {
        let (prefix, is_root) = (prefix(&queue), queue.path.is_empty());
        let key = |setting: &str| format!("{prefix}.{setting}");
        let names = |text: &str| {
            Ok(Vec::from_iter(
                text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from),
            ))
        };
        let children = self.take(&key("queues"), names)?.unwrap_or_default();
        require!(
            !is_root || !children.is_empty(),
            format!("{PREFIX}root.queues"),
            "is missing, so there is no queue; this is only a fragment of a configuration"
        );
        let is_small =
            prefix.matches('.').count() <= MAX_QUEUE_DEPTH && self.draft.queues.len() <= MAX_QUEUES;
        require!(is_small, &prefix, "is beyond {MAX_QUEUE_DEPTH} levels or {MAX_QUEUES} queues");
        require!(children.iter().all(|name| !name.contains('.')), key("queues"), "has a name with a dot");

        queue.is_leaf = children.is_empty();
        queue.submit = self.take(&key("acl_submit_applications"), access_list)?;
        queue.admin = self.take(&key("acl_administer_queue"), access_list)?;
        self.add_limits(&mut queue, &key, defaults)?;
        if queue.is_leaf {
            self.add_leaf_settings(&mut queue, &key, part, defaults)?;
        }
        let children = Vec::from_iter(children.iter().map(|name| queue.child(name)));
        let guarantees = self.guarantees(&children, &key("queues"), part)?;
        // A configuration has no table for the root, so its children take what they can.
        let inherited = if is_root { std::mem::take(&mut queue.keys) } else { Vec::new() };
        let is_shared = |(name, _): &&(&str, _)| matches!(*name, "limit" | "max_running_jobs");
        if let Some((name, _)) = inherited.iter().find(is_shared).filter(|_| children.len() > 1) {
            return Err(Invalid::new(
                "root",
                format_args!("ohm has no `{name}` on the root; put it on the queues below"),
            ));
        }
        self.draft.queues.push(queue);
        for (mut child, guarantee) in children.into_iter().zip(guarantees) {
            let own = if let Quantity::Percent(percent) = guarantee {
                part.map(|part| part * percent / 100.0)
            } else {
                None
            };
            child.set("guarantee", &guarantee);
            child.keys.extend(inherited.clone());
            self.add_queue(child, own, defaults)?;
        }
        Ok(())
    }

    fn guarantees(
        &mut self,
        siblings: &[Queue],
        place: &str,
        part: Option<f64>,
    ) -> Result<Vec<Quantity>, Invalid> {
        let take = |queue| self.take(&format!("{}.capacity", prefix(queue)), capacity);
        let capacities: Vec<_> = siblings.iter().map(take).collect::<Result<_, _>>()?;
        let (mut percents, mut weights, mut has_fixed) = (0.0, 0.0, false);
        for capacity in capacities.iter().flatten() {
            match capacity {
                Capacity::Percent(percent) => percents += percent,
                Capacity::Weight(weight) => weights += weight,
                Capacity::Fixed(_) => has_fixed = true,
            }
        }
        let modes = [percents > 0.0, weights > 0.0, has_fixed].into_iter().filter(|is_used| *is_used).count();
        require!(modes <= 1, place, "these queues mix percentages, weights and amounts in their `capacity`");
        let is_whole = weights > 0.0 || has_fixed || (percents - 100.0f64).abs() <= ROUNDING + 1e-9;
        let may_be_nothing = siblings.is_empty() || percents == 0.0 && part == Some(0.0);
        require!(
            is_whole || may_be_nothing,
            place,
            "the `capacity` of these queues adds up to {percents}, not 100"
        );
        let guarantee = |capacity| match capacity {
            Some(Capacity::Percent(percent)) => Quantity::Percent(percent),
            Some(Capacity::Weight(weight)) if weight > 0.0 => Quantity::Percent(100.0 * weight / weights),
            Some(Capacity::Fixed(amounts)) => amounts,
            _ => Quantity::Percent(0.0),
        };
        Ok(capacities.into_iter().map(guarantee).collect())
    }

    fn add_limits(
        &mut self,
        queue: &mut Queue,
        key: &dyn Fn(&str) -> String,
        defaults: &Defaults,
    ) -> Result<(), Invalid> {
        let limit = self.take(&key("maximum-capacity"), unless_lifted(quantity))?.flatten();
        if let Some(limit) = limit.filter(|limit| *limit != Quantity::Percent(100.0)) {
            queue.set("limit", &limit);
        }
        let usual = defaults.parallel.filter(|_| !queue.path.is_empty());
        if let Some(most) = self.take(&key("max-parallel-apps"), count)?.or(usual) {
            queue.set("max_running_jobs", most);
        }
        let lifetime = key("maximum-application-lifetime");
        if let Some(seconds) = self.take(&lifetime, number)?.filter(|seconds| *seconds > 0.0) {
            queue.set("max_time", decimal(seconds));
            self.draft.note(lifetime, "as `max_time` it bounds each task, and not the job");
        }
        if self.take(&key("state"), one_of(["RUNNING", "STOPPED"]))? == Some(true) {
            queue.set("stopped", true);
        }
        Ok(())
    }

    fn add_leaf_settings(
        &mut self,
        leaf: &mut Queue,
        key: &dyn Fn(&str) -> String,
        part: Option<f64>,
        defaults: &Defaults,
    ) -> Result<(), Invalid> {
        let factor = self.take(&key("user-limit-factor"), number)?.unwrap_or(defaults.user_factor);
        let user_percent =
            self.take(&key("minimum-user-limit-percent"), percent)?.unwrap_or(defaults.user_percent);
        if factor >= 0.0 {
            leaf.set("user_limit_factor", decimal(factor));
        }
        if user_percent < 100.0 {
            leaf.set("min_user_share", &Quantity::Percent(user_percent));
        }
        let by_part = (defaults.applications as f64 * part.unwrap_or(1.0) + 1e-6) as i64;
        let stated = self.take(&key("maximum-applications"), unless_lifted(count))?.flatten();
        let stated = stated.or(defaults.applications_per_queue);
        if stated.is_none() && part.is_none() {
            self.draft.note(
                key("maximum-applications"),
                "its part of the cell is unknown, so it has the whole cell's",
            );
        }
        let most = stated.unwrap_or(by_part);
        leaf.set("max_jobs", most);
        if (0.0..100.0).contains(&(factor * user_percent)) {
            leaf.set("user_max_jobs", (most as f64 * factor * user_percent / 100.0 + 1e-6) as i64);
        }
        let ordering =
            self.properties.get(&key("ordering-policy")).map(|own| one_of(["fifo", "fair"])(own.value));
        if let Some(Ok(is_fair)) = ordering {
            self.properties.remove(&key("ordering-policy"));
            leaf.set("ordering", if is_fair { "fair" } else { "fifo" });
        }
        Ok(())
    }

    fn add_users(&mut self) -> Result<(), Invalid> {
        let user_of = |key: &String| {
            let name = key.strip_prefix("user.")?.strip_suffix("max-parallel-apps")?;
            Some((key.clone(), name.strip_suffix('.').unwrap_or(UserSpec::OTHERS).to_owned()))
        };
        for (key, user) in Vec::from_iter(self.properties.keys().filter_map(user_of)) {
            let most = self.take(&key, count)?;
            self.draft.users.extend(most.map(|most| (user, most)));
        }
        Ok(())
    }

    fn add_mappings(&mut self) -> Result<(), Invalid> {
        let overrides = self.take("queue-mappings-override.enable", one_of(["false", "true"]))? == Some(true);
        let Some(mappings) = self.properties.remove("queue-mappings") else { return Ok(()) };
        for rule in mappings.value.split(',').map(str::trim).filter(|rule| !rule.is_empty()) {
            let (user, queue) = match Vec::from_iter(rule.split(':').map(str::trim))[..] {
                ["u", "%user", queue] => (ANYONE.into(), queue),
                ["u", user, queue] => (user.into(), queue),
                ["g", group, queue] => (format!("@{group}"), queue),
                _ => {
                    return Err(Invalid::new(
                        mappings.place(),
                        format_args!("{rule:?} is not u:USER:QUEUE or g:GROUP:QUEUE"),
                    ));
                }
            };
            let queue = queue.replace("%user", Mapping::USER);
            let queue =
                queue.replace("%primary_group", Mapping::GROUP).replace("%secondary_group", Mapping::GROUP);
            if queue.contains(Mapping::GROUP) {
                self.draft.note(
                    mappings.place(),
                    format_args!("{rule} takes the first of the user's groups that has a queue"),
                );
            }
            self.draft.map(&mappings.place(), &user, &queue, overrides);
        }
        Ok(())
    }

    fn note_the_rest(&mut self) -> Result<(), Invalid> {
        if self
            .properties
            .get("node-locality-delay")
            .is_some_and(|own| number(own.value).is_ok_and(|delay| delay <= 0.0))
        {
            self.properties.remove("node-locality-delay");
            self.draft.scheduler.push(("delay_scheduling", false.into()));
        }
        let queues =
            BTreeMap::from_iter(self.draft.queues.iter().map(|queue| (prefix(queue), queue.is_leaf)));
        let mut rest = Vec::from_iter(std::mem::take(&mut self.properties));
        rest.sort_by_key(|(_, property)| property.line);
        for (key, property) in rest {
            let owner = key
                .match_indices('.')
                .rev()
                .find_map(|(dot, _)| Some((queues.get(&key[..dot])?, &key[dot + 1..])));
            let (is_leaf, setting) = owner.map_or((true, &*key), |(is_leaf, setting)| (*is_leaf, setting));
            let last = setting.rsplit('.').next().unwrap_or(setting);
            let is_of_leaves =
                last.contains("user-limit") || ["maximum-applications", "ordering-policy"].contains(&last);
            let is_of_queues = is_of_leaves
                || last.contains("capacity")
                || last.starts_with("acl")
                || ["state", "queues"].contains(&last);
            let reason = match setting.contains('.') {
                true if is_of_queues && !setting.contains("label") && !setting.contains("template") => {
                    "it belongs to no listed queue, so YARN ignores it too"
                }
                false if is_of_leaves && !is_leaf => "it is carried over only for leaves",
                _ if may_restrict(setting, property.value) => {
                    return Err(Invalid::new(
                        property.place(),
                        "is not understood, and may be a limit or an access list; correct or remove it",
                    ));
                }
                _ => why_not(setting),
            };
            self.draft.note(property.place(), reason);
        }
        Ok(())
    }
}
