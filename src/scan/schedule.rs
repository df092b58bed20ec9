//! What a partition does next. It is a function of the [`Situation`] alone, and does no work itself.
//!
//! ```text
//!                   ┌─ StartOnGpu, StartAhead ─┐   (passes that run as tasks, kept in order)
//!                   ▼                          │
//! AwaitUnit ◀──▶ no pass ──────────────────────┘
//!                │  │  ▲
//!       Finish ◀─┘  │  └───────────── its last batch is out ─────────────┐
//!                   └─ RunHere, TakeOldest ─▶ has a pass ─▶ ReturnRows ──┘
//!                                               │   ▲
//!                                               └───┘ StartOnGpu, StartAhead
//! ```

use super::{HybridScanOptions, Query};

/// How far an ordered read decodes ahead of its consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadAhead {
    /// Up to 128 MiB of rows for each thread, for a consumer that streams.
    Bounded,
    /// As far as the threads get, for a consumer that keeps every batch anyway.
    Unbounded,
}

/// The next unit, as far as the schedule cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// Reading it is cheap, so the partition's own task can do that.
    Local,
    /// It should be fetched, or decoded, by a task of its own.
    Ahead,
    /// Its file is being opened.
    Opening,
    /// There is no more.
    Nothing,
}

/// The part that GPUs have in the next pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GpuRole {
    None,
    /// They take it if they have room now, and otherwise the cores do.
    Helping,
    /// It waits for them.
    Only,
}

/// Where a partition stands.
#[derive(Clone, Copy, Debug)]
pub(super) struct Situation {
    pub next: Next,
    pub gpu: GpuRole,
    /// Whether it holds a pass whose rows it is about to return.
    pub has_pass: bool,
    /// Passes that have been started as tasks, and their stored bytes.
    pub ahead: usize,
    pub ahead_bytes: usize,
    pub is_oldest_ready: bool,
    /// Whether it may return the next unit's rows before those of the passes ahead.
    pub is_order_free: bool,
    /// Whether the GPUs, or the memory pool, have just turned a pass down.
    pub is_gpu_full: bool,
    pub is_memory_short: bool,
}

/// How many passes a partition may have ahead.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub gpu_passes: usize,
    pub cpu_passes: usize,
    /// Of the stored pages of all passes ahead, the next one's included.
    pub cpu_bytes: usize,
    /// A limit or a top-k may need only the first passes. Such a scan starts with one, and reads
    /// further ahead with each that it has returned.
    pub caution: Option<usize>,
}

impl Limits {
    /// The `caution` of a scan that has returned so many `passes`.
    pub fn caution(query: &Query, limit: Option<usize>, passes: usize) -> Option<usize> {
        (limit.is_some() || query.is_changing()).then(|| 1 << (2 * passes).min(16))
    }

