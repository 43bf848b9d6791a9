//! One context's way through its wave. The contexts of a wave run side by side and wait for each
//! other only on the board, so a slow cluster delays no other's checks or rollback.

use tokio::sync::Mutex;

use super::{
    board::{Halt, Stage},
    fitness,
    link::Link,
    retreat::Retreat,
    standing::Standing,
    work::{Plan, Work},
};
use crate::cli::{
    failure::{Exit, Failure},
    start::{child::Interruptions, following::Setback, member::attending},
};

/// What a context has to add to its wave's outcome.
pub enum Ending {
    /// It has passed, stays where it is, or had nothing to take back.
    Quiet,
    WentBack(Vec<String>),
    NotBack(Failure),
}

pub struct Site<'a> {
    pub plan: &'a Plan<'a>,
    pub link: Link<'a>,
    /// Each site has its own, so that a signal reaches all.
    pub interruptions: &'a mut Interruptions,
    /// Commands take turns at the terminal.
    pub terminal: &'a Mutex<()>,
}

impl<'a> Site<'a> {
    /// A failure is put on the board.
    pub async fn run(mut self) -> Ending {
        let link = self.link.clone();
        tokio::select! {
            ending = Box::pin(self.run_to_end()) => ending,
            never = link.keep_asking() => match never {},
        }
    }

    async fn run_to_end(&mut self) -> Ending {
        let (plan, link) = (self.plan, self.link.clone());
        let mut opened = None;
        let open = async || Work::open(plan, &link).await.map_err(Halt::Stay);
        let outcome = match self.step(open).await {
            Ok(work) => Box::pin(self.go_forward(opened.insert(work))).await,
            Err(halt) => Err(halt),
        };
        if let Err(halt) = outcome {
            link.board.halt(halt.map(|it| link.context.blame(it)));
        }
        // Half a command's change must not wait for a later run, which would take it for the whole.
        let is_half_done = opened.as_ref().is_some_and(Work::is_unnoted) && !link.is_away();
        let ending = match link.board.halted() {
            Some(Halt::GoBack(cause)) => self.go_back(&mut opened, &cause).await,
            Some(Halt::Stay(cause)) if is_half_done => self.go_back(&mut opened, &cause).await,
            _ => Ending::Quiet,
        };
        if let Some(work) = &mut opened {
            self.interruptions.drop_deadline();
            if !link.is_away()
                && let Err(failure) = self.interruptions.during(Box::pin(work.give_back())).await
            {
                link.board.halt(Halt::Stay(link.context.blame(failure)));
            }
            work.leave().await;
        }
        ending
    }

    async fn go_forward(&mut self, work: &mut Work<'a>) -> Result<(), Halt> {
        let link = self.link.clone();
        match self.survey(work).await? {
            Standing::Untouched => self.apply(work).await?,
            // It waits with the others, in case they fail.
            Standing::Passed if self.plan.run.has_reached(self.plan.wave.number + 1) => {
                link.reach(Stage::Passed);
                return self.await_all(work, Stage::Passed).await;
            }
            Standing::Passed => {}
            _ => {
                let resume = async || {
                    work.resume().await?;
                    work.write_missing_notes().await
                };
                self.step_or(Halt::Stay, resume).await?;
            }
        }
        self.step_or(Halt::Stay, async || work.connect().await)
            .await?;
        link.reach(Stage::Applied);
        if !work.has_begun() {
            self.await_all(work, Stage::Applied).await?;
        }
        let release = async || match work.wrapper.release().await {
            Ok(()) => Ok(()),
            Err(Setback::GoBack(failure) | Setback::Stalled(failure)) => Err(Halt::GoBack(failure)),
            Err(Setback::Stay(failure)) => Err(Halt::Stay(failure)),
        };
        self.step(release).await?;
        link.forget_releases();

        // The verdict is the cluster's, as it will be for any later run.
        self.survey(work).await?;
        let bake = async || {
            work.bake_at_rest().await.map_err(|it| match it.exit {
                Exit::RolledBack | Exit::NeedsPerson => Halt::GoBack(it),
                _ => Halt::Stay(it),
            })
        };
        self.step(bake).await?;
        link.reach(Stage::Passed);
        self.await_all(work, Stage::Passed).await?;
        self.step_or(Halt::Stay, async || work.note_passed().await)
            .await
    }

