//! Who may submit, where their jobs go, and how many run.

use ohm_cellstate::*;

use crate::fixture::*;

fn configure(f: &mut Fixture, queues: &[&str], users: &[&str], mappings: &[&str]) -> Result<(), Invalid> {
    let sharing = Sharing {
        queues: queues.iter().map(|keys| table(keys)).collect(),
        users: users.iter().map(|keys| table(keys)).collect(),
        mappings: mappings.iter().map(|keys| table(keys)).collect(),
        half_life: None,
    };
    let seat =
        Seat { name: "s".into(), queues: vec!["".into(), "default".into()], lending: Lending::ByWeight };
    f.step(|cell| cell.configure(&sharing, &[seat]))
}

fn cell(queues: &[&str], users: &[&str], mappings: &[&str]) -> Fixture {
    let mut f = Fixture::unconfigured();
    configure(&mut f, queues, users, mappings).unwrap();
    f.node("cpu=99");
    f
}

#[test]
fn a_list_on_the_queue_or_above_it_admits_a_user() {
    let queues = [
        "name = 'p', submit = ['@ops'], admin = ['boss']",
        "name = 'p.a', submit = ['ann']",
        "name = 'p.b'",
        "name = 'x', admin = ['boss']",
    ];
    let mut f = cell(&queues, &["name = 'oli', groups = ['ops']"], &[]);
    let mut admitted = |queue| {
        ["ann", "oli", "boss", "ops"].map(|user| f.try_submit(user, &[&format!("queue = '{queue}'")]).is_ok())
    };
    assert_eq!(
        ["p.a", "p.b", "x"].map(&mut admitted),
        [[true, true, true, false], [false, true, true, false], [true; 4]]
    );
    assert!(
        matches!(f.try_submit("bob", &["", "queue = 'p.a'"]), Err(Rejected::Forbidden(cause)) if cause.contains("\"p.a\""))
    );
}

#[test]
fn the_first_mapping_whose_queue_exists_decides() {
    let mappings = [
        "user = 'bot', queue = 'jail', override = true",
        "queue = 'users.{user}'",
        "queue = '{group}'",
        "user = '@guests', queue = 'jail'",
    ];
    let users = ["name = 'oli', groups = ['staff', 'ops']", "name = 'gus', groups = ['guests']"];
    let mut f = cell(
        &["name = 'jail'", "name = 'ops'", "name = 'users.ann'", "name = 'users.a.b'"],
        &users,
        &mappings,
    );
    let mut queue_of = |user, keys| {
        let job = f.submit_as(user, keys);
        f.state().layout().queue(f.job(job).queue).name.to_string()
    };
    assert_eq!(
        ["ann", "oli", "gus", "a.b"].map(|user| queue_of(user, "")),
        ["users.ann", "ops", "jail", "default"]
    );
    assert_eq!(["ann", "bot"].map(|user| queue_of(user, "queue = 'ops'")), ["ops", "jail"]);
    for (mapping, cause) in [
        ("queue = 'jial'", "did you mean `jail`"),
        ("queue = '{usr}'", "there is no queue"),
        ("queue = '{user}.{x}'", "only"),
    ] {
        let fault = configure(&mut Fixture::unconfigured(), &["name = 'jail'"], &[], &[mapping]).unwrap_err();
        assert!(fault.place.starts_with("mapping[0]") && fault.cause.contains(cause), "{fault}");
    }
}

#[test]
fn jobs_beyond_max_running_jobs_wait_their_turn_through_retries_restarts_and_reloads() {
    let (queue, users) =
        (|most| format!("name = 'default', max_running_jobs = {most}"), ["name = '*', max_running_jobs = 1"]);
    let mut f = cell(&[&queue(2)], &users, &[]);
    let jobs = [("ann", 0), ("ann", 0), ("bob", 0), ("cy", 0), ("di", 1)]
        .map(|(user, priority)| f.submit_as(user, &format!("priority = {priority}")));
    let ready =
        |f: &Fixture| jobs.map(|job| f.state().job(job).map_or(0, |job| job.ready_tasks(StageIndex(0))));
    assert_eq!(ready(&f), [1, 0, 1, 0, 0]);
    assert_eq!(f.refusal(jobs[1], 0), Some(Refusal::TaskGone));
    f.place(jobs[2], &[0]);
    f.end_all(jobs[2], Exit::Code(1));
    f.retry(jobs[2]).unwrap();
    assert_eq!(ready(&f), [1, 0, 0, 0, 1]);
    f.restart();
    f.cancel(jobs[3]);
    f.cancel(jobs[0]);
    assert_eq!(ready(&f), [0, 1, 0, 0, 1]);
    configure(&mut f, &[&queue(3)], &users, &[]).unwrap();
    assert_eq!(ready(&f), [0, 1, 1, 0, 1]);
}

#[test]
fn a_job_that_waits_for_another_takes_no_place_from_it() {
    let mut f = cell(&["name = 'default', max_running_jobs = 1, user_max_jobs = 2"], &[], &[]);
    let jobs = f.try_submit("ann", &["after = ['first']", "name = 'first'"]).unwrap();
    assert!(matches!(f.try_submit("ann", &[""]), Err(Rejected::Full(_))));
    for job in jobs.into_iter().rev() {
        f.place(job, &[0]);
        f.end_all(job, Exit::SUCCESS);
    }
    assert!(f.try_submit("ann", &["", ""]).is_ok() && f.try_submit("bob", &[""]).is_ok());
}

#[test]
fn a_job_that_no_node_could_hold_takes_no_place_until_one_can() {
    let mut f = cell(&["name = 'default', max_running_jobs = 1"], &[], &[]);
    let jobs = [f.submit("cpu = 100"), f.start("", &[0]), f.submit("")];
    f.node("cpu=100");
    assert!(!f.job(jobs[0]).is_under_way());
    f.end_all(jobs[1], Exit::SUCCESS);
    assert_eq!([jobs[0], jobs[2]].map(|job| f.job(job).is_under_way()), [true, false]);
}

#[test]
fn a_guarantee_is_unreclaimable_if_others_can_keep_its_room() {
    for (own, others, is_exposed) in [
        ("", "", true),
        ("preempt = true", "", false),
        ("", "max_time = '1h'", false),
        ("", "limit = '70%'", false),
        ("", "limit = '71%'", true),
    ] {
        let f = cell(
            &[&format!("name = 'p.a', guarantee = '30%', {own}"), &format!("name = 'default', {others}")],
            &[],
            &[],
        );
        let names = Vec::from_iter(f.state().layout().unreclaimable().iter().map(|queue| &*queue.name));
        assert_eq!(names, if is_exposed { &["p"][..] } else { &[] }, "{own} {others}");
    }
}
