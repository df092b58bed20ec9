//! Runs scripts, a statement at a time.

use std::future::ready;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::{JoinSet, SpawnedTask};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream, execute_stream_partitioned};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::{Dialect, dialect_from_str};
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use futures::TryStreamExt;
use tokio::task::JoinError;

use crate::cli::output::{self, Format};
use crate::cli::session::Session;
use crate::cli::staged::StagedFile;
use crate::mend_statement;

#[derive(Clone)]
pub struct Runner {
    pub session: Session,
    pub format: Format,
    pub timing: bool,
}

impl Runner {
    /// Runs the scripts in order, up to the first error. Dropping the future cancels them.
    pub async fn run(&self, scripts: Vec<String>) -> Result<()> {
        let runner = self.clone();
        on_worker(async move {
            for script in scripts {
                // Each is parsed in its turn, so those before a syntax error still run.
                for statement in runner.tokens(&script)?.split(is_semicolon) {
                    if !statement.iter().all(is_blank) {
                        runner.run_statement(statement.to_vec()).await?;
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
        let dialect = dialect(&self.session.ctx.state_ref().read())?;
        Ok(Tokenizer::new(&*dialect, script).tokenize_with_location().map_err(ParserError::from)?)
    }

    async fn run_statement(&self, tokens: Vec<TokenWithSpan>) -> Result<()> {
        let start = Instant::now();
        let ctx = &self.session.ctx;
        let state = ctx.state();
        let statement = parse(&state, tokens)?;
        let mut plan = state.statement_to_plan(statement).await?;
        // A query needs nothing more of the context, which would copy its state again.
        let state = if matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Statement(_)) {
            let state;
            (state, plan) = ctx.execute_logical_plan(plan).await?.into_parts();
            state
        } else {
            state
        };
        let staged = StagedFile::of(&mut plan, &state).await?;
        let (plan, task) = (state.create_physical_plan(&plan).await?, state.task_ctx());
        let rows = if self.format == Format::None || plan.schema().fields().is_empty() {
            drain(plan, task).await?
        } else {
            output::write(self.format, execute_stream(plan, task)?).await?
        };
        if let Some(file) = staged {
            file.publish().await?;
        }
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

fn dialect(state: &SessionState) -> Result<Box<dyn Dialect>> {
    let name = &state.config_options().sql_parser.dialect;
    dialect_from_str(name).ok_or_else(|| plan_datafusion_err!("there is no SQL dialect {name}"))
}

fn parse(state: &SessionState, tokens: Vec<TokenWithSpan>) -> Result<Statement> {
    let dialect = dialect(state)?;
    let mut parser = DFParserBuilder::new(tokens)
        .with_dialect(&*dialect)
        .with_recursion_limit(state.config_options().sql_parser.recursion_limit.get())
        .build()?;
    let statement = parser.parse_statements()?.pop_front();
    mend_statement(statement.ok_or_else(|| plan_datafusion_err!("no statement"))?, state)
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
