//! Instances that die or are cut off, and servers that go away.

use std::time::{Duration, Instant};

use fuseboard_agent::Agent;
use fuseboard_agent::registry::{Discovery, Instance, Listing, Registration};
use fuseboard_proto::v1::CancelRequest;
use fuseboard_proto::v1::registry_client::RegistryClient;
use fuseboard_tests::{Plane, Relay, soon, until};

use super::{is_trusted, until_listed};

const LEASE: Duration = Duration::from_millis(1_500);
const PROTECTION: Duration = Duration::from_secs(3);

/// Instances with the ports in `ports`, each with an agent of its own.
fn instances(relay: &Relay, ports: std::ops::Range<u16>) -> Vec<Listing> {
    let start = |port| {
        let agent = Agent::builder("payments").no_cache().server(relay.url()).namespace("default");
        let own = Registration::new("127.0.0.1", port).lease(LEASE / 3, LEASE);
        let listing = agent.start().unwrap().register(own).unwrap();
        listing.up();
        listing
    };
    ports.map(start).collect()
}

async fn watch(plane: &Plane, count: usize) -> Discovery {
    let found = plane.agent("shop").await.discover("payments").unwrap();
    all_trusted(&found, count).await;
    found
}

async fn all_trusted(found: &Discovery, count: usize) {
    until_listed("all are up", found, |all| all.len() == count && all.iter().all(is_trusted)).await;
}

/// Stops `dead` instances for good beside `live` ones. Returns how many were stale at once, and how
/// long the last stayed listed.
async fn outlive(live: u16, dead: u16) -> (usize, Duration) {
    let plane = Plane::start_with(|options| options.self_preservation(PROTECTION)).await;
    let doomed = Relay::start(Some(plane.addr())).await;
    let _all = (instances(&plane.relay, 1..1 + live), instances(&doomed, 100..100 + dead));
    let mut found = watch(&plane, (live + dead).into()).await;
    let (cut, mut stale) = (Instant::now(), 0);
    doomed.point_at(None);
    loop {
        let all = soon("the dead are evicted", found.changed()).await;
        assert_eq!(all.iter().filter(|it| it.port() < 100).count(), usize::from(live));
        stale = stale.max(all.iter().filter(|it| it.is_stale()).count());
        if all.len() == usize::from(live) {
            return (stale, cut.elapsed());
        }
    }
}

#[tokio::test]
async fn many_deaths_at_once_are_stale_until_the_protection_ends() {
    let (stale, listed_for) = outlive(4, 6).await;
    assert_eq!(stale, 6);
    assert!(listed_for > PROTECTION, "{listed_for:?}");
}

#[tokio::test]
async fn one_death_of_two_is_evicted_without_protection() {
    assert_eq!(outlive(1, 1).await.0, 0);
}

#[tokio::test]
async fn an_instance_that_was_cut_off_is_suspect_then_evicted_then_listed_again() {
    let plane = Plane::start().await;
    let network = Relay::start(Some(plane.addr())).await;
    let _listing = instances(&network, 1..2);
    let found = watch(&plane, 1).await;
    network.point_at(None);
    until_listed("it is suspect", &found, |all| all.iter().any(Instance::is_suspect)).await;
    until_listed("it is evicted", &found, <[_]>::is_empty).await;
    network.point_at(Some(plane.addr()));
    all_trusted(&found, 1).await;
}

#[tokio::test]
async fn a_renewal_that_is_not_found_registers_again_on_the_same_stream() {
    let plane = Plane::start().await;
    let network = Relay::start(Some(plane.addr())).await;
    let listings = instances(&network, 1..2);
    let _found = watch(&plane, 1).await;
    let (service, id) = ("payments".into(), listings[0].id().into());
    let request = CancelRequest { service, id, ..Default::default() };
    let mut registry = RegistryClient::new(plane.channel());
    registry.cancel(request.clone()).await.unwrap();
    until("it is there to cancel again", async || registry.cancel(request.clone()).await.is_ok())
        .await;
    assert_eq!(network.accepted(), 1);
}

#[tokio::test]
async fn no_watcher_sees_fewer_instances_when_the_server_is_down_for_longer_than_a_lease() {
    let mut plane = Plane::start().await;
    let _listings = instances(&plane.relay, 1..11);
    let mut old = watch(&plane, 10).await;
    old.changed().await;
    plane.stop().await;
    assert!(tokio::time::timeout(LEASE * 3 / 2, old.changed()).await.is_err());
    assert_eq!(old.preferred().len(), 10);

    plane.restart().await;
    // The instances cannot register again, so this list is the store's.
    plane.relay.point_at(None);
    let agent =
        Agent::builder("new").no_cache().server(plane.addr().to_string()).namespace("default");
    let mut new = agent.start().unwrap().discover("payments").unwrap();
    assert_eq!(soon("the first list comes", new.changed()).await.len(), 10);
    plane.relay.point_at(Some(plane.addr()));
    let lost_one = async { while old.changed().await.len() == 10 {} };
    assert!(tokio::time::timeout(2 * LEASE, lost_one).await.is_err());
    all_trusted(&new, 10).await;
}

#[tokio::test]
async fn a_server_without_the_store_does_not_empty_the_list() {
    let (plane, blank) = (Plane::start().await, Plane::start().await);
    let network = Relay::start(Some(plane.addr())).await;
    let _old = instances(&network, 1..3);
    let agent = plane.agent("shop").await;
    let found = agent.discover("payments").unwrap();
    all_trusted(&found, 2).await;

    let revision = blank.apply("policies: { db: {} }").await;
    plane.relay.point_at(Some(blank.addr()));
    until("it has the other server", async || agent.revision() == Some(revision)).await;
    soon("a later watch is answered", agent.discover("stock").unwrap().ready()).await;
    assert_eq!(found.instances().len(), 2);
    let _new = instances(&plane.relay, 9..10);
    all_trusted(&found, 3).await;
    // The old ones never register there, and go after a lease.
    all_trusted(&found, 1).await;
}
