//! InPlace for a Deployment: its old ReplicaSet shrinks as ours grows, within its own strategy.
//!
//! One old pod always stays until the hand-over. A rollback gives stable as much traffic as it can
//! take, and the rest as it regrows.

use super::{ReleaseStyle, in_place};
use crate::{
    api::{Percent, Release, Request, Split, Stage},
    engine::{
        flow::*,
        movers::{Mover, Steered},
        network::Network,
        pass::{Goal, Pass},
    },
    model::Object,
};

pub struct InPlaceDeployment<'a> {
    pub steered: Steered<'a>,
}

impl ReleaseStyle for InPlaceDeployment<'_> {
    fn mover(&self) -> &dyn Mover {
        &self.steered
    }

    fn leave_to_policy(&self) -> Flow {
        self.steered.sets.leave_to_policy()
    }

    fn restore_stable(&self) -> Flow {
        self.steered.sets.restore_stable()
    }

    fn await_restored(&self) -> Flow {
        self.steered.sets.await_restored()
    }

    fn enforce_stable(&self, pass: &Pass) -> Flow {
        self.steered.sets.scale_down_others()?;
        // With a router the template has been marked since the first step.
        let marking = self.steered.mark_for_rollback();
        if pass.network.is_some() || pass.is_refused(&marking) {
            return GO_ON;
        }
        marking
    }

    fn give_back(&self, pass: &Pass, workload: &Object) -> Flow {
        pass.discard_held_change(workload)?;
        self.remove_canary(pass)?;
        self.steered.unmark()?;
        self.steered.sets.delete_ours()
    }

    fn step(&self, pass: &mut Pass, release: &mut Release, goal: &Goal) -> Flow {
        // If the way down to the goal leads through no new pods at all, their weight goes first.
        let goal = if self.steered.empties_before(goal.pods) {
            &Goal::NOTHING
        } else {
            goal
        };
        if let Some(network) = pass.network {
            self.mend_traffic(pass, network, release)?;
            pass.require_routable(network, &goal.split)?;
            pass.isolate(network)?;
        }
        in_place::grow(pass, release, goal.pods)?;
        let meanwhile = in_place::weight_while_growing(pass, release, goal);
        pass.shift_traffic(release, goal, meanwhile)?;
        pass.remove_surplus(goal)
    }

    fn mend_traffic(&self, pass: &mut Pass, network: &Network, release: &mut Release) -> Flow {
        pass.mend_isolation(network, release)
    }

    fn end_if_template_changed(
        &self,
        pass: &mut Pass,
        release: &mut Release,
        workload: &Object,
    ) -> Flow {
        pass.roll_back_if_reverted(release, workload, workload.revision())?;
        // A third revision waits its turn past the commit point, and while stable cannot serve.
        if release.stage < Stage::Commit && !pass.inventory().only_canary_is_ready() {
            pass.roll_back_if_superseded(release, workload.revision())?;
        }
        GO_ON
    }

    fn commit(&self, pass: &mut Pass, _release: &mut Release, workload: &Object) -> Flow {
        let inventory = pass.inventory();
        // The workload may have been scaled since the finish.
        self.steered.grow(inventory.full_size)?;
        self.steered.shrink(inventory.full_size)?;
        if let Some(network) = pass.network {
            pass.move_service_to_new_pods(network)?;
        }
        pass.await_batch(&inventory.canary, inventory.full_size)?;
        pass.require_observed(workload)?;
        self.steered.sets.delete_idle_duplicates()?;
        self.steered.sets.hand_over()
    }

    fn commit_at_zero(&self, pass: &mut Pass, release: &mut Release, workload: &Object) -> Flow {
        pass.roll_back_if_superseded(release, workload.revision())?;
        // The Service comes first, as the workload may wake at any moment.
        pass.end_isolation()?;
        pass.require_observed(workload)?;
        self.steered.sets.hand_over_idle()
    }

    fn retire(&self, pass: &Pass) -> Flow {
        let inventory = pass.inventory();
        self.steered.sets.scale_down_others()?;
        // The Service is widened only when the last old pod has exited.
        pass.await_old_pods_gone(inventory.others.len().max(inventory.others_counted))?;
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
        let inventory = pass.inventory();
        if let Some(network) = pass.network {
            if !pass.has_stable_side() {
                write(network.widen())?;
            } else if pass.must_keep_narrowed(network) {
                pass.keep_narrowed(network)?;
            }
            // After a scale to zero and back, Kubernetes may have revived only the new ReplicaSet.
            // Stable has to get a pod before there is any point in waiting for it.
            if inventory.stable.size == 0 {
                self.steered.shrink(0)?;
            }
            in_place::regrow_stable(pass, network, &self.weight_to_keep(pass, network))?;
            pass.await_stable()?;
            pass.drain_canary(network)?;
        }
        // Taking the new pods away is what brings the old ones back.
        self.steered.shrink(0)?;
        pass.await_new_pods_gone()?;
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
        self.steered.sets.scale_down_others()?;
        pass.await_old_pods_gone(pass.inventory().others_counted)?;
        self.clean_up(pass)?;
        pass.recall(release, workload, request)
    }
}

impl InPlaceDeployment<'_> {
    /// None if the canary Service is empty, or will be before stable has half of the pods again.
    fn weight_to_keep(&self, pass: &Pass, network: &Network) -> Split {
        let half = pass.inventory().desired / 2;
        if network.canary_endpoints == 0 || self.steered.empties_before(half) {
            return Split::NONE;
        }
        in_place::weight_stable_cannot_absorb(pass, network)
    }

    fn clean_up(&self, pass: &Pass) -> Flow {
        pass.end_isolation()?;
        self.steered.detach_idle()?;
        self.steered.sets.delete_unused()?;
        pass.unstamp()
    }
}
