//! `start --wave`: one release over several contexts, wave after wave.
//!
//! There is no hub, and this process stores nothing of its own. It surveys the clusters, works out
//! from the notes on their workloads where things stand, and goes on from there. A second run after
//! a kill does the same.
//!
//! | File | Job |
//! |---|---|
//! | `request`, `survey`, `standing` | Which run this is, and how far each context has got |
//! | `fitness` | The preflight |
//! | `site`, `work`, `at_rest`, `retreat` | One context's way through its wave, and back |
//! | `context`, `link`, `board` | What the contexts of a wave know of each other |
//! | `recap` | What is said when a wave does not pass |

mod at_rest;
mod board;
mod context;
mod fitness;
mod link;
mod recap;
mod request;
mod retreat;
mod site;
mod standing;
mod survey;
mod work;

use std::{collections::HashMap, rc::Rc, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use self::{
    board::{Board, Entry, Halt},
    context::Context,
    link::Link,
    site::Site,
    standing::{Run, Standing},
    survey::{Fate, Surveyed},
    work::Plan,
};
use super::{Start, child::Interruptions};
use crate::{
    api::{Record, Span, Wave, WaveNote, WaveStage},
    cli::{connection::Connection, failure::Failure, images, output::say},
};

/// Once a survey has shown a failure, the rollback waits only this long for the other surveys.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct WaveFlags {
    /// Release in these kubeconfig contexts together; repeat it for each wave, in order
    #[arg(long = "wave", value_name = "CONTEXTS", value_parser = context_names)]
    #[arg(conflicts_with_all = ["milestone", "no_wait", "revision"])]
    waves: Vec<Names>,
    /// How long each wave keeps its old pods and runs its checks with all traffic on the new ones
    #[arg(long, value_name = "DURATION", requires = "waves")]
    bake: Option<Span>,
    /// Start over from the first wave, although the same release was rolled back in one
    #[arg(long, requires = "waves")]
    retry: bool,
}

impl WaveFlags {
    pub fn are_given(&self) -> bool {
        !self.waves.is_empty()
    }
}

/// The contexts of one wave.
#[derive(Clone)]
struct Names(Vec<String>);

fn context_names(text: &str) -> Result<Names, &'static str> {
    let names: Vec<String> = text.split(',').map(str::to_owned).collect();
    if names.iter().any(String::is_empty) {
        return Err("a context's name is empty; write --wave staging, or --wave eu,us");
    }
    Ok(Names(names))
}

/// What a context's workloads were like when this process began, or why that is unknown.
type Survey = Result<Vec<Surveyed>, Failure>;

struct Waves<'a> {
    start: &'a Start,
    contexts: Vec<Context>,
    digest: String,
}

pub async fn run(start: &Start, connection: &Connection) -> Result<(), Failure> {
    request::require_repeatable(&start.command)?;
    let (mut names, mut numbers) = (Vec::new(), Vec::new());
    for (number, wave) in (1..).zip(&start.waves.waves) {
        names.extend(wave.0.iter().cloned());
        numbers.resize(names.len(), number);
    }
    let connections = connection.for_contexts(&names, "--wave")?.into_iter();
    let contexts = connections.zip(numbers);
    let waves = Waves {
        start,
        contexts: contexts.map(|(it, wave)| Context::new(it, wave)).collect(),
        digest: request::digest(start),
    };
    waves.run().await
}

