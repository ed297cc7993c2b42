use fuseboard_proto::v1::*;
use tonic::Code;

use crate::support::{Agent, Board, bulky, hello, request, until};

fn breaker(adjust: impl FnOnce(&mut policy::Breaker)) -> ApplyRequest {
    let mut request = request("{db: {breaker: {}}, fine: {timeout: 1s}}");
    adjust(request.policies.get_mut("db").unwrap().breaker.as_mut().unwrap());
    request
}

#[tokio::test]
async fn an_impossible_value_is_refused_by_name_and_changes_nothing() {
    let board = Board::start().await;
    board.apply("{db: {timeout: 2s}}").await;
    let before = board.get().await;
    let rates = [150.0, 0.5, f64::NAN]
        .map(|rate| ("failure_rate", breaker(|b| b.failure_rate = Some(rate))));
    let window = ("window_calls", breaker(|b| b.window_calls = Some(0)));
    for (field, request) in rates.into_iter().chain([window]) {
        let error = board.send(request).await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.message().contains(&format!("policies.db.breaker.{field}")), "{error}");
    }
    assert_eq!(board.get().await, before);
}

#[tokio::test]
async fn a_window_smaller_than_its_minimum_trips_when_it_is_full() {
    let board = Board::start().await;
    board.apply("{db: {breaker: {window_calls: 5, minimum_calls: 10, open_for: 1m}}}").await;
    let (mut first, mut second) = (board.agent(&["db"]).await, board.agent(&["db"]).await);
    first.report("db", 2, 2).await;
    second.report("db", 2, 2).await;
    first.flush("a").await;
    second.flush("b").await;
    assert!(!second.sees_open("db"));
    second.report("db", 1, 1).await;
    first.obey().await;
    assert!(first.sees_open("db"));
}

#[tokio::test]
async fn apply_tells_what_it_did_and_a_repeat_makes_no_revision() {
    let board = Board::start().await;
    board.apply("{a: {timeout: 1s}, b: {timeout: 1s}}").await;
    let second = request("{a: {timeout: 1s}, b: {timeout: 2s}, c: {}}");
    let dry = board.send(ApplyRequest { dry_run: true, ..second.clone() }).await.unwrap();
    assert_eq!((dry.revision, board.get().await.policies.len()), (1, 2));

    let done = board.send(second.clone()).await.unwrap();
    assert!(dry.resolved.iter().any(|change| change.name == "b"));
    assert_eq!(done, ApplyResponse { revision: 2, resolved: Vec::new(), ..dry });
    let kinds: Vec<_> = done.policies.iter().map(PolicyChange::kind).collect();
    assert_eq!(kinds, [ChangeKind::Unchanged, ChangeKind::Changed, ChangeKind::Added]);
    assert_eq!(done.policies[1].before.as_ref(), second.policies.get("a"));
    assert_eq!(board.send(second).await.unwrap().revision, 2);
}

#[tokio::test]
async fn of_writers_that_expect_the_same_revision_one_wins() {
    let board = Board::start().await;
    let write =
        |n| ApplyRequest { expected_revision: Some(0), ..request(&format!("{{p{n}: {{}}}}")) };
    let results = futures_util::future::join_all((0..8).map(|n| board.send(write(n)))).await;
    let refused = results.iter().filter_map(|result| result.as_ref().err());
    assert_eq!(refused.map(tonic::Status::code).collect::<Vec<_>>(), [Code::Aborted; 7]);
    assert_eq!(board.get().await.policies.len(), 1);
}

