//! Owners, pruning, dry runs, history, rollback and the wait for agents.

use fuseboard_proto::v1::agent_message::Kind;
use fuseboard_proto::v1::agents_client::AgentsClient;
use fuseboard_proto::v1::{Ack, AgentMessage, Hello};
use serde_json::{Value, json};

use crate::harness::{Callers, Site, assert_has};

fn apply(site: &Site, policies: &str, options: &str) -> String {
    site.write("policies.yaml", &format!("policies: {policies}"));
    site.ok(&format!("apply policies.yaml {options}"))
}

fn policies(site: &Site) -> Value {
    site.json("get")["policies"].clone()
}

#[test]
fn another_owners_policy_is_changed_or_deleted_only_by_taking_it_over() {
    let (site, _server) = Site::serving();
    apply(&site, "{a: {}, b: {}}", "--owner billing");
    for command in ["apply policies.yaml", "apply policies.yaml --dry-run", "delete a"] {
        let message = site.fails(1, command);
        assert_has(&message, "the policy `a` belongs to `billing`, not to `default`");
        assert_has(&message, "--take-over");
    }
    site.ok("delete a --owner billing");
    site.ok("delete b --take-over");
    assert_eq!(policies(&site), json!({}));
}

#[test]
fn prune_deletes_only_the_owners_and_never_for_an_empty_file() {
    let (site, _server) = Site::serving();
    apply(&site, "{a: {}, b: {}}", "--owner billing");
    apply(&site, "{c: {}}", "");
    assert_eq!(
        apply(&site, "{a: {}}", "--owner billing --prune"),
        "- policy b\nApplied revision 3: 0 added, 0 changed, 1 deleted, 1 unchanged.\n"
    );
    site.write("empty.yaml", "policies: {}");
    assert_has(&site.fails(1, "apply empty.yaml --prune"), "hold nothing");
    assert_eq!(policies(&site), json!({"a": {}, "c": {}}));
}

#[test]
fn a_dry_run_shows_the_names_and_callers_that_a_change_reaches() {
    let (site, _server) = Site::serving();
    let below = "db/own: {timeout: 9s}, db/read: {callers: {batch: {deadline: 1m}}}";
    apply(&site, &format!("{{db: {{timeout: 2s}}, {below}}}"), "");
    let shown = apply(&site, "{db: {timeout: 1s}}", "--dry-run");
    assert_has(include_str!("../../../docs/rollouts.md"), &format!("```text\n{shown}```"));
}

#[test]
fn a_rollback_is_a_new_revision_for_one_owner_and_the_history_outlives_a_restart() {
    let (site, server) = Site::serving();
    apply(&site, "{a: {timeout: 1s}, b: {}}", "");
    apply(&site, "{a: {timeout: 2s}, c: {}}", "--prune -m 'bad idea'");
    apply(&site, "{other: {}}", "--owner search");
    server.kill();
    let _server = site.serve("");
    assert_has(&site.ok("rollback 1 --dry-run"), "1 to add, 1 to change, 1 to delete");
    let ended = site.run("rollback 1 -m undo");
    assert_has(&ended.stdout, "~ timeout: 2s -> 1s");
    assert_has(&ended.stderr, "`search` still differs");
    assert_eq!(policies(&site), json!({"a": {"timeout": "1s"}, "b": {}, "other": {}}));
    assert_eq!(site.json("get a --revision 2")["policies"]["a"]["timeout"], "2s");

    let history = site.ok("history");
    assert_has(&history, "oncall  default  ~a, +b, -c  (rollback to 1) undo");
    assert_has(&history, "oncall  default  ~a, -b, +c  bad idea");
    let newest = site.json("history --limit 1")["revisions"].clone();
    assert_eq!((&newest[0]["revision"], &newest[1]), (&json!(4), &Value::Null));
}

#[test]
fn a_rollback_hands_back_what_was_taken_over_and_takes_back_only_if_told() {
    let (site, _server) = Site::serving();
    apply(&site, "{a: {timeout: 1s}}", "--owner billing");
    apply(&site, "{a: {timeout: 2s}}", "--take-over");
    assert_has(&site.fails(1, "rollback 1 --owner billing"), "belongs to `default`");
    for options in ["--owner billing --take-over --dry-run", ""] {
        let shown = site.ok(&format!("rollback 1 {options}"));
        assert_has(&shown, "~ owner: default -> billing\n    ~ timeout: 2s -> 1s");
    }
}

