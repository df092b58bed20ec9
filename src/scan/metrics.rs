//! What a scan did, over all its partitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::decode::{Counters, Timer};
use crate::io::Traffic;
use crate::prune::{Observer, Stage};

/// A number that many threads add to.
#[derive(Debug, Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Metrics {
    pub files_opened: Count,
    pub files_pruned: Count,
    pub row_groups: Count,
    pub pruned_by_statistics: Count,
    pub pruned_by_bloom_filter: Count,
    pub pruned_by_dictionary: Count,
    pub pruned_by_limit: Count,
    pub fully_matched: Count,
    pub rows_pruned_by_page_index: Count,
    pub rows_filtered: Count,
    pub rows_filtered_dynamically: Count,
    pub rows_decoded: Count,
    pub passes: Count,
    pub passes_rerun: Count,
    pub time_open: Timer,
    pub time_prune: Timer,
    pub time_headers: Timer,
    pub time_dictionaries: Timer,
    pub time_filter: Timer,
    pub time_select: Timer,
    pub time_batches: Timer,
    pub traffic: Arc<Traffic>,
    pub decode: Arc<Counters>,
}

impl Metrics {
    /// Each count's name and value.
    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        let all = [
            ("files_opened", &self.files_opened.0),
            ("files_pruned", &self.files_pruned.0),
            ("row_groups", &self.row_groups.0),
            ("row_groups_pruned_statistics", &self.pruned_by_statistics.0),
            ("row_groups_pruned_bloom_filter", &self.pruned_by_bloom_filter.0),
            ("row_groups_pruned_dictionary", &self.pruned_by_dictionary.0),
            ("row_groups_pruned_limit", &self.pruned_by_limit.0),
            ("row_groups_fully_matched", &self.fully_matched.0),
            ("page_index_rows_pruned", &self.rows_pruned_by_page_index.0),
            ("filter_rows_pruned", &self.rows_filtered.0),
            ("dynamic_filter_rows_pruned", &self.rows_filtered_dynamically.0),
            ("rows_decoded", &self.rows_decoded.0),
            ("passes", &self.passes.0),
            ("passes_rerun_on_cpu", &self.passes_rerun.0),
            ("requests", &self.traffic.requests),
            ("bytes_scanned", &self.traffic.bytes),
            ("gpu_pages", &self.decode.gpu_pages),
            ("cpu_pages", &self.decode.cpu_pages),
            ("general_pages", &self.decode.general_pages),
            ("bytes_to_device", &self.decode.bytes_to_device),
            ("bytes_from_device", &self.decode.bytes_from_device),
            ("gpu_copies", &self.decode.copies),
            ("gpu_launches", &self.decode.launches),
            ("gpu_syncs", &self.decode.syncs),
            ("gpu_cache_hits", &self.decode.cache_hits),
        ];
        all.into_iter().map(|(name, value)| (name, value.load(Relaxed))).collect()
    }

    /// Each phase's name, and its nanoseconds summed over all threads.
    pub fn times(&self) -> Vec<(&'static str, u64)> {
        let all = [
            ("time_open", &self.time_open),
            ("time_prune", &self.time_prune),
            ("time_read", &self.traffic.time),
            ("time_headers", &self.time_headers),
            ("time_dictionaries", &self.time_dictionaries),
            ("time_filter", &self.time_filter),
            ("time_select", &self.time_select),
            ("time_batches", &self.time_batches),
            ("time_gpu_queued", &self.decode.time_gpu_queued),
            ("time_gpu_tables", &self.decode.time_gpu_tables),
            ("time_gpu_submit", &self.decode.time_gpu_submit),
            ("time_gpu_wait", &self.decode.time_gpu_wait),
        ];
        all.into_iter().map(|(name, timer)| (name, timer.nanoseconds())).collect()
    }
}

impl Observer for Metrics {
    fn skipped(&self, stage: Stage, units: usize, rows: u64) {
        match stage {
            Stage::Files => self.files_pruned.add(units),
            Stage::Statistics => self.pruned_by_statistics.add(units),
            Stage::PageIndex => self.rows_pruned_by_page_index.add(rows as usize),
            Stage::BloomFilters => self.pruned_by_bloom_filter.add(units),
            Stage::Dictionaries => self.pruned_by_dictionary.add(units),
        }
    }
}