    async fn survey(&mut self, work: &mut Work<'a>) -> Result<Standing, Halt> {
        let survey = async || work.survey().await;
        let standing = self.step_or(Halt::Stay, survey).await?;
        standing.halt().map_or(Ok(standing), Err)
    }

    /// Sets the image or runs the command, once every context of the wave is fit for it.
    async fn apply(&mut self, work: &mut Work<'a>) -> Result<(), Halt> {
        let (start, context) = (self.plan.start, self.link.context);
        let check = async || fitness::check(start, context).await;
        let records = self.step_or(Halt::Stay, check).await?;
        self.link.reach(Stage::Checked);
        self.await_all(work, Stage::Checked).await?;
        self.step_or(Halt::GoBack, async || work.hold(&records).await)
            .await?;

        if start.command.is_empty() {
            let set = async || work.set_images().await;
            self.step_or(Halt::GoBack, set).await?;
        } else {
            self.run_command(work).await?;
        }
        self.step_or(Halt::GoBack, async || work.note_change().await)
            .await
    }

    /// It is never repeated, and only a signal or the timeout cuts it short.
    async fn run_command(&mut self, work: &mut Work<'a>) -> Result<(), Halt> {
        let terminal = self.terminal;
        let wait = async || Ok(attending(&mut work.wrapper.members, terminal.lock()).await);
        let _turn = self.step(wait).await?;
        match Box::pin(work.run_command(self.interruptions)).await {
            Ok(()) => Ok(()),
            Err(failure) if self.interruptions.has_struck() => Err(Halt::Stay(failure)),
            Err(failure) => {
                // Before the next context has the terminal.
                let failure = self.link.context.blame(failure);
                self.link.board.halt(Halt::GoBack(failure.clone()));
                Err(Halt::GoBack(failure))
            }
        }
    }

    async fn await_all(&mut self, work: &mut Work<'a>, stage: Stage) -> Result<(), Halt> {
        let board = self.link.board.clone();
        let wait = async || {
            let all_there = board.until(|it| it.have_all_reached(stage));
            attending(&mut work.wrapper.members, all_there).await;
            Ok(())
        };
        self.step(wait).await
    }

    /// Does `work` unless the wave is halted. If it fails because the cluster is away, it is done
    /// again when that is back.
    async fn step<T>(&mut self, mut work: impl AsyncFnMut() -> Result<T, Halt>) -> Result<T, Halt> {
        let link = &self.link;
        let persist = async {
            loop {
                link.until_back().await.map_err(Halt::Stay)?;
                // On the heap, or each future around it would have a copy and the stack overflow.
                match Box::pin(work()).await {
                    Err(halt) if halt.failure().exit == Exit::Error && !link.answers().await => {}
                    outcome => return outcome,
                }
            }
        };
        let unless_halted = async {
            tokio::select! {
                biased;
                halt = link.board.until_halted() => Ok(Err(halt)),
                outcome = persist => Ok(outcome),
            }
        };
        let outcome = self.interruptions.during(unless_halted).await;
        outcome.unwrap_or_else(|interruption| {
            // It is no context's fault, so it goes on the board with no name.
            link.board.halt(Halt::Stay(interruption.clone()));
            Err(Halt::Stay(interruption))
        })
    }

    /// A [`Self::step`] whose every failure is the same kind of halt.
    async fn step_or<T>(
        &mut self,
        halt: fn(Failure) -> Halt,
        mut work: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Halt> {
        self.step(async || Box::pin(work()).await.map_err(halt))
            .await
    }

    async fn go_back(&mut self, opened: &mut Option<Work<'a>>, cause: &Failure) -> Ending {
        let (link, mut retreat) = (self.link.clone(), Retreat::new(cause));
        loop {
            if link.is_away()
                && let Err(failure) = self.interruptions.during(link.until_back()).await
            {
                return Ending::NotBack(failure);
            }
            let taken_back = async {
                let work = match opened {
                    Some(work) => work,
                    None => opened.insert(Work::open(self.plan, &link).await?),
                };
                Box::pin(retreat.run(work, self.interruptions)).await
            };
            match taken_back.await {
                Ok(()) => return retreat.remarks.map_or(Ending::Quiet, Ending::WentBack),
                Err(_) if !self.interruptions.has_struck() && !link.answers().await => {}
                Err(failure) => return Ending::NotBack(failure),
            }
        }
    }
}
