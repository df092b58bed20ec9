//! `docs/settings.md` against the code.

use std::collections::BTreeMap;

use datafusion::common::config::ExtensionOptions;
use datafusion_hybrid_scan::{Device, HybridScanOptions};

use crate::common::*;

/// The cells of each row of the first table after a heading.
fn table_after(heading: &str) -> Vec<Vec<&'static str>> {
    let (_, rest) = include_str!("../../docs/settings.md").split_once(heading).unwrap();
    let lines = rest.lines().skip_while(|line| !line.starts_with('|'));
    let rows = lines.take_while(|line| line.starts_with('|')).skip(2);
    rows.map(|row| row.split('|').skip(1).map(str::trim).collect()).collect()
}

#[test]
fn every_setting_is_documented_with_its_default() {
    let default = |text: &str| match text {
        "none" => None,
        "all" => Some(String::new()),
        _ => Some(match text.strip_suffix(" MiB") {
            Some(count) => (count.parse::<usize>().unwrap() << 20).to_string(),
            None => text.replace(['`', ','], ""),
        }),
    };
    let documented: BTreeMap<_, _> = (table_after("## `hybrid_scan.*`").iter())
        .map(|row| (format!("hybrid_scan.{}", row[0].trim_matches('`')), default(row[1])))
        .collect();
    let entries = HybridScanOptions::default().entries().into_iter();
    assert_eq!(documented, entries.map(|entry| (entry.key, entry.value)).collect());
}

#[tokio::test]
async fn every_metric_of_our_own_is_documented() {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session(Device::Gpu));
    write_file(folder.path().join("a.parquet"), &events(0..1000), layout(500, 100));
    register(&ctx, "t", folder.path()).await;
    let answer = query(&ctx, "SELECT v FROM t WHERE s = 'name-1'").await;
    let documented: String = table_after("## Metrics").iter().map(|row| row[0]).collect();
    let metrics = scans(&answer.plan)[0].metrics().unwrap();
    let own = Vec::from_iter(metrics.iter().filter(|metric| metric.partition().is_none()));
    assert!(own.len() > 20);
    for name in own.iter().map(|metric| metric.value().name()) {
        assert!(documented.contains(&format!("`{name}`")), "{name}");
    }
}
