//! Copies of what a record has, with text that is safe to print.

use crate::{
    api::{Attribution, Membership, PastRelease},
    text::clean,
};

fn texts_of(act: &mut Attribution) -> impl Iterator<Item = &mut String> {
    let optional = [&mut act.why, &mut act.person, &mut act.change];
    [&mut act.by]
        .into_iter()
        .chain(optional.into_iter().flatten())
}

fn texts_of_membership(membership: &mut Membership) -> impl Iterator<Item = &mut String> {
    let fellows = membership.fellows.iter_mut();
    fellows
        .flat_map(|it| [&mut it.name, &mut it.uid, &mut it.revision.0])
        .chain(&mut membership.name)
        .chain(&mut membership.doubtful_check)
        .chain(membership.wave.as_mut().map(|it| &mut it.run))
        .chain(membership.failure.as_mut().map(|it| &mut it.message))
}

pub fn clean_attribution(act: &Attribution) -> Attribution {
    let mut act = act.clone();
    texts_of(&mut act).for_each(|text| *text = clean(text));
    act
}

pub fn clean_past(past: &PastRelease) -> PastRelease {
    let mut past = past.clone();
    let mut texts = vec![
        &mut past.revision.0,
        &mut past.from.0,
        &mut past.images,
        &mut past.from_images,
        &mut past.message,
    ];
    texts.extend(texts_of(&mut past.started));
    texts.extend(past.approvers.iter_mut().chain(&mut past.log));
    texts.extend(past.group.iter_mut().flat_map(texts_of_membership));
    let audit = &mut past.audit;
    texts.extend(&mut audit.changed_fields);
    texts.extend(
        audit
            .actions
            .iter_mut()
            .flat_map(|it| texts_of(&mut it.act)),
    );
    for check in &mut audit.checks {
        texts.push(&mut check.name);
        if let Some(last) = &mut check.last {
            texts.push(&mut last.message);
            texts.extend(last.requests.as_mut().map(|it| &mut it.source));
        }
    }
    texts.into_iter().for_each(|text| *text = clean(text));
    past
}