#[test]
fn a_rollback_that_undoes_nothing_for_want_of_the_right_owner_fails() {
    let (site, _server) = Site::serving();
    apply(&site, "{a: {timeout: 1s}}", "--owner billing");
    apply(&site, "{a: {timeout: 2s}}", "--owner billing");
    for options in ["", "--wait", "--dry-run", "--owner biling"] {
        assert_has(&site.fails(1, &format!("rollback 1 {options}")), "belongs to `billing`");
    }
    site.ok("rollback 1 --owner billing");
    assert_has(&site.ok("rollback 1 --owner billing"), "Nothing to change");
}

#[test]
fn a_wait_without_its_equals_sign_and_a_limit_of_zero_are_refused() {
    let (site, _server) = Site::serving();
    site.write("policies.yaml", "policies: {a: {}}");
    assert_has(&site.fails(1, "apply policies.yaml --wait 2m"), "--wait=2m");
    assert_has(&site.fails(2, "events --limit 0"), "--limit");
}

#[test]
fn what_is_not_found_names_the_namespace() {
    let (site, _server) = Site::serving();
    for command in ["get a", "get --revision 3", "delete a", "rollback 3", "reset a"] {
        assert_has(&site.fails(1, &format!("{command} -n staging")), "namespace `staging`");
    }
}

#[test]
fn a_wait_ends_when_the_agents_have_the_revision() {
    let (site, _server) = Site::serving();
    site.apply("policies: {a: {}}");
    let _callers = Callers::connect(&site, 2);
    for (command, revision) in [("delete a", 2), ("rollback 1", 3), ("apply policies.yaml", 3)] {
        let ended = site.run(&format!("{command} --wait"));
        assert_eq!(
            (ended.code, ended.stderr),
            (Some(0), format!("2 agents have revision {revision}.\n"))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_fails_and_names_an_agent_that_is_silent_or_refuses() {
    let (site, _server) = Site::serving();
    site.apply("policies: {a: {}}");
    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    let send = |kind| sender.send(AgentMessage { kind: Some(kind) }).unwrap();
    send(Kind::Hello(Hello {
        service: "cart".into(),
        instance: "cart-7".into(),
        ..Hello::default()
    }));
    let channel = tonic::transport::Endpoint::new(site.url()).unwrap().connect().await.unwrap();
    let messages = tokio_stream::wrappers::UnboundedReceiverStream::new(receiver);
    let mut stream = AgentsClient::new(channel).attach(messages).await.unwrap().into_inner();
    stream.message().await.unwrap();

    let silent = site.run("apply policies.yaml --wait=200ms");
    assert_has(&silent.stderr, "1 agent lacks it:\n  cart cart-7: still on revision 0");
    send(Kind::Ack(Ack { revision: 1, refusal: "too new".into() }));
    let refused = site.run("apply policies.yaml --wait=1h");
    assert_has(&refused.stderr, "cart cart-7: refused it: too new");
    assert_eq!((silent.code, refused.code), (Some(1), Some(1)));
}

#[test]
fn completions_know_commands_and_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Site::new().ok(&format!("completions {shell}"));
        assert_has(&script, "rollback");
        assert_has(&script, "take-over");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_is_too_old_for_a_key_fails_the_wait_and_is_named() {
    use fuseboard_proto::v1::agent_message::Kind;
    use fuseboard_proto::v1::agents_client::AgentsClient;
    use fuseboard_proto::v1::{AgentMessage, Hello};
    use futures_util::{StreamExt, stream};

    let (site, _server) = Site::serving();
    let mut capabilities = fuseboard_core::policy::keys::capabilities();
    capabilities.retain(|it| it != "policy.breaker.ramp");
    let (service, instance, resources) = ("shop".into(), "old-1".into(), vec!["db/a".into()]);
    let hello = Hello { service, instance, resources, capabilities, ..Hello::default() };
    let messages = stream::iter([AgentMessage { kind: Some(Kind::Hello(hello)) }]);
    let channel = tonic::transport::Endpoint::from_shared(site.url()).unwrap().connect_lazy();
    let attached = AgentsClient::new(channel).attach(messages.chain(stream::pending())).await;

    site.apply("policies: { mail: { breaker: { ramp: 1s } }, db: { breaker: {} } }");
    assert_eq!(site.json("agents")["agents"][0]["unknown_keys"], serde_json::json!([]));
    site.write("ramp.yaml", "policies: { db: { breaker: { ramp: 1s } } }");
    let waited = site.run("apply ramp.yaml --wait");
    assert_eq!(waited.code, Some(1));
    assert_has(&waited.stderr, "shop old-1: too old for `breaker.ramp`");
    assert_has(&site.ok("agents"), "too old for `breaker.ramp`");
    drop(attached);
}
