//! Finding out that a turn has nothing to do: the cache shows no work, or another driver is alive.

use super::{Freshness, Heartbeat, Next, OwnWrites, Protocol, Role, is_mine, may_go_without_lease};
use crate::{
    cluster::lease::{self, Leases},
    engine::{self, Decision, Seen},
    model::{Kind, Now},
};

impl Protocol {
    /// Sleeps if the cache shows that there is nothing to do, and then keeps it as what is known.
    pub(super) fn check_cache(&mut self, cached: Seen, leases: &Leases, now: Now) -> Next {
        if self.own_writes == OwnWrites::Unconfirmed
            || self.role == Role::TakeOver
            || self.has_pending()
            || self.unreadable_since.is_some()
            || self.must_add_finalizer(&cached.record)
            || self.must_set_tripwire(&cached.record)
        {
            return Next::Proceed;
        }
        let next = match self.check_other_driver(&cached, leases, now) {
            Next::Proceed => self.dry_run(&cached, leases, now),
            sleep => sleep,
        };
        if let Next::Sleep(_) = next {
            self.seen = Some(cached);
            self.freshness = Freshness::Watched;
        }
        next
    }

    /// Asks the engine about cached objects, with a copy of its memory that is then thrown away.
    fn dry_run(&self, cached: &Seen, leases: &Leases, now: Now) -> Next {
        if !self.is_group_watched(cached) {
            return Next::Proceed;
        }
        let mine = is_mine(&cached.record, leases);
        let mut memory = if mine {
            self.memory.clone()
        } else {
            self.memory.after_rest()
        };
        memory.objection = self.objection(cached);
        let (record, group) = (&cached.record, self.group_for(cached));
        let decision = engine::decide(record, &cached.snapshot, &group, &mut memory, now);
        let Decision::Wait { until, resting, .. } = decision else {
            return Next::Proceed;
        };
        if resting && self.postponed.is_none() {
            // A driver that the record still names has to be taken off it.
            return match cached.record.status.driver {
                Some(_) => Next::Proceed,
                None => Next::Sleep(until),
            };
        }
        if mine && memory == self.memory {
            return Next::Sleep(until);
        }
        Next::Proceed
    }

    /// Sleeps if we only observe, or for as long as another driver counts as alive.
    pub(super) fn check_other_driver(&mut self, seen: &Seen, leases: &Leases, now: Now) -> Next {
        let Seen { record, snapshot } = seen;
        let other = match (self.role, &record.status.driver) {
            (Role::Observe, _) => return Next::Sleep(None),
            (Role::Drive, Some(other)) if *other != leases.me => other,
            _ => return Next::Proceed,
        };
        if !snapshot.could_read(Kind::LEASE) {
            self.log.follow(other, "its Lease cannot be read");
            return Next::Sleep(Some(now.tick + lease::RENEWAL));
        }
        // Where we could not write our Lease, as in a namespace that is being deleted, the other
        // driver probably cannot either. A change to the record is then the only sign of life.
        // Without it, drivers would take the Rollout from each other without end.
        let leases_fail = self.lease_failed && may_go_without_lease(&record.status);
        let lease = snapshot.find(&lease::query(other));
        let (version, timeout, is_abandoned) = match lease {
            _ if leases_fail => {
                let settle = record.network().map(|traffic| traffic.settle.0);
                let timeout = lease::DURATION + settle.unwrap_or_default();
                (&*record.resource_version, timeout, false)
            }
            Some(lease) => (
                lease.resource_version(),
                lease::DURATION,
                lease::is_older(lease, lease::ABANDONED, now.wall),
            ),
            None => return Next::Proceed,
        };
        let first_seen = match &self.heartbeat {
            Some(known) if known.version == version => known.first_seen,
            _ => now.tick,
        };
        self.heartbeat = Some(Heartbeat {
            version: version.to_owned(),
            first_seen,
        });
        if is_abandoned || first_seen + timeout <= now.tick {
            return Next::Proceed;
        }
        self.log.follow(other, "it is alive");
        Next::Sleep(Some(first_seen + timeout))
    }
}