#[tokio::test]
async fn a_delete_reaches_agents_and_a_second_finds_nothing() {
    let board = Board::start().await;
    board.apply("{a: {}, b: {}}").await;
    let mut agent = board.agent(&[]).await;
    let delete = DeleteRequest { name: "a".into(), ..Default::default() };
    board.policies().delete(delete.clone()).await.unwrap();
    let update = PolicyUpdate { revision: 2, deleted: vec!["a".into()], ..Default::default() };
    assert_eq!(agent.obey().await.policies, Some(update));
    assert_eq!(board.policies().delete(delete).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn pages_hold_policies_then_alerts_of_one_revision_through_a_restart() {
    let (board, _) = crate::alerts::board(false, &[]).await;
    let all =
        request("{a: {}, b: {}, c: {}}\nalerts: {a: {resource: a, state: open, notify: [ops]}}");
    board.send(ApplyRequest { owner: "team".into(), ..all.clone() }).await.unwrap();
    let board = board.restart().await;
    let page = async |page_token| {
        let request = GetRequest { page_size: 2, page_token, ..Default::default() };
        board.policies().get(request).await.map(tonic::Response::into_inner)
    };
    let first = page(String::new()).await.unwrap();
    let second = page(first.next_page_token.clone()).await.unwrap();
    assert_eq!(
        first.policies.keys().chain(second.policies.keys()).collect::<Vec<_>>(),
        ["a", "b", "c"]
    );
    assert_eq!((&second.alerts, &*second.next_page_token), (&all.alerts, ""));
    assert_eq!((&*first.policy_owners["a"], &*second.alert_owners["a"]), ("team", "team"));

    board.apply("{d: {}}").await;
    assert_eq!(page(first.next_page_token).await.unwrap_err().code(), Code::Aborted);
    assert_eq!(page("nonsense".into()).await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn a_resolved_policy_has_what_it_inherits_and_the_defaults() {
    let board = Board::start().await;
    board.apply("{db: {breaker: {probes: 7}, callers: {batch: {breaker: {probes: 1}}}}}").await;
    let get = async |resolved, service: &str| {
        let name = "db/shard".into();
        let request = GetRequest { name, resolved, service: service.into(), ..Default::default() };
        let mut page = board.policies().get(request).await?.into_inner();
        let breaker = page.policies.remove("db/shard").unwrap().breaker.unwrap();
        Ok::<_, tonic::Status>((breaker.probes, breaker.minimum_calls))
    };
    assert_eq!(get(true, "").await.unwrap(), (Some(7), Some(20)));
    assert_eq!(get(true, "batch").await.unwrap(), (Some(1), Some(20)));
    assert_eq!(get(false, "").await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn the_write_past_two_mebibytes_is_refused_and_a_new_agent_gets_all_the_rest() {
    let board = Board::start().await;
    board.send(bulky(0..250, 0)).await.unwrap();
    board.send(bulky(250..500, 0)).await.unwrap();
    let error = board.send(bulky(500..750, 0)).await.unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert!(error.message().contains("2 MiB"), "{error}");
    assert!(board.agent(&[]).await.policies == bulky(0..500, 0).policies);
}

#[tokio::test]
async fn writers_that_hang_up_leave_memory_and_disk_alike() {
    let board = Board::start().await;
    for n in 0..40 {
        let patience = std::time::Duration::from_micros(250 * n as u64);
        let _abandoned = tokio::time::timeout(patience, board.send(bulky(n..n + 1, 0))).await;
    }
    board.apply("{last: {}}").await;
    let before = board.get().await;
    assert_eq!(before.policies.len() as u64, before.revision);
    assert!(board.restart().await.get().await == before);
}

#[tokio::test]
async fn namespaces_are_apart_and_bounded_and_only_used_ones_take_a_place() {
    let board = Board::start().await;
    let join = async |namespace: String| {
        Agent::connect(board.channel.clone(), Hello { namespace, ..hello(&[]) }).await
    };
    let mut agents = Vec::new();
    for n in 0..999 {
        let read = GetRequest { namespace: format!("read-{n}"), ..Default::default() };
        board.policies().get(read).await.unwrap();
        agents.push(join(format!("n{n:03}")).await.unwrap());
    }
    board.apply("{db: {}}").await;
    assert_eq!(agents[0].obey().await.policies.unwrap().revision, 0);
    assert_eq!(join("extra".into()).await.unwrap_err().code(), Code::ResourceExhausted);
    drop(agents);
    until(async || join("extra".into()).await.is_ok()).await;
    assert_eq!(board.get().await.revision, 1);
}

#[tokio::test]
async fn a_client_cannot_drop_a_key_that_it_is_too_old_to_know() {
    let board = Board::start().await;
    board
        .apply("{a: {throttle: {}}, b: {callers: {web: {priority: critical}}}, c: {retry: {}}}")
        .await;
    let old = |policies| ApplyRequest { capabilities: Vec::new(), ..request(policies) };
    for (policies, key) in [("{a: {}}", "`throttle`"), ("{b: {}}", "`priority`")] {
        let refusal = board.send(old(policies)).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert!(refusal.message().contains(key), "{refusal}");
    }
    let harmless = old("{a: {timeout: 1s, throttle: {}}, c: {}}");
    assert_eq!(board.send(harmless).await.unwrap().revision, 2);
    assert_eq!(board.send(request("{a: {}, b: {}}")).await.unwrap().revision, 3);
}
