//! Where a Rollout or its workload stands in `start --wave`.

use serde::Serialize;

use crate::{
    api::{Wave, WaveNote, WaveStage},
    model::{Object, marks, template},
    text::clean,
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WaveView {
    /// The same in every context of one `start --wave`.
    pub run: String,
    /// From 1.
    pub number: u32,
    pub waves: u32,
    /// How many contexts this wave has.
    pub contexts: u32,
}

impl WaveView {
    pub fn new(wave: &Wave) -> Self {
        Self {
            run: clean(&wave.run),
            number: wave.number,
            waves: wave.waves,
            contexts: wave.contexts,
        }
    }

    /// Such as `2/3`.
    pub fn label(&self) -> String {
        format!("{}/{}", self.number, self.waves)
    }
}

/// A workload with no Rollout. One that `start` makes exists only during its wave, so this is what
/// there is to see of an earlier or a later wave.
#[derive(Clone, Debug, PartialEq)]
pub struct BareWorkload {
    pub name: String,
    pub images: String,
    pub ready: u32,
    pub desired: u32,
    /// The last wave that came here, unless the workload has had another change since.
    pub wave: Option<WaveView>,
    /// That wave has released and baked what the workload has now.
    pub has_passed: bool,
}

impl BareWorkload {
    pub fn new(workload: &Object) -> Self {
        let note = workload.annotation(marks::WAVE);
        let note = note.and_then(|text| serde_json::from_str::<WaveNote>(text).ok());
        let live = workload.revision();
        let note = note.filter(|it| it.revision == *live || it.from == *live);
        let has_passed = |it: &WaveNote| it.stage >= WaveStage::Passed && it.revision == *live;
        Self {
            name: clean(workload.name()),
            images: clean(&template::images(workload.template())),
            ready: workload.pod_counts().ready,
            desired: workload.size(),
            wave: note.as_ref().map(|it| WaveView::new(&it.wave)),
            has_passed: note.as_ref().is_some_and(has_passed),
        }
    }
}
