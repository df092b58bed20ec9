//! One engine with a folder's tables, and what it measures of a query.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use clap::ValueEnum;
use datafusion::common::Result;
use datafusion::execution::object_store::ObjectStoreUrl;

use super::answer::Answer;
use super::metrics::Metrics;
use super::queries::Query;
use super::remote::{self, Remote};
use crate::Device;
use crate::cli::runner::{drain, fold, on_worker};
use crate::cli::session::{Engine, Session};
use crate::cli::tuning::Setting;
use crate::cli::{at, failure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// DataFusion's scan as it ships
    Stock,
    /// DataFusion's scan with pushdown_filters and reorder_filters
    Pushdown,
    /// The hybrid scan on the cores
    Cpu,
    /// The hybrid scan on the GPU
    Gpu,
    /// The hybrid scan on both
    Auto,
}

impl Kind {
    /// The hybrid scan's device, or `None` for the stock scan.
    pub fn device(self) -> Option<Device> {
        match self {
            Self::Stock | Self::Pushdown => None,
            Self::Cpu => Some(Device::Cpu),
            Self::Gpu => Some(Device::Gpu),
            Self::Auto => Some(Device::Auto),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One run of a query.
#[derive(Clone)]
pub struct Run {
    pub ms: f64,
    pub metrics: Metrics,
    /// The requests and the bytes that a [`Remote`] served.
    pub served: Option<(u64, u64)>,
}

pub struct Contender {
    pub kind: Kind,
    pub session: Session,
    remote: Option<Arc<Remote>>,
}

impl Contender {
    pub async fn try_new(
        kind: Kind,
        folder: &Path,
        remote: Option<Arc<Remote>>,
        settings: &[Setting],
    ) -> Result<Self> {
        let engine = if kind.device().is_some() { Engine::Hybrid } else { Engine::Builtin };
        let session = Session::try_new(engine, kind.device().unwrap_or_default())?;
        if kind == Kind::Pushdown {
            session.set("datafusion.execution.parquet.pushdown_filters", "true")?;
            session.set("datafusion.execution.parquet.reorder_filters", "true")?;
        }
        session.tune(settings)?;
        if let Some(remote) = &remote {
            let url = ObjectStoreUrl::parse(remote::URL)?;
            session.ctx.register_object_store(url.as_ref(), remote.clone());
        }
        let mut has_tables = false;
        for entry in folder.read_dir().map_err(at(folder))? {
            let entry = entry?;
            let (path, file) = (entry.path(), entry.file_name().display().to_string());
            let Some(name) = file.strip_suffix(".parquet") else { continue };
            let location = match remote {
                Some(_) => format!("{}{file}{}", remote::URL, if path.is_dir() { "/" } else { "" }),
                None => path.display().to_string(),
            };
            session.register(name, &location).await?;
            has_tables = true;
        }
        if !has_tables {
            return Err(failure(format!("{} has no NAME.parquet", folder.display())));
        }
        Ok(Self { kind, session, remote })
    }

    /// Runs a query for its result, which also warms the caches.
    pub async fn answer(&self, query: &Query) -> Result<Answer> {
        let (ctx, Query { sql, published, .. }) = (self.session.ctx.clone(), query.clone());
        let work = async move {
            let frame = ctx.sql(&sql).await?;
            let empty = Answer::new(frame.logical_plan(), published.is_some());
            let plan = frame.create_physical_plan().await?;
            Ok(Answer::merge(fold(plan, frame.task_ctx().into(), empty, Answer::push).await?))
        };
        on_worker(work)
            .await
            .map_err(|error| error.context(format!("{} on {}", query.name, self.kind)))
    }

    /// Times the planning and the draining of a query.
    pub async fn time(&self, query: &Query) -> Result<Run> {
        let (ctx, sql) = (self.session.ctx.clone(), query.sql.clone());
        let take_counts = || self.remote.as_ref().map(|remote| remote.take_counts());
        take_counts();
        let (ms, plan) = on_worker(async move {
            let start = Instant::now();
            let state = ctx.state();
            let plan = state.create_physical_plan(&state.create_logical_plan(&sql).await?).await?;
            drain(Arc::clone(&plan), state.task_ctx()).await?;
            Ok((start.elapsed().as_secs_f64() * 1e3, plan))
        })
        .await?;
        Ok(Run { ms, metrics: Metrics::of(&*plan), served: take_counts() })
    }
}
