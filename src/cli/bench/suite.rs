//! Races the engines on a suite.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use datafusion::common::Result;

use super::answer::Answer;
use super::contender::{Contender, Kind};
use super::machine::Machine;
use super::queries::Query;
use super::remote::Remote;
use super::report::{Heat, Measured, Report};
use super::{Common, Race};
use crate::cli::failure;
use crate::diagnostics;

pub async fn run(
    queries: &[Query],
    folders: &[PathBuf],
    common: &Common,
    race: &Race,
) -> Result<()> {
    let kinds = choose(&race.engines).await?;
    let machine =
        if kinds.iter().any(uses_gpu) { Machine::with_gpus() } else { Machine::default() };
    let variants = race.sweep.variants();
    let mut report = Report::start(machine, common, race.latency)?;
    for folder in folders {
        let remote = match race.latency {
            Some(ms) => Some(Remote::load(folder, Duration::from_millis(ms)).await?),
            None => None,
        };
        // All are made first, so that a setting that does not exist is an error at once.
        let mut fields = Vec::new();
        for variant in &variants {
            let settings = [&common.tuning.settings[..], &variant.0].concat();
            let mut contenders = Vec::new();
            for &kind in &kinds {
                contenders.push(Contender::try_new(kind, folder, remote.clone(), &settings).await?);
            }
            fields.push(contenders);
        }
        report.begin(folder)?;
        for query in queries {
            let mut expected = None;
            // Variants do not take turns: each would find the buffer pools sized for another.
            for (variant, contenders) in variants.iter().zip(&fields) {
                let heat = Heat { folder, query, variant };
                match measure(contenders, query, common.runs.get(), &mut expected).await {
                    Ok(all) => report.add(&heat, all)?,
                    Err(error) => report.add_error(&heat, &error)?,
                }
            }
        }
    }
    report.finish(&kinds, &variants)
}

fn uses_gpu(kind: &Kind) -> bool {
    matches!(kind, Kind::Gpu | Kind::Auto)
}

/// The engines that were asked for, or else all that can run, with their devices ready.
async fn choose(asked: &[Kind]) -> Result<Vec<Kind>> {
    let mut kinds = if asked.is_empty() { Kind::value_variants() } else { asked }.to_vec();
    if !kinds.iter().any(uses_gpu) {
        return Ok(kinds);
    }
    match diagnostics::start_gpus().await {
        Err(missing) if asked.contains(&Kind::Gpu) => return Err(missing.into()),
        Err(missing) if asked.is_empty() => {
            eprintln!("leaving out gpu and auto: {missing}");
            kinds.retain(|kind| !uses_gpu(kind));
        }
        // Until a device has passed its self-check, `auto` would only time the cores.
        Ok(_) if kinds.contains(&Kind::Auto) => {
            let start = Instant::now();
            while !diagnostics::has_trusted_gpu() {
                if start.elapsed() > Duration::from_secs(65) {
                    return Err(failure(
                        "no device passed its self-check: run hscan doctor".into(),
                    ));
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        _ => {}
    }
    Ok(kinds)
}

/// `first` keeps the query's first answer, which all later ones are compared with.
async fn measure(
    contenders: &[Contender],
    query: &Query,
    runs: usize,
    first: &mut Option<Answer>,
) -> Result<Vec<Measured>> {
    let mut all = Vec::new();
    for contender in contenders {
        let answer = contender.answer(query).await?;
        let expected = first.get_or_insert_with(|| answer.clone());
        let from_first = answer.difference(expected);
        let from_published = || query.published?.difference(answer.batches.as_ref()?);
        let difference = (from_first
            .map(|how| format!("differs from {}: {how}", contenders[0].kind)))
        .or_else(|| Some(format!("differs from the published answer: {}", from_published()?)));
        all.push(Measured {
            kind: contender.kind,
            rows: answer.rows,
            difference,
            runs: Vec::new(),
        });
    }
    // Engines take turns, so that a change in the machine's load falls on all of them.
    for _ in 0..runs {
        for (contender, measured) in contenders.iter().zip(&mut all) {
            measured.runs.push(contender.time(query).await?);
        }
    }
    Ok(all)
}
