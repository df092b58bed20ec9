//! Runs scripts, a statement at a time.

use std::future::ready;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::physical_plan::{
    ExecutionPlan, collect, execute_stream, execute_stream_partitioned,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use futures::TryStreamExt;
use tokio::task::JoinError;

use crate::cli::output::{self, Format};
use crate::cli::progress::Progress;
use crate::cli::session::Session;
use crate::cli::signals::{self, Ends, Ticket};
use crate::cli::staged::{self, Staging};
use crate::cli::{copy, hints};
use crate::statement::{keyword, parse, tokenize};

#[derive(Clone)]
pub struct Runner {
    pub session: Session,
    pub format: Format,
    pub timing: bool,
}

impl Runner {
    /// Runs the scripts in order, up to the first error. Dropping the future cancels them.
    pub async fn run(&self, scripts: Vec<String>) -> Result<()> {
        let (runner, ticket) = (self.clone(), Ticket::take());
        on_worker(async move {
            for script in scripts {
                // Each is parsed in its turn, so those before a syntax error still run.
                for statement in runner.tokens(&script)?.split(is_semicolon) {
                    if !statement.iter().all(is_blank) {
                        ticket.check()?;
                        let outcome = runner.run_statement(statement, ticket).await;
                        outcome.map_err(|error| hints::add(error, &runner.session, statement))?;
                    }
                }
            }
            Ok(())
        })
        .await
    }

    /// Whether `script` is blank or ends in a semicolon that is outside any string or comment.
    pub fn is_complete(&self, script: &str) -> bool {
        self.tokens(script).is_ok_and(|tokens| {
            tokens.iter().rfind(|token| !is_blank(token)).is_none_or(is_semicolon)
        })
    }

    fn tokens(&self, script: &str) -> Result<Vec<TokenWithSpan>> {
        tokenize(&self.session.ctx.state_ref().read(), script)
    }

    async fn run_statement(&self, tokens: &[TokenWithSpan], ticket: Ticket) -> Result<()> {
        let start = Instant::now();
        let progress = Progress::start();
        let ctx = &self.session.ctx;
        let state = ctx.state();
        let mut statement = parse(&state, tokens)?;
        copy::mend(&mut statement, &state)?;
        let mut plan = state.statement_to_plan(statement).await?;
        // A query needs nothing more of the context, which would copy its state again.
        let state = if matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Statement(_)) {
            let state;
            (state, plan) = ctx.execute_logical_plan(plan).await?.into_parts();
            state
        } else {
            state
        };
        copy::check_columns(&plan)?;
        let writes = staged::writes(&plan);
        let plan = state.create_physical_plan(&plan).await?;
        if let Some(progress) = &progress {
            progress.follow(&plan);
        }
        let format = match self.format {
            _ if plan.schema().fields().is_empty() => Format::None,
            Format::Preview if is_description(tokens) => Format::Table,
            format => format,
        };
        let rows = if writes {
            let result = write_files(Arc::clone(&plan), &state, ticket).await?;
            output::write(format, result, ticket).await?
        } else if format == Format::None {
            drain(Arc::clone(&plan), state.task_ctx()).await?
        } else {
            let result = execute_stream(Arc::clone(&plan), state.task_ctx())?;
            output::write(format, result, ticket).await?
        };
        drop(progress);
        if self.timing {
            let line = format!("{rows} rows in {:.3} ms\n", start.elapsed().as_secs_f64() * 1e3);
            io::stderr().write_all(line.as_bytes())?;
        }
        Ok(())
    }
}

fn is_semicolon(token: &TokenWithSpan) -> bool {
    token.token == Token::SemiColon
}

fn is_blank(token: &TokenWithSpan) -> bool {
    matches!(token.token, Token::Whitespace(_))
}

/// Whether a statement describes a plan, a table or the session instead of returning data.
fn is_description(tokens: &[TokenWithSpan]) -> bool {
    let first = tokens.iter().find(|token| !is_blank(token)).map(|own| keyword(&own.token));
    matches!(first, Some(Keyword::EXPLAIN | Keyword::DESCRIBE | Keyword::DESC | Keyword::SHOW))
}

/// Runs a plan that writes files. Its result, a count, is returned only once they are in place.
async fn write_files(
    plan: Arc<dyn ExecutionPlan>,
    state: &SessionState,
    ticket: Ticket,
) -> Result<SendableRecordBatchStream> {
    signals::watch(Ends::Process)?;
    let (schema, staging) = (plan.schema(), Staging::begin());
    let outcome = collect(plan, staging.task(state)).await;
    let batches = staging.finish(ticket.check().and(outcome)).await?;
    Ok(Box::pin(MemoryStream::try_new(batches, schema, None)?))
}

/// Runs `work` as a task, where it wakes other tasks without a switch of threads.
pub async fn on_worker<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    SpawnedTask::spawn(work).await.map_err(join_error)?
}

/// Runs a plan and counts its rows.
pub async fn drain(plan: Arc<dyn ExecutionPlan>, task: Arc<TaskContext>) -> Result<usize> {
    let counts = fold(plan, task, 0, |rows, batch| Ok(rows + batch.num_rows())).await?;
    Ok(counts.into_iter().sum())
}

/// Folds each partition's batches in the task that makes them. The results are in no order.
pub async fn fold<T: Clone + Send + 'static>(
    plan: Arc<dyn ExecutionPlan>,
    task: Arc<TaskContext>,
    start: T,
    step: fn(T, RecordBatch) -> Result<T>,
) -> Result<Vec<T>> {
    let step = move |sum, batch| ready(step(sum, batch));
    let mut streams = execute_stream_partitioned(plan, task)?;
    if streams.len() == 1 {
        return Ok(vec![streams.remove(0).try_fold(start, step).await?]);
    }
    let (mut tasks, mut results) = (JoinSet::new(), Vec::new());
    for stream in streams {
        tasks.spawn(stream.try_fold(start.clone(), step));
    }
    while let Some(result) = tasks.join_next().await {
        results.push(result.map_err(join_error)??);
    }
    Ok(results)
}

pub fn join_error(error: JoinError) -> DataFusionError {
    DataFusionError::ExecutionJoin(error.into())
}
