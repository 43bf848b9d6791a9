//! Copies rules for a step's requests, in such a way that no rule loses requests to another's copy.
//!
//! In Gateway API the most specific match wins, wherever it stands in the route. Say our rule is
//! `/`, and another rule is `/` with a header. Our copy for a mirror is `GET /`, which outranks the
//! other rule and would take its GETs. So that rule gets a copy too, `GET /` with the header, which
//! outranks ours.

use super::requests::{Path, RequestSet};

/// Far more than a route has room for. It only bounds the work when many matches overlap.
const MAX_COPIES: usize = 256;

/// The index of a rule, and one of its matches.
type RuleMatch<'a> = (usize, &'a RequestSet);

/// Gateway API's precedence; the highest wins. The standard does not rank regular expressions, and
/// most gateways put them above any prefix.
fn rank((rule, it): RuleMatch) -> impl Ord + use<> {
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

/// Traefik's precedence, which is a sum of points. A method there outweighs nine headers, or nine
/// characters of path.
fn traefik_priority((rule, it): RuleMatch) -> i64 {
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

struct Copier<'a> {
    /// Every match of the user's rules, highest rank first.
    ranked: Vec<RuleMatch<'a>>,
    grpc: bool,
    copies: Vec<(usize, RequestSet)>,
}

impl Copier<'_> {
    /// Whether `winner` outranks `loser` on every gateway that we know of.
    ///
    /// Traefik ranks gRPC matches by the length of their text, so there we count on a win only if
    /// the winner is the narrower match.
    fn surely_beats(&self, winner: RuleMatch, loser: RuleMatch) -> bool {
        let on_traefik = if self.grpc {
            loser.1.covers(winner.1)
        } else {
            traefik_priority(winner) > traefik_priority(loser)
        };
        // Traefik subtracts a rule's index. Inserting copies moves rules further apart, which can
        // undo a later rule's lead of a few points.
        let too_close = !self.grpc
            && winner.0 > loser.0
            && traefik_priority(winner) - traefik_priority(loser) < 16;
        rank(winner) > rank(loser) && on_traefik && !too_close
    }

    /// Adds a copy of `ranked[at]` for `requests`, which must be a subset of that match. It first
    /// copies each higher rule that the new copy could take requests from.
    fn copy(&mut self, at: usize, requests: RequestSet) -> Result<(), String> {
        let (rule, origin) = self.ranked[at];
        let higher: Vec<(usize, RuleMatch)> = self.ranked[..at]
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
        if self.copies.len() >= MAX_COPIES {
            return Err("has no room for the rules that these matches need".to_owned());
        }
        for (other_at, other) in higher {
            if self.surely_beats(other, (rule, &requests)) {
                continue;
            }
            let contested = match requests.intersect(other.1) {
                // A regular expression and another path cannot be intersected. Our copy has its
                // origin's path, so the gateway ranks those two paths as it did before.
                Err(_) if requests.path == origin.path && other.1.path != origin.path => None,
                contested => contested?,
            };
            let Some(contested) = contested else { continue };
            let protects = |(index, it): &(usize, RequestSet)| {
                *index == other.0
                    && it.covers(&contested)
                    && self.surely_beats((*index, it), (rule, &requests))
            };
            if !self.copies.iter().any(protects) {
                self.copy(other_at, contested)?;
            }
        }
        self.copies.push((rule, requests));
        Ok(())
    }
}

/// The matches of the copies, each with the index of its origin. `ours[i]` says whether rule `i`
/// leads to the Service.
pub fn copies_for(
    table: &[Vec<RequestSet>],
    ours: &[bool],
    wanted: &[RequestSet],
    grpc: bool,
) -> Result<Vec<(usize, RequestSet)>, String> {
    let mut ranked: Vec<RuleMatch> = table
        .iter()
        .enumerate()
        .flat_map(|(rule, matches)| matches.iter().map(move |it| (rule, it)))
        .collect();
    ranked.sort_by_key(|it| std::cmp::Reverse(rank(*it)));
    let mut copier = Copier {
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
            if let Some(requests) = origin.intersect(step)? {
                copier.copy(at, requests)?;
            }
        }
    }
    Ok(copier.copies)
}
