//! Which server of a cluster should own which namespace. Every server works it out alike.

/// The server for a namespace without an owner, by rendezvous hashing.
pub fn preferred<'a>(
    namespace: &str,
    servers: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    servers.into_iter().max_by_key(|server| stable_hash(&[namespace, server]))
}

/// A hash that is the same in every process and release: FNV-1a, and a final mix.
pub fn stable_hash(parts: &[&str]) -> u64 {
    let fnv = parts.join("\0").bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    // FNV alone hardly mixes the last bytes, which is where servers' URLs differ.
    let mixed = (fnv ^ (fnv >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ (mixed >> 29)
}

/// A namespace that `me` should give up, given each namespace's owner. A move pauses the fleet's
/// decisions, so it is made only if it evens the load.
pub fn handover<'a>(me: &str, owners: &[(&'a str, &str)], servers: &[&str]) -> Option<&'a str> {
    let load = |server: &str| owners.iter().filter(|(_, owner)| *owner == server).count();
    let mine = load(me);
    let lighter: Vec<_> = servers.iter().copied().filter(|&it| load(it) + 2 <= mine).collect();
    let mut own = owners.iter().filter(|(_, owner)| *owner == me).map(|&(namespace, _)| namespace);
    own.find(|it| preferred(it, servers.iter().copied()).is_some_and(|to| lighter.contains(&to)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVERS: [&str; 3] = ["http://a:7117", "http://a:7118", "http://a:7119"];

    #[test]
    fn handovers_spread_what_one_server_took_and_then_stop() {
        let names: Vec<_> = (0..90).map(|n| format!("team-{n}")).collect();
        let mut owners: Vec<_> = names.iter().map(|name| (&**name, SERVERS[0])).collect();
        while let Some(moved) = SERVERS.iter().find_map(|me| handover(me, &owners, &SERVERS)) {
            let owner = owners.iter_mut().find(|(name, _)| *name == moved).unwrap();
            owner.1 = preferred(moved, SERVERS).unwrap();
        }
        for server in SERVERS {
            let load = owners.iter().filter(|(_, owner)| *owner == server).count();
            assert!((20..=40).contains(&load), "{server} has {load}");
        }
    }

    #[test]
    fn a_lone_namespace_stays_where_it_is() {
        assert!(SERVERS.iter().all(|me| handover(me, &[("default", me)], &SERVERS).is_none()));
    }
}
