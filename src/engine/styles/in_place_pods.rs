//! InPlace for a StatefulSet, a DaemonSet and their relatives: each new pod takes an old pod's
//! place.
//!
//! The workload owns the new pods from the start, so there is nothing to hand over. The last batch
//! leaves no stable side. A rollback replaces the new pods again, from the restored template.

use super::{ReleaseStyle, in_place};
use crate::{
    api::{Percent, Release, Request, Split, Stage},
    engine::{
        flow::*,
        memory::Timer,
        movers::{Mover, Replacing},
        network::Network,
        pass::{Goal, Pass},
    },
    model::Object,
};

pub struct InPlacePods<'a> {
    pub pods: Replacing<'a>,
}

impl ReleaseStyle for InPlacePods<'_> {
    fn mover(&self) -> &dyn Mover {
        &self.pods
    }

    fn leave_to_policy(&self) -> Flow {
        self.pods.leave_to_policy()
    }

    /// Pods that leak to a held template are left alone. Only old ones that outlast a release go.
    fn enforce_stable(&self, pass: &Pass) -> Flow {
        match &pass.record.status.release {
            Some(release) if release.stage == Stage::Retire => self.pods.shrink(0),
            _ => GO_ON,
        }
    }

    fn give_back(&self, pass: &Pass, workload: &Object) -> Flow {
        pass.discard_held_change(workload)?;
        self.remove_canary(pass)?;
        self.pods.unmark()
    }

    fn step(&self, pass: &mut Pass, release: &mut Release, goal: &Goal) -> Flow {
        // This is for good: after a scale-up, stable is not given a Service of its own again.
        if goal.pods > 0 && goal.pods >= pass.inventory().desired && !release.replacing_all_pods {
            release.replacing_all_pods = true;
            release.routed = Split::NONE;
            return SAVE;
        }
        if let Some(network) = pass.network {
            self.mend_traffic(pass, network, release)?;
        }
        if release.replacing_all_pods {
            return self.replace_all(pass, release, goal);
        }
        if let Some(network) = pass.network {
            pass.require_routable(network, &goal.split)?;
            pass.isolate(network)?;
        }
        in_place::grow(pass, release, goal.pods)?;
        let meanwhile = in_place::weight_while_growing(pass, release, goal);
        pass.shift_traffic(release, goal, meanwhile)?;
        pass.remove_surplus(goal)
    }

    fn mend_traffic(&self, pass: &mut Pass, network: &Network, release: &mut Release) -> Flow {
        if !release.replacing_all_pods {
            return pass.mend_isolation(network, release);
        }
        if !network.canary_serves() {
            write(network.render(&Split::NONE))?;
        }
        GO_ON
    }

    fn end_if_template_changed(
        &self,
        pass: &mut Pass,
        release: &mut Release,
        workload: &Object,
    ) -> Flow {
        pass.roll_back_if_reverted(release, workload, workload.revision())?;
        pass.roll_back_if_superseded(release, workload.revision())
    }

    /// The inventory always says `handed_over`, so a release goes straight on to retiring.
    fn commit(&self, _pass: &mut Pass, _release: &mut Release, _workload: &Object) -> Flow {
        GO_ON
    }

    fn commit_at_zero(&self, pass: &mut Pass, release: &mut Release, workload: &Object) -> Flow {
        self.commit(pass, release, workload)
    }

    fn retire(&self, pass: &Pass) -> Flow {
        let inventory = pass.inventory();
        self.pods.shrink(0)?;
        // Pods that have leaked to the next template are the next release's business.
        if self.pods.cannot_revert() {
            return self.clean_up(pass);
        }
        pass.await_old_pods_gone(inventory.others.len())?;
        self.clean_up(pass)?;
        pass.await_batch(&inventory.stable, inventory.desired)
    }

    fn least_weight(&self, pass: &Pass, network: &Network) -> Percent {
        self.weight_to_keep(pass, network).weight
    }

    fn pull_traffic(&self, pass: &Pass, network: &Network) -> Flow {
        pass.pull_weight(network, &self.weight_to_keep(pass, network))
    }

    fn remove_canary(&self, pass: &Pass) -> Flow {
        if let Some(network) = pass.network {
            let release = pass.record.status.release.as_ref();
            let replaced_all = release.is_some_and(|release| release.replacing_all_pods);
            // A Service that has been restored stays so if new pods are needed, or have to stay.
            let can_keep_out =
                pass.inventory().canary.size > 0 && !replaced_all && !self.pods.cannot_revert();
            if !pass.has_stable_side() {
                write(network.widen())?;
            } else if network.is_narrowed() || can_keep_out {
                pass.keep_narrowed(network)?;
            }
            in_place::regrow_stable(pass, network, &self.weight_to_keep(pass, network))?;
            pass.await_stable()?;
            if replaced_all && !network.has_canary_service() {
                // The routes were restored and have settled before the last batch.
                write(network.render(&Split::NONE))?;
            } else {
                pass.drain_canary(network)?;
            }
        }
        // Taking the new pods away is what brings the old ones back.
        self.pods.shrink(0)?;
        if !self.pods.cannot_revert() {
            pass.await_new_pods_gone()?;
        }
        self.clean_up(pass)
    }

    fn roll_back_late(
        &self,
        pass: &mut Pass,
        release: &mut Release,
        workload: &Object,
        request: Request,
    ) -> Flow {
        pass.restore_template_late(release, workload)?;
        self.pods.shrink(0)?;
        self.clean_up(pass)?;
        pass.recall(release, workload, request)
    }
}

impl InPlacePods<'_> {
    /// No stable pod is to stay, so the Service leads to all pods again before the last are
    /// replaced.
    fn replace_all(&self, pass: &mut Pass, release: &mut Release, goal: &Goal) -> Flow {
        if let Some(network) = pass.network
            && (network.has_canary_service() || network.is_narrowed())
        {
            write(network.widen())?;
            pass.settle(Timer::Service, "before restoring the routes")?;
            pass.restore_routes(network, "before replacing the last old pods")?;
            write(network.delete_canary_service())?;
        }
        // Somebody may have deleted the canary Service, and so cut the waits above short.
        if let Some(network) = pass.network
            && !network.routers.is_empty()
            && pass.inventory().canary.ready() > 0
        {
            pass.await_new_endpoints(network)?;
        }
        in_place::grow(pass, release, goal.pods)?;
        pass.await_batch(&pass.inventory().canary, goal.pods)?;
        self.pods.shrink(goal.pods)
    }

    /// None if the pods that go first may be the only ones behind the canary Service.
    fn weight_to_keep(&self, pass: &Pass, network: &Network) -> Split {
        let inventory = pass.inventory();
        let going_first = inventory.canary.size.saturating_sub(inventory.desired / 2);
        let leaving = inventory
            .canary
            .pods
            .iter()
            .filter(|pod| pod.is_leaving() && pod.is_ready());
        let going_first = going_first.saturating_sub(leaving.count() as u32);
        if network.canary_endpoints <= going_first || self.pods.cannot_revert() {
            return Split::NONE;
        }
        in_place::weight_stable_cannot_absorb(pass, network)
    }

    fn clean_up(&self, pass: &Pass) -> Flow {
        pass.end_isolation()?;
        pass.unstamp()
    }
}