impl Waves<'_> {
    async fn run(&self) -> Result<(), Failure> {
        let listen = || Interruptions::new(self.start.drive.timeout);
        let mut of_sites: Vec<Interruptions> = self.contexts.iter().map(|_| listen()).collect();
        let mut interruptions = listen();
        let surveying = async { Ok(self.survey_all().await) };
        let surveys = interruptions.during(surveying).await?;
        let (run, standings) = self.locate(&surveys);
        interruptions
            .during(self.require_distinct(&surveys))
            .await?;

        if let Some((context, halt)) = self.find_halt(&standings) {
            let halt = halt.map(|it| context.blame(it));
            let (number, earlier) = (context.wave, Some(halt));
            let wave = self.run_wave(number, &run, &standings, earlier, &mut of_sites);
            return wave.await;
        }
        if run.reached.is_none() && self.is_released(&surveys) {
            let images = images::describe(&self.start.flags.images);
            say(&format!("Every context runs {images} already."));
            return Ok(());
        }
        let preflight = self.preflight(&run, &surveys, &standings);
        interruptions.during(preflight).await?;
        for number in 1..=self.count() {
            self.run_wave(number, &run, &standings, None, &mut of_sites)
                .await?;
        }
        self.note_finished(&run).await;
        say("Every wave has passed.");
        Ok(())
    }

    fn count(&self) -> u32 {
        self.contexts.last().map_or(0, |it| it.wave)
    }

    fn bake(&self) -> Span {
        self.start.waves.bake.unwrap_or_default()
    }

    async fn survey(&self, context: &Context) -> Survey {
        survey::read(context.cluster().await?, &self.start.selection()).await
    }

    async fn survey_all(&self) -> Vec<Survey> {
        let silent = |_| Err(Failure::error("it has not answered yet"));
        let mut surveys: Vec<Survey> = self.contexts.iter().map(silent).collect();
        let survey = async |(index, context)| (index, self.survey(context).await);
        let all = self.contexts.iter().enumerate();
        let mut pending: FuturesUnordered<_> = all.map(&survey).collect();
        let mut limit = None;
        loop {
            let next = match limit {
                Some(limit) => timeout_at(limit, pending.next()).await.ok().flatten(),
                None => pending.next().await,
            };
            let Some((index, survey)) = next else {
                return surveys;
            };
            surveys[index] = survey;
            // With more surveys, the failure may turn out to be of an earlier attempt. Only the
            // contexts of earlier waves can show that.
            let (_, standings) = self.locate(&surveys);
            limit = match self.find_halt(&standings) {
                Some((_, Halt::GoBack(_))) => limit.or(Some(Instant::now() + GRACE_AFTER_FAILURE)),
                _ => None,
            };
        }
    }

    /// The run to carry on or to begin, and how each context stands in it. None is unknown.
    fn locate(&self, surveys: &[Survey]) -> (Run, Vec<Option<Standing>>) {
        let mut notes: Vec<(u32, &WaveNote)> = Vec::new();
        for (context, survey) in self.contexts.iter().zip(surveys) {
            let workloads = survey.iter().flatten();
            notes.extend(
                workloads
                    .flat_map(|it| &it.note)
                    .map(|it| (context.wave, it)),
            );
        }
        let locate = |starts_over| {
            let run = Run::find(&self.digest, &notes, starts_over);
            let standing = |(context, survey): (&Context, &Survey)| {
                Some(Standing::of(survey.as_ref().ok()?, &run, context.wave))
            };
            let standings: Vec<_> = self.contexts.iter().zip(surveys).map(standing).collect();
            (run, standings)
        };
        // A `--retry` that was only interrupted carries on, as any other run does.
        let (run, standings) = locate(false);
        if self.start.waves.retry && self.find_halt(&standings).is_some() {
            return locate(true);
        }
        (run, standings)
    }

    /// What keeps the run from going on. A rollback that may be unfinished comes first.
    fn find_halt(&self, standings: &[Option<Standing>]) -> Option<(&Context, Halt)> {
        let all = self.contexts.iter().zip(standings);
        let halts = all.filter_map(|(context, it)| Some((context, it.as_ref()?.halt()?)));
        halts.min_by_key(|(_, halt)| matches!(halt, Halt::Stay(_)))
    }

    /// Two names for one place would wait for each other, or count one bake twice.
    async fn require_distinct(&self, surveys: &[Survey]) -> Result<(), Failure> {
        let mut owners: HashMap<String, &str> = HashMap::new();
        for (context, survey) in self.contexts.iter().zip(surveys) {
            let Ok(workloads) = survey else { continue };
            let object = match workloads.first() {
                Some(first) => Some(first.object.clone()),
                None => context.landmark().await,
            };
            let Some(object) = object else { continue };
            if let Some(other) = owners.insert(object.uid().to_owned(), context.name()) {
                let (name, namespace) = (context.name(), object.namespace());
                return Err(Failure::usage(format!(
                    "the contexts {other:?} and {name:?} lead to the same namespace, \
                     {namespace:?}, of the same cluster"
                )));
            }
        }
        Ok(())
    }

    /// Whether an earlier run has finished with the images that are asked for, and they still run.
    fn is_released(&self, surveys: &[Survey]) -> bool {
        let is_released = |surveyed: &Surveyed| {
            let (object, wanted) = (&surveyed.object, &self.start.flags.images);
            let has_finished = surveyed.note.as_ref().is_some_and(|note| {
                let is_live = match surveyed.fate(note) {
                    Fate::Unchanged => *object.revision() == note.revision,
                    fate => matches!(fate, Fate::Released(_)),
                };
                is_live && note.stage == WaveStage::Finished && note.wave.bake >= self.bake()
            });
            let pods = object.pod_counts();
            has_finished && images::are_in(wanted, object, object.template()) && pods.ready > 0
        };
        let is_context_released = |survey: &Survey| {
            let named = survey.iter().flatten().next();
            named.is_some_and(is_released)
        };
        self.start.command.is_empty() && surveys.iter().all(is_context_released)
    }

    /// Fails for every context that is not fit. A run that has begun waits for an unknown one.
    async fn preflight(
        &self,
        run: &Run,
        surveys: &[Survey],
        standings: &[Option<Standing>],
    ) -> Result<(), Failure> {
        let check = async |index: usize| {
            let context = &self.contexts[index];
            let records = match (&surveys[index], &standings[index]) {
                (Err(failure), _) if run.reached.is_none() => Err(failure.clone()),
                (Err(failure), _) => {
                    let (name, why) = (context.name(), &failure.message);
                    say(&format!("warning: {name} cannot be reached: {why}"));
                    Ok(Vec::new())
                }
                (_, Some(Standing::Untouched)) => fitness::check(self.start, context).await,
                _ => Ok(Vec::new()),
            };
            records.map_err(|it| context.blame(it))
        };
        let checked = join_all((0..self.contexts.len()).map(&check)).await;
        let failures = checked.iter().filter_map(|it| it.as_ref().err()).cloned();
        if let Some(failure) = failures.reduce(Failure::also) {
            return Err(failure.hint("Nothing was changed."));
        }
        // The flags are for those that have no Rollout of their own.
        let records: Vec<_> = checked.iter().flatten().collect();
        let has_own = |records: &&Vec<Record>| {
            !records.is_empty() && records.iter().all(|it| !it.status.one_off)
        };
        match records.iter().copied().flatten().next() {
            Some(record) if records.iter().all(has_own) => self.start.flags.require_no_plan(record),
            _ => Ok(()),
        }
    }

    /// `halt` is what an earlier run has left of this wave.
    async fn run_wave(
        &self,
        number: u32,
        run: &Run,
        standings: &[Option<Standing>],
        halt: Option<Halt>,
        interruptions: &mut [Interruptions],
    ) -> Result<(), Failure> {
        let all = self.contexts.iter().zip(standings).zip(interruptions);
        let mut all: Vec<_> = all.filter(|((it, _), _)| it.wave == number).collect();
        let names: Vec<&str> = all.iter().map(|((it, _), _)| it.name()).collect();
        let title = format!("Wave {number} of {} ({})", self.count(), names.join(", "));
        // The next wave can have begun only after this one had passed, in every context.
        if halt.is_none() && run.has_reached(number + 1) {
            all.retain(|((_, standing), _)| standing.is_some());
            let has_passed = |it: &Option<Standing>| *it == Some(Standing::Passed);
            if all.iter().all(|((_, standing), _)| has_passed(standing)) {
                say(&format!("{title} has passed already."));
                return Ok(());
            }
        }
        let entry = |standing: &Option<Standing>| Entry {
            is_away: standing.is_none(),
            ..Entry::default()
        };
        let entries = all.iter().map(|((_, it), _)| entry(it)).collect();
        let board = Rc::new(Board::new(entries));
        match halt {
            Some(halt) => board.halt(halt),
            None => say(&title),
        }
        let plan = Plan {
            start: self.start,
            digest: &self.digest,
            run,
            wave: Wave {
                run: run.name.clone(),
                number,
                waves: self.count(),
                contexts: u32::try_from(all.len()).unwrap_or(u32::MAX),
                bake: self.bake(),
            },
        };
        let terminal = tokio::sync::Mutex::new(());
        let mut sites = Vec::new();
        for (index, ((context, _), interruptions)) in all.into_iter().enumerate() {
            let site = Site {
                plan: &plan,
                link: Link::new(context, board.clone(), index),
                interruptions,
                terminal: &terminal,
            };
            sites.push(async move { (context.name(), site.run().await) });
        }
        let endings = join_all(sites).await;
        let Some(halt) = board.halted() else {
            say(&format!("{title} has passed."));
            return Ok(());
        };
        let earlier = self.contexts.iter().filter(|it| it.wave < number);
        let earlier = join_all(earlier.map(async |it| (it, self.survey(it).await))).await;
        let later = self.contexts.iter().filter(|it| it.wave > number);
        let later: Vec<&str> = later.map(Context::name).collect();
        let later = if run.has_reached(number + 1) {
            &[]
        } else {
            &later[..]
        };
        Err(recap::of(halt, endings, &earlier, later, run))
    }

    /// One such note is enough for the next run to know that this one is over.
    async fn note_finished(&self, run: &Run) {
        let finish = |note: Option<WaveNote>| {
            let mut note = note?;
            if note.wave.run == run.name {
                note.stage = WaveStage::Finished;
            }
            Some(note)
        };
        let note = async |context: &Context| {
            let cluster = context.cluster().await?;
            for surveyed in self.survey(context).await? {
                survey::write_note(cluster, &surveyed.workload, finish).await?;
            }
            Ok::<_, Failure>(())
        };
        let outcomes = join_all(self.contexts.iter().map(&note)).await;
        for (context, outcome) in self.contexts.iter().zip(outcomes) {
            if let Err(failure) = outcome {
                say(&format!("warning: {}", context.blame(failure).message));
            }
        }
    }
}
