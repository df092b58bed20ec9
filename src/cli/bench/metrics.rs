//! The metrics of a plan that has run.

use std::collections::BTreeMap;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricValue;

/// The names of the timers of a scan's phases start with this.
const PHASE: &str = "time_";

/// Sums over all nodes and partitions, by name.
#[derive(Clone, Default)]
pub struct Metrics {
    pub counts: BTreeMap<String, usize>,
    /// Threads work side by side, so these can add up to more than the query took.
    pub phases_ms: BTreeMap<String, f64>,
}

impl Metrics {
    pub fn of(plan: &dyn ExecutionPlan) -> Self {
        let mut metrics = Self::default();
        metrics.add(plan);
        metrics
    }

    fn add(&mut self, plan: &dyn ExecutionPlan) {
        for metric in plan.metrics().unwrap_or_default().iter() {
            let (name, value) = (metric.value().name(), metric.value().as_usize());
            match metric.value() {
                MetricValue::Time { .. } if name.starts_with(PHASE) => {
                    *self.phases_ms.entry(name.into()).or_default() += value as f64 / 1e6;
                }
                MetricValue::Count { .. } => *self.counts.entry(name.into()).or_default() += value,
                _ => {}
            }
        }
        plan.children().into_iter().for_each(|child| self.add(&**child));
    }

    pub fn count(&self, name: &str) -> usize {
        self.counts.get(name).copied().unwrap_or(0)
    }

    /// The phases that took any time, and the hits in the device cache, on one line.
    pub fn profile(&self) -> Option<String> {
        let phases = self.phases_ms.iter().filter(|(_, ms)| **ms > 0.0);
        let mut parts: Vec<_> =
            phases.map(|(name, ms)| format!("{} {ms:.1} ms", &name[PHASE.len()..])).collect();
        if let hits @ 1.. = self.count("gpu_cache_hits") {
            parts.push(format!("{hits} cache hits"));
        }
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
