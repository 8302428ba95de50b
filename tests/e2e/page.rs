//! The web page, in a real browser. It is worked by the keyboard alone.

use rustix::process::Signal;
use serde_json::json;

use crate::browser::Browser;
use crate::cluster::Cluster;
use crate::text::HOSTILE;

const CONFIG: &str = r#"
queue = [{ name = "teams.ads", limit = "50%" }, { name = "teams.search", weight = 2 }]
scheduler = [{ name = "batch", policy = "fair", queues = ["default", "teams"] }]
"#;
const HOSTILE_AS_SHOWN: &str = r"\u{1b}[2J\u{9b}2J forged\u{202e}<img src=x onerror=alert(1)>";

fn link(c: &Cluster, token: &str) -> String {
    let ran = c.finish(c.command("ui").env("OHM_TOKEN", token));
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    ran.stdout.trim().into()
}

fn signed_in(c: &Cluster) -> Browser {
    let mut page = Browser::start();
    page.open(c.ok("ui").trim());
    page.await_text(".bar", "admin");
    page
}

fn assert_sound(page: &mut Browser, c: &Cluster) {
    let server = c.access("access.json").0 + "/";
    assert_eq!(page.requests().into_iter().find(|url| !url.starts_with(&server)), None);
    assert_eq!(page.faults().first(), None);
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_a_cell_and_acts_on_it() {
    let (mut c, _agent) = Cluster::with_node(CONFIG, "--cpu 4 --memory 8Gi --label zone=a");
    let mut page = signed_in(&c);
    for scene in
        [text_stays_text, a_job_is_explained_cancelled_and_retried, a_node_is_drained, queues_form_a_tree]
    {
        scene(&c, &mut page);
    }
    a_hidden_tab_rests(&c, &mut page);
    an_outage_is_shown_and_outlasted(&mut c, &mut page);
    each_role_gets_its_own_buttons(&c, &mut page);
    assert_sound(&mut page, &c);
    let parsed = "try { document.body.innerHTML = '<b>' } catch (error) { error.name }";
    assert_eq!(page.eval(parsed), "TypeError");
}

fn text_stays_text(c: &Cluster, page: &mut Browser) {
    let script = r#"echo "$0"; printf '</pre><script>alert(2)</script>\377\n' >&2; test $OHM_ATTEMPT = 2"#;
    let job = json!({ "name": HOSTILE, "retries": 1, "command": ["sh", "-c", script, HOSTILE] });
    c.write("job.json", job.to_string());
    c.ok("run job.json");
    page.choose("Jobs");
    page.await_text("tbody", HOSTILE_AS_SHOWN);
    assert_eq!(page.count("main img"), 0);
    page.choose("1");
    page.await_text("h1", HOSTILE_AS_SHOWN);
    page.await_text("[data-stream=stdout]", &format!("attempt 2 · stdout {HOSTILE_AS_SHOWN}"));
    page.await_text("[data-stream=stderr]", "</pre><script>alert(2)</script>\u{fffd}");
    assert_eq!(page.count("main img, main script"), 0);

    let bars = "[...document.querySelectorAll('.attempt')]";
    assert_eq!(page.eval(&format!("{bars}.map(bar => bar.dataset.state)")), json!(["failed", "succeeded"]));
    assert_eq!(page.eval(&format!("{bars}[0].offsetLeft < {bars}[1].offsetLeft")), true);
    page.go("#/jobs/%3Cimg src=x%3E%");
    page.await_text(".fault", "is not ID");
    assert_eq!(page.count("main img"), 0);
}

fn a_job_is_explained_cancelled_and_retried(c: &Cluster, page: &mut Browser) {
    let job = c.submit("--queue teams.ads -n 3 -- sh: echo began $OHM_TASK_INDEX; sleep 600");
    c.await_counts(job, [1, 2, 0, 0, 0]);
    page.choose("Jobs");
    page.type_in("input", &job.to_string());
    page.press("Enter");
    page.await_text("[aria-label='Why it waits']", r#"queue "teams.ads" is limited to 2 cpu"#);
    page.await_text(".logs", "began 1");

    page.choose("Cancel");
    page.await_text("dialog", "Cancel job 2?");
    page.press("Escape");
    page.until("!document.querySelector('dialog') && document.activeElement.innerText === 'Cancel'");
    assert_eq!(c.counts(job), [1, 2, 0, 0, 0]);
    page.press("Enter");
    page.choose("Cancel job 2");
    c.await_counts(job, [0, 0, 0, 0, 3]);
    page.choose("Retry");
    c.await_counts(job, [1, 2, 0, 0, 0]);
    page.await_text(".outcome", "Retrying job 2");
    page.until("document.querySelectorAll('.attempt').length === 4");
}

fn a_node_is_drained(c: &Cluster, page: &mut Browser) {
    page.choose("Cell");
    page.await_text(".tiles", "CPU 50% 2 of 4");
    page.focus("canvas");
    page.await_text(".readout", "n1 ready · 2 tasks · CPU 50%");
    page.press("Enter");
    page.await_text("[aria-label=n1]", "zone=a");
    page.choose("Drain");
    page.focus("dialog input");
    page.eval("document.activeElement.click()");
    page.choose("Drain node n1");
    c.await_counts(2, [3, 0, 0, 0, 0]);
    page.await_text("[aria-label=n1]", "No task runs here");
    page.choose("Resume");
    c.await_counts(2, [1, 2, 0, 0, 0]);
}

fn queues_form_a_tree(_: &Cluster, page: &mut Browser) {
    page.choose("Queues");
    page.await_text("tbody", "ads 50% 50% 75% – 50% 1 1 2 1 batch");
    page.choose("teams");
    page.until("!document.querySelector('tbody').innerText.includes('ads')");
    page.press("Enter");
    page.choose("ads");
    page.await_text("tbody", "2 running, 1 pending");
    assert_eq!(page.count("tbody tr"), 1);
}

fn a_hidden_tab_rests(c: &Cluster, page: &mut Browser) {
    page.hidden(|page| {
        let before = page.requests().len();
        c.submit("--queue teams.ads --name meanwhile -- true");
        // Longer than the pause between two calls.
        std::thread::sleep(std::time::Duration::from_millis(2500));
        assert_eq!(page.requests().len(), before);
    });
    page.await_text("tbody", "meanwhile");
}

fn an_outage_is_shown_and_outlasted(c: &mut Cluster, page: &mut Browser) {
    let address = c.access("access.json").0.replace("http://", "");
    let mut server = c.server.take().unwrap();
    server.signal(Signal::TERM);
    server.exit_status();
    page.await_text(".away", "The server is away");
    assert!(page.text("tbody").contains("meanwhile"));
    c.server = Some(c.daemon(&format!("serve --no-agent --config config.toml --listen {address}")));
    c.submit("--queue teams.ads --name afterwards -- true");
    page.await_text("tbody", "afterwards");
    page.until("!document.querySelector('.away p')");
}

fn each_role_gets_its_own_buttons(c: &Cluster, page: &mut Browser) {
    for role in ["viewer", "user"] {
        let token = c.ok(&format!("token create a-{role} --role {role}"));
        page.open(&link(c, token.trim()));
        page.await_text(".bar", &format!("a-{role} {role}"));
        page.go("#/?node=n1");
        page.await_text("[aria-label=n1]", "zone=a");
        assert_eq!(page.count("main button"), 0);
        page.go("#/jobs/2");
        page.await_text("[aria-label=Logs]", "Only the owner");
        assert_eq!(page.count("main button"), 0);
        assert!(!page.text("main").contains("echo began"));
    }
    c.ok("token revoke a-user");
    page.await_text("main", "Your session has ended");

    let link = c.ok("ui");
    page.open(link.trim());
    page.choose("Sign out");
    page.await_text("main", "Run ohm ui in a terminal");
    assert_eq!(page.eval("[location.hash, localStorage.length]"), json!(["#/", 0]));
    page.open(link.trim());
    page.await_text("main", "That link did not sign you in");
}

#[test]
#[ignore = "needs Chromium"]
fn a_huge_cell_makes_a_small_page() {
    let c = Cluster::serving("");
    let _nodes = c.agent("--name n --simulate 10000 --cpu 2 --memory 4Gi");
    let job = c.submit("-n 1000000 --estimate 1h -- true");
    c.await_counts(job, [980_000, 20_000, 0, 0, 0]);
    let mut page = signed_in(&c);
    let assert_small = |page: &mut Browser| assert!(page.count("*") < 1000);

    page.await_text(".tiles", "Nodes 10,000 all ready CPU 100% 20,000 of 20,000");
    page.focus("canvas");
    page.press("End");
    page.press("ArrowLeft");
    page.await_text(".readout", "n-9998 ready · 2 tasks · CPU 100%");
    let pixel = "[...document.querySelector('canvas').getContext('2d').getImageData(1, 1, 1, 1).data]";
    assert_eq!(page.eval(pixel), json!([0x25, 0x63, 0xc9, 0xff]));
    let dark = json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
    page.call("Emulation.setEmulatedMedia", dark);
    page.until(&format!("{pixel}[0] === 0x5b"));
    assert_small(&mut page);
    page.type_in("input", "n-123");
    page.until("document.querySelector('canvas').ariaLabel.startsWith('Map of 11 nodes')");

    page.go(&format!("#/jobs/{job}"));
    page.await_text(".reasons", "1.20000 and 979,999 more");
    page.choose("Next");
    page.await_text(".timeline", "1.99 running");
    page.type_in("input", "999,990");
    page.press("Enter");
    page.await_text(".timeline", "1.999999 pending");
    assert_small(&mut page);

    page.choose("Schedulers");
    page.await_text("tbody", "20,000");
    page.until("document.querySelectorAll('.plot svg').length === 4");
    assert_sound(&mut page, &c);
}

#[test]
#[ignore = "needs Chromium"]
fn lost_races_are_plotted_and_listed() {
    let scheduler = |name: &str| {
        format!(
            "[[scheduler]]\nname = '{name}'\npolicy = 'fifo'\nqueues = ['{name}']\navoid_conflicts = false\nthreads = 2\n"
        )
    };
    let c = Cluster::serving(&(scheduler("default") + &scheduler("other") + "[[queue]]\nname = 'other'"));
    let _nodes = c.agent("--name n --simulate 200 --cpu 4");
    let mut page = signed_in(&c);
    let job = |queue| json!({ "queue": queue, "count": 400, "command": ["true"], "estimate": "300ms" });
    c.write(
        "jobs.json",
        json!({ "job": (["default", "other"].repeat(2).into_iter().map(job).collect::<Vec<_>>()) })
            .to_string(),
    );
    page.choose("Schedulers");
    // A plot starts with the first sample, so races that came before it would not show.
    page.until("document.querySelector('.plot svg')");
    crate::cluster::eventually("a race is lost", || {
        c.ok("run jobs.json");
        c.metric("ohm_transactions_total{result=\"conflict\"") > 0.0
    });
    let worst = &c.json("conflicts")[0];
    let reason = worst["reason"].as_str().unwrap().replace('_', " ");
    page.await_text("[aria-label='Who lost to whom']", &reason);
    page.until("[...document.querySelectorAll('.plot:first-child path')].some(line => line.getBBox().y < 1)");
    assert_sound(&mut page, &c);
}
