//! Narrows rules to a step's requests, such that every request stays with the rule that had it.
//!
//! The most specific match wins, wherever it stands. So `GET /` for a mirror outranks a neighbour's
//! `/` with a header, and would take its requests. The neighbour then gets a copy of its own, for `GET /`
//! with that header, which outranks ours again.

use super::requests::{Path, Requests};

/// Far more than a route has room for. It bounds the work on one with many overlapping matches.
const MOST_COPIES: usize = 256;

/// A match, and the index of its rule.
type Placed<'a> = (usize, &'a Requests);

/// Gateway API's order. It leaves patterns open, and most gateways put them above any prefix.
fn rank((rule, it): Placed) -> impl Ord + use<> {
    let path = match &it.path {
        Path::Prefix(path) => (0, path.len()),
        Path::Opaque(_) => (1, 0),
        Path::Exact(_) => (2, 0),
    };
    (
        path,
        it.method.is_some(),
        it.headers.len(),
        it.query.len(),
        std::cmp::Reverse(rule),
    )
}

/// Traefik adds up points, so there a method outweighs nine headers, or nine characters of path.
fn points((rule, it): Placed) -> i64 {
    let count = |count: usize| i64::try_from(count).unwrap_or(0);
    let path = match &it.path {
        Path::Prefix(path) if path.is_empty() => 1,
        Path::Prefix(path) => 10_000 + 100 * count(path.len()),
        Path::Opaque(it) => 10_000 + 100 * count(it["value"].as_str().map_or(0, str::len)),
        Path::Exact(_) => 100_000,
    };
    path + 1000 * i64::from(it.method.is_some())
        + 100 * count(it.headers.len())
        + 10 * count(it.query.len())
        - count(rule)
}

struct Narrowing<'a> {
    /// Every match of the user's, the highest first.
    ranked: Vec<Placed<'a>>,
    grpc: bool,
    copies: Vec<(usize, Requests)>,
}

impl Narrowing<'_> {
    /// On every gateway that we know of. Traefik ranks gRPC matches by the length of their text.
    fn surely_beats(&self, winner: Placed, loser: Placed) -> bool {
        let by_points = if self.grpc {
            loser.1.covers(winner.1)
        } else {
            points(winner) > points(loser)
        };
        // Copies move rules apart, which can undo a win by a few points.
        let by_a_hair = !self.grpc && winner.0 > loser.0 && points(winner) - points(loser) < 16;
        rank(winner) > rank(loser) && by_points && !by_a_hair
    }

    /// Adds a copy of `ranked[at]` for `requests`, which must be some of its own.
    fn copy(&mut self, at: usize, requests: Requests) -> Result<(), String> {
        let (rule, origin) = self.ranked[at];
        let higher: Vec<(usize, Placed)> = self.ranked[..at]
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, (other, _))| *other != rule)
            .collect();
        let shadowed = higher.iter().any(|(_, (_, it))| it.covers(&requests));
        if shadowed
            || self
                .copies
                .iter()
                .any(|(other, it)| *other == rule && *it == requests)
        {
            return Ok(());
        }
        if self.copies.len() >= MOST_COPIES {
            return Err("has no room for the rules that these matches need".to_owned());
        }
        for (other_at, other) in higher {
            if self.surely_beats(other, (rule, &requests)) {
                continue;
            }
            let contested = match requests.and(other.1) {
                // Between a pattern and another path the gateway has decided, and still does.
                Err(_) if requests.path == origin.path && other.1.path != origin.path => None,
                contested => contested?,
            };
            let Some(contested) = contested else { continue };
            let shields = |(index, it): &(usize, Requests)| {
                *index == other.0
                    && it.covers(&contested)
                    && self.surely_beats((*index, it), (rule, &requests))
            };
            if !self.copies.iter().any(shields) {
                self.copy(other_at, contested)?;
            }
        }
        self.copies.push((rule, requests));
        Ok(())
    }
}

/// The matches of the copies, each with the index of its origin.
pub fn narrow(
    table: &[Vec<Requests>],
    ours: &[bool],
    wanted: &[Requests],
    grpc: bool,
) -> Result<Vec<(usize, Requests)>, String> {
    let mut ranked: Vec<Placed> = table
        .iter()
        .enumerate()
        .flat_map(|(rule, matches)| matches.iter().map(move |it| (rule, it)))
        .collect();
    ranked.sort_by_key(|it| std::cmp::Reverse(rank(*it)));
    let mut narrowing = Narrowing {
        ranked: ranked.clone(),
        grpc,
        copies: Vec::new(),
    };
    for (at, (_, origin)) in ranked
        .into_iter()
        .enumerate()
        .filter(|(_, (rule, _))| ours[*rule])
    {
        for step in wanted {
            if let Some(requests) = origin.and(step)? {
                narrowing.copy(at, requests)?;
            }
        }
    }
    Ok(narrowing.copies)
}
