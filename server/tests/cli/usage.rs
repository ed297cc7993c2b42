//! What all commands share: exit statuses, a missing server, and where text goes.

use crate::harness::{Callers, Process, Site, assert_has, eventually};

const NEED_A_SERVER: [&str; 9] = [
    "apply policies.yaml",
    "get",
    "delete payments",
    "status",
    "watch",
    "force payments open --for 1m",
    "reset payments",
    "agents",
    "instances",
];

#[test]
fn without_a_server_every_command_says_so_and_names_the_address() {
    let site = Site::new();
    site.write("policies.yaml", "policies: { payments: { timeout: 1s } }");
    for command in NEED_A_SERVER {
        let message = site.fails(1, command);
        assert_has(&message, &format!("cannot reach a Fuseboard server at {}", site.url()));
        assert_has(&message, "fuseboard serve");
    }
}

#[test]
fn a_server_that_never_answers_is_given_up_on() {
    let (site, _listener) = Site::silent();
    site.write("policies.yaml", "policies: { payments: { timeout: 1s } }");
    for command in NEED_A_SERVER {
        let message = site.fails(1, &format!("{command} --connect-timeout 100ms"));
        assert_has(&message, &format!("{}: no answer within 100ms", site.url()));
    }
}

#[test]
fn the_first_server_that_answers_is_used_and_needs_no_scheme() {
    let (dead, (site, _server)) = (Site::new(), Site::serving());
    let agents = dead.json(&format!("agents --server {},{}", dead.url(), site.address));
    assert_eq!(agents["agents"], serde_json::json!([]));
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_cause() {
    let site = Site::new();
    for (command, cause) in [
        ("", "Usage"),
        ("stats", "status"),
        ("status -o xml", "table, yaml, json"),
        ("apply", "PATH"),
        ("apply policies.yaml --exit-code", "--dry-run"),
        ("force payments open", "--forever"),
        ("force payments open --for 1m --forever", "cannot be used with"),
        ("force payments open --for 10", "unit"),
        ("force payments open --for 0s", "longer than zero"),
        ("force payments closed --forever", "open, disabled"),
        ("reset ''", "cannot be empty"),
        ("instances payments --override down", "<ID>"),
        ("instances payments a --override gone", "out_of_service, down, up"),
        ("instances payments a --override up --clear-override", "cannot be used with"),
        ("instances payments a --message why", "--override"),
        ("serve --listen 7", "HOST:PORT"),
        (&format!("status --server ftp://{}", site.address), "https://HOST:PORT"),
    ] {
        assert_has(&site.fails(2, command), cause);
    }
}

#[test]
fn a_reader_that_has_gone_ends_a_command_quietly() {
    let (site, _server) = Site::serving();
    site.apply("policies: { payments: { timeout: 1s } }");
    site.write("policies.yaml", "policies: { payments: { timeout: 2s } }");
    let into_closed_pipe = |arguments| {
        let mut command = site.command(arguments);
        command.stdout(std::io::pipe().unwrap().1);
        Process::start(command).wait()
    };
    for command in ["get", "status -o json", "watch"] {
        let ended = into_closed_pipe(command);
        assert_eq!(ended.code, Some(0), "{command}: {}", ended.stderr);
        assert!(!ended.stderr.contains("error"), "{command}: {}", ended.stderr);
    }
    assert_eq!(into_closed_pipe("apply policies.yaml --dry-run --exit-code").code, Some(3));
}

#[test]
fn nobodys_text_reaches_the_terminal_as_a_control_sequence() {
    let (site, _server) = Site::serving();
    let message = "a\u{1b}[2Jb\nforged\u{9b}\u{202e}";
    let callers = Callers::connect(&site, 1);
    eventually("the failure is reported", || {
        callers.guards[0].try_acquire().unwrap().failure(message);
        site.status("payments")["traffic"]["failed"] != 0
    });
    site.ok("force payments open --forever --message 'one\nforged'");
    let watch = site.spawn("watch");
    for text in [
        site.ok("status"),
        site.ok("status -o json"),
        site.ok("status -o yaml"),
        watch.stdout.next(),
        site.fails(1, &format!("apply '{message}'")),
    ] {
        assert_has(&text, "forged");
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text:?}");
    }
    assert_eq!(site.ok("status").lines().count(), 2);
}