    /// For passes that only fetch ahead, as the settings say.
    pub fn prefetch(options: &HybridScanOptions) -> Self {
        let (cpu_passes, cpu_bytes) = (options.prefetch_passes, options.prefetch_bytes);
        Self { gpu_passes: 0, cpu_passes, cpu_bytes, caution: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    StartOnGpu,
    /// Start a CPU pass as a task.
    StartAhead,
    /// Run a CPU pass on the partition's own task.
    RunHere,
    /// Wait for the oldest pass ahead.
    TakeOldest,
    AwaitUnit,
    ReturnRows,
    Finish,
}

impl Situation {
    pub fn action(&self, limits: &Limits) -> Action {
        let has_unit = matches!(self.next, Next::Local | Next::Ahead);
        // With nothing else to do, a pass starts whatever the limits say.
        let is_idle = self.ahead == 0 && !self.has_pass;
        let may_look_ahead = !self.is_memory_short
            && limits.caution.is_none_or(|most| !self.has_pass && self.ahead < most);
        let has_gpu_room = is_idle || may_look_ahead && self.ahead < limits.gpu_passes;
        let has_cpu_room = is_idle
            || may_look_ahead
                && self.ahead < limits.cpu_passes
                && self.ahead_bytes <= limits.cpu_bytes;
        let may_use_cpu = self.gpu != GpuRole::Only;

        if has_unit && self.gpu != GpuRole::None && !self.is_gpu_full && has_gpu_room {
            Action::StartOnGpu
        } else if self.next == Next::Ahead && may_use_cpu && has_cpu_room {
            Action::StartAhead
        } else if self.has_pass {
            Action::ReturnRows
        } else if self.is_oldest_ready {
            Action::TakeOldest
        } else if self.next == Next::Local && may_use_cpu && (is_idle || self.is_order_free) {
            Action::RunHere
        } else if self.ahead > 0 {
            Action::TakeOldest
        } else if self.next == Next::Nothing {
            Action::Finish
        } else {
            Action::AwaitUnit
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;

    const LIMITS: Limits = Limits { gpu_passes: 2, cpu_passes: 4, cpu_bytes: 100, caution: None };
    const IDLE: Situation = Situation {
        next: Next::Local,
        gpu: GpuRole::None,
        has_pass: false,
        ahead: 0,
        ahead_bytes: 0,
        is_oldest_ready: false,
        is_order_free: true,
        is_gpu_full: false,
        is_memory_short: false,
    };

    fn action(situation: Situation) -> Action {
        situation.action(&LIMITS)
    }

    #[test]
    fn a_local_scan_runs_on_its_own_task_until_nothing_is_left() {
        assert_eq!(action(IDLE), RunHere);
        assert_eq!(action(Situation { has_pass: true, ..IDLE }), ReturnRows);
        assert_eq!(action(Situation { next: Next::Opening, ..IDLE }), AwaitUnit);
        assert_eq!(action(Situation { next: Next::Nothing, ahead: 1, ..IDLE }), TakeOldest);
        assert_eq!(action(Situation { next: Next::Nothing, ..IDLE }), Finish);
    }

    #[test]
    fn prefetch_stops_at_each_limit_but_never_before_the_first_pass() {
        let remote = Situation { next: Next::Ahead, ahead: 3, ahead_bytes: 100, ..IDLE };
        assert_eq!(action(remote), StartAhead);
        assert_eq!(action(Situation { has_pass: true, ..remote }), StartAhead);
        assert_eq!(action(Situation { ahead: 4, ..remote }), TakeOldest);
        assert_eq!(action(Situation { ahead_bytes: 101, ..remote }), TakeOldest);
        assert_eq!(action(Situation { is_memory_short: true, ..remote }), TakeOldest);
        let first = Situation { ahead: 0, ahead_bytes: 999, is_memory_short: true, ..remote };
        assert_eq!(action(first), StartAhead);
    }

    #[test]
    fn a_cautious_scan_starts_nothing_while_it_has_rows_to_return() {
        let limits = Limits { caution: Some(1), ..LIMITS };
        let remote = Situation { next: Next::Ahead, ..IDLE };
        assert_eq!(remote.action(&limits), StartAhead);
        assert_eq!(Situation { ahead: 1, ..remote }.action(&limits), TakeOldest);
        assert_eq!(Situation { has_pass: true, ..remote }.action(&limits), ReturnRows);
    }

    #[test]
    fn the_cores_take_what_a_busy_gpu_leaves_unless_order_matters() {
        let helping = Situation { gpu: GpuRole::Helping, ahead: 1, ..IDLE };
        assert_eq!(action(helping), StartOnGpu);
        assert_eq!(action(Situation { is_gpu_full: true, ..helping }), RunHere);
        let busy = Situation { ahead: 2, ..helping };
        assert_eq!(action(busy), RunHere);
        assert_eq!(action(Situation { is_oldest_ready: true, ..busy }), TakeOldest);
        assert_eq!(action(Situation { is_order_free: false, ..busy }), TakeOldest);
    }

    /// No situation makes a partition stall, wait for nothing, or give a GPU's pass to the cores.
    #[test]
    fn every_action_can_be_carried_out() {
        let nexts = [Next::Local, Next::Ahead, Next::Opening, Next::Nothing];
        let roles = [GpuRole::None, GpuRole::Helping, GpuRole::Only];
        for case in 0..4 * 3 * 6 * 32 {
            let (flag, ahead) = (|bit: usize| case >> bit & 1 == 1, case / 32 % 6);
            let gpu = roles[case / 192 % 3];
            let now = Situation {
                next: nexts[case / 576],
                gpu,
                has_pass: flag(0),
                ahead,
                ahead_bytes: 30 * ahead,
                is_oldest_ready: flag(1) && ahead > 0,
                is_order_free: flag(2),
                is_gpu_full: flag(3) && gpu == GpuRole::Helping,
                is_memory_short: flag(4),
            };
            let has_unit = matches!(now.next, Next::Local | Next::Ahead);
            let is_possible = match action(now) {
                StartOnGpu => has_unit && gpu != GpuRole::None,
                StartAhead => has_unit && gpu != GpuRole::Only,
                RunHere => has_unit && gpu != GpuRole::Only && !now.has_pass,
                TakeOldest => ahead > 0 && !now.has_pass,
                AwaitUnit => now.next == Next::Opening,
                ReturnRows => now.has_pass,
                Finish => now.next == Next::Nothing && ahead == 0 && !now.has_pass,
            };
            assert!(is_possible, "{now:?} gives {:?}", action(now));
        }
    }
}
