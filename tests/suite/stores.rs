//! Object stores: what is requested, and what happens when they misbehave.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_hybrid_scan::Device;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use object_store::*;
use parking_lot::Mutex;

use crate::common::*;

/// What a [`Spy`] does to one request.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Refused,
    Short,
    BrokenBody,
}

#[derive(Clone, Debug, Default)]
pub struct Log {
    pub requests: usize,
    pub bytes: usize,
    pub in_flight: usize,
    pub most_in_flight: usize,
    /// Requests that named a version, for which S3 wants a permission of its own.
    pub versioned: usize,
    /// The folders that were listed to any depth.
    pub listed: Vec<String>,
    /// The request to spoil, counted from 0.
    pub mishap: Option<(usize, Mishap)>,
}

/// A store in memory, with a little latency, that counts its reads.
#[derive(Debug)]
pub struct Spy {
    inner: ThrottledStore<InMemory>,
    pub log: Mutex<Log>,
}

impl Spy {
    /// A store whose folder `t` has so many files of [`events`], in pages of 1,000 rows.
    pub async fn with_events(files: i64, rows: i64, group_rows: usize) -> Arc<Self> {
        let latency =
            ThrottleConfig { wait_get_per_call: Duration::from_millis(2), ..Default::default() };
        let spy =
            Self { inner: ThrottledStore::new(InMemory::new(), latency), log: Mutex::default() };
        for file in 0..files {
            let bytes = plain_events(file * rows..(file + 1) * rows, group_rows);
            spy.put(&format!("t/{file:03}.parquet").into(), bytes.into()).await.unwrap();
        }
        Arc::new(spy)
    }

    /// Makes the folder table `t` of a session.
    pub async fn register(self: &Arc<Self>, ctx: &SessionContext) {
        ctx.register_object_store(&"spy://lake".parse().unwrap(), Arc::clone(self) as _);
        run(ctx, "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'spy://lake/t/'").await;
    }

    /// The log so far. A new one starts.
    pub fn take_log(&self) -> Log {
        let mut log = self.log.lock();
        let next = Log { in_flight: log.in_flight, ..Log::default() };
        std::mem::replace(&mut log, next)
    }
}

/// The file's size depends only on the number of rows, and a page is read without a dictionary.
fn plain_events(ids: std::ops::Range<i64>, group_rows: usize) -> Bytes {
    let properties = layout(group_rows, 1000)
        .set_dictionary_enabled(false)
        .set_compression(parquet::basic::Compression::UNCOMPRESSED);
    file_bytes(&events(ids), properties)
}

/// The reply of a bucket that keeps versions.
fn with_version(mut reply: GetResult) -> GetResult {
    reply.meta.version = reply.meta.e_tag.clone();
    reply
}

struct InFlight<'a>(&'a Mutex<Log>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.lock().in_flight -= 1;
    }
}

impl fmt::Display for Spy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Spy")
    }
}

#[async_trait]
impl ObjectStore for Spy {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        if options.head {
            return self.inner.get_opts(path, options).await.map(with_version);
        }
        let (mishap, _in_flight) = {
            let log = &mut *self.log.lock();
            log.requests += 1;
            log.versioned += usize::from(options.version.is_some());
            log.in_flight += 1;
            log.most_in_flight = log.most_in_flight.max(log.in_flight);
            (log.mishap.filter(|(request, _)| request + 1 == log.requests), InFlight(&self.log))
        };
        let mut reply = with_version(self.inner.get_opts(path, options).await?);
        self.log.lock().bytes += (reply.range.end - reply.range.start) as usize;
        let failure = || Error::Generic { store: "Spy", source: "planted failure".into() };
        let GetResultPayload::Stream(body) = reply.payload else { unreachable!() };
        let cut = |bytes: Bytes| bytes.slice(..bytes.len() - 1);
        reply.payload = GetResultPayload::Stream(match mishap {
            None => body,
            Some((_, Mishap::Refused)) => return Err(failure()),
            Some((_, Mishap::Short)) => body.map_ok(cut).boxed(),
            Some((_, Mishap::BrokenBody)) => {
                body.map_ok(cut).chain(futures::stream::iter([Err(failure())])).boxed()
            }
        });
        Ok(reply)
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.inner.put_opts(path, data, how).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.log.lock().listed.extend(prefix.map(Path::to_string));
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

fn one_partition(device: Device) -> SessionContext {
    session_with(device, config().with_target_partitions(1), Arc::default())
}

#[tokio::test]
async fn a_footer_takes_one_request_and_is_kept() {
    let (spy, ctx) = (Spy::with_events(3, 20_000, 10_000).await, session(Device::Cpu));
    spy.register(&ctx).await;
    assert_eq!(spy.take_log().requests, 3);
    assert_eq!(query(&ctx, "SELECT count(*) FROM t").await.rows(), ["60000"]);
    assert_eq!(spy.take_log().requests, 0);

    let ctx = session(Device::Cpu);
    run(&ctx, "SET datafusion.execution.parquet.metadata_size_hint = 100").await;
    spy.register(&ctx).await;
    assert_eq!(spy.take_log().requests, 6);
}

#[tokio::test]
async fn a_strong_etag_is_enough_in_a_bucket_with_versions() {
    let (spy, ctx) = (Spy::with_events(1, 5000, 1000).await, one_partition(Device::Cpu));
    spy.register(&ctx).await;
    register(&ctx, "one", "spy://lake/t/000.parquet").await;
    assert_eq!(query(&ctx, "SELECT v FROM one").await.num_rows(), 5000);
    assert_eq!(spy.take_log().versioned, 0);
}

#[tokio::test]
async fn only_surviving_pages_are_fetched_and_neighbours_together() {
    let spy = Spy::with_events(1, 50_000, 50_000).await;
    for device in DEVICES {
        let ctx = one_partition(device);
        spy.register(&ctx).await;
        spy.take_log();
        let answer = query(&ctx, "SELECT v FROM t WHERE id = 33333").await;
        assert_eq!(answer.rows(), [noise(33333).to_string()]);
        let log = spy.take_log();
        assert!(log.bytes < 17_000 && log.most_in_flight == 2, "two pages at once: {log:?}");
        assert_eq!(answer.metric("requests"), log.requests);
        assert_eq!(answer.metric("bytes_scanned"), log.bytes);

        // Only the filter's own column can tell where this row is.
        let sql = format!("SELECT id FROM t WHERE v + 1 = {}", noise(777) + 1);
        assert_eq!(query(&ctx, &sql).await.rows(), ["777"]);
        let log = spy.take_log();
        assert!(log.bytes < 420_000 && log.requests == 2, "a column and a page: {log:?}");

        assert_eq!(query(&ctx, "SELECT * FROM t").await.num_rows(), 50_000);
        assert_eq!(spy.take_log().requests, 1);
    }
}

#[tokio::test]
async fn prefetch_overlaps_requests_within_its_settings() {
    let spy = Spy::with_events(1, 32_000, 2000).await;
    for (setting, overlap) in
        [("passes = 32", 16..=16), ("passes = 4", 4..=4), ("bytes = 50000", 3..=3)]
    {
        let ctx = one_partition(Device::Cpu);
        spy.register(&ctx).await;
        run(&ctx, &format!("SET hybrid_scan.prefetch_{setting}")).await;
        spy.take_log();
        let ids: Vec<_> = (0..32_000).map(|id| id.to_string()).collect();
        assert!(query(&ctx, "SELECT id FROM t").await.rows() == ids, "the rows are in order");
        let log = spy.take_log();
        assert!(overlap.contains(&log.most_in_flight), "{setting}: {log:?}");

        query(&ctx, "SELECT id FROM t LIMIT 5").await;
        assert_eq!(spy.take_log().requests, 1);
    }
}

#[tokio::test]
async fn cached_metadata_stays_under_its_limit() {
    let spy = Spy::with_events(20, 2000, 1000).await;
    let limit = 40_000;
    let runtime = RuntimeEnvBuilder::new().with_metadata_cache_limit(limit).build_arc().unwrap();
    let ctx = session_with(Device::Cpu, config(), Arc::clone(&runtime));
    spy.register(&ctx).await;
    assert_eq!(query(&ctx, "SELECT count(v) FROM t WHERE k = 1").await.rows(), ["400"]);
    let entries = runtime.cache_manager.get_file_metadata_cache().list_entries();
    assert!((1..20).contains(&entries.len()), "{} entries", entries.len());
    assert!(entries.values().map(|entry| entry.size_bytes).sum::<usize>() <= limit);
}

#[tokio::test]
async fn any_failed_or_short_request_fails_the_query() {
    let spy = Spy::with_events(2, 4000, 2000).await;
    let sql = "SELECT count(*), sum(id) FROM t WHERE k = 1 AND id > 1500";
    for device in DEVICES {
        for mishap in [Mishap::Refused, Mishap::Short, Mishap::BrokenBody] {
            for request in 0.. {
                // With no cache, the scan reads footers and page indexes too.
                let runtime = RuntimeEnvBuilder::new().with_metadata_cache_limit(0);
                let ctx = session_with(device, config(), runtime.build_arc().unwrap());
                run(&ctx, "SET datafusion.execution.parquet.metadata_size_hint = 1200").await;
                spy.register(&ctx).await;
                spy.take_log();
                spy.log.lock().mishap = Some((request, mishap));
                let outcome = try_query(&ctx, sql).await;
                if spy.take_log().requests <= request {
                    assert_eq!(outcome.unwrap().rows(), ["65 310245"]);
                    assert!(request > 8);
                    break;
                }
                let error = outcome.err().unwrap_or_else(|| panic!("{mishap:?} {request} passed"));
                assert!(error.to_string().contains(".parquet"), "{error}");
                assert_eq!(query(&ctx, sql).await.rows(), ["65 310245"], "nothing bad is kept");
            }
        }
    }
}

/// Reads one batch of `t`, then lets `change` happen. The rest of the scan must fail.
async fn assert_change_is_seen(ctx: &SessionContext, change: impl Future<Output = ()>) {
    let one_at_a_time = "SET hybrid_scan.prefetch_passes = 1; SET hybrid_scan.gpu_pass_bytes = 1;
        SET hybrid_scan.gpu_streams = 1; SET datafusion.execution.target_partitions = 1";
    run(ctx, one_at_a_time).await;
    let mut stream = ctx.sql("SELECT v FROM t").await.unwrap().execute_stream().await.unwrap();
    stream.next().await.unwrap().unwrap();
    change.await;
    let error = stream.try_collect::<Vec<_>>().await.expect_err("the change went unseen");
    assert!(error.to_string().contains("changed while"), "{error}");
}

/// What replaces a file of rows 0 to 9,999: one of the same size, and a shorter one.
fn replacements() -> [Bytes; 2] {
    let mut same_size = plain_events(0..10_000, 1000).to_vec();
    same_size[100] ^= 1;
    [same_size.into(), plain_events(0..1000, 1000)]
}

#[tokio::test]
async fn a_file_that_changes_mid_scan_is_an_error() {
    for device in DEVICES {
        for bytes in replacements() {
            let (spy, ctx) = (Spy::with_events(1, 10_000, 1000).await, session(device));
            spy.register(&ctx).await;
            let put = async { drop(spy.put(&"t/000.parquet".into(), bytes.clone().into()).await) };
            assert_change_is_seen(&ctx, put).await;

            let (folder, ctx) = (tempfile::tempdir().unwrap(), session(device));
            let path = folder.path().join("t.parquet");
            std::fs::write(&path, plain_events(0..10_000, 1000)).unwrap();
            register(&ctx, "t", &path).await;
            assert_change_is_seen(&ctx, async { std::fs::write(&path, &bytes).unwrap() }).await;
        }
    }
}

#[cfg(feature = "http")]
mod http {
    use std::io::{BufRead, BufReader, Write};
    use std::net::{TcpListener, TcpStream};

    use datafusion_hybrid_scan::HybridScanExt;

    use super::*;

    /// A file's bytes and its version.
    type Served = Arc<Mutex<(Bytes, u32)>>;

    fn answer(stream: TcpStream, file: &Served, validator: fn(u32) -> String) {
        let lines = BufReader::new(&stream).lines().map_while(|line| line.ok());
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let (mut body, version) = file.lock().clone();
        let mut head = "HTTP/1.1 200 OK".to_owned();
        if let Some(range) = request.iter().find_map(|line| line.strip_prefix("range: bytes=")) {
            let (first, last) = range.split_once('-').unwrap();
            let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
            head = format!("HTTP/1.1 206 Partial\r\nContent-Range: bytes {range}/{}", body.len());
            body = body.slice(first..=last);
        }
        let (len, validator) = (body.len(), validator(version));
        let head =
            format!("{head}\r\nContent-Length: {len}\r\n{validator}\r\nConnection: close\r\n\r\n");
        let is_get = request.first().is_some_and(|line| line.starts_with("GET"));
        let _ = (&stream).write_all(&[head.as_bytes(), if is_get { &body } else { &[] }].concat());
    }

    /// Makes `bytes` a table of the session, on a loopback server of its own.
    async fn serve(
        ctx: &SessionContext,
        name: &str,
        bytes: Bytes,
        validator: fn(u32) -> String,
    ) -> Served {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let file: Served = Arc::new(Mutex::new((bytes, 0)));
        let served = Arc::clone(&file);
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| answer(stream, &served, validator))
        });
        let store = object_store::http::HttpBuilder::new()
            .with_url(&url)
            .with_client_options(ClientOptions::new().with_allow_http(true));
        ctx.register_object_store(&url.parse().unwrap(), Arc::new(store.build().unwrap()));
        let location = format!("{url}/t.parquet");
        ctx.register_hybrid_parquet(name, location, Default::default()).await.unwrap();
        file
    }

    #[tokio::test]
    async fn two_hosts_may_have_the_same_path_size_and_tag() {
        for device in DEVICES {
            let ctx = session(device);
            run(&ctx, "SET hybrid_scan.gpu_cache_bytes = 1048576").await;
            for (name, ids, row) in [("a", 1..4, "3 6"), ("b", 7..10, "9 24")] {
                let only_ids = events(ids).project(&[0]).unwrap();
                let bytes = file_bytes(&only_ids, layout(9, 9));
                serve(&ctx, name, bytes, |_| "ETag: \"0\"".into()).await;
                let sql = format!(
                    "SELECT * FROM (SELECT max(id) FROM {name}), (SELECT sum(id) FROM {name})"
                );
                assert_eq!(query(&ctx, &sql).await.rows(), [row]);
            }
        }
    }

    /// The server ignores conditional headers, as simple ones do.
    #[tokio::test]
    async fn a_range_server_is_read_and_its_changes_are_seen() {
        let validators: [fn(u32) -> String; 3] = [
            |version| format!("ETag: \"{version}\""),
            |version| format!("ETag: W/\"{version}\""),
            |version| format!("Last-Modified: Thu, 01 Jan 2026 00:00:0{version} GMT"),
        ];
        for validator in validators {
            let ctx = session(Device::Cpu);
            let file = serve(&ctx, "t", plain_events(0..10_000, 1000), validator).await;
            assert_eq!(query(&ctx, "SELECT sum(id) FROM t WHERE k = 0").await.rows(), ["495000"]);
            let [same_size, _] = replacements();
            assert_change_is_seen(&ctx, async { *file.lock() = (same_size, 1) }).await;
            assert_eq!(query(&ctx, "SELECT v FROM t").await.num_rows(), 10_000);
        }
    }
}

#[cfg(feature = "aws")]
mod s3 {
    use std::net::TcpListener;
    use std::process::{Child, Command, Stdio};

    use super::*;

    struct Server(Child);

    impl Drop for Server {
        fn drop(&mut self) {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }

    #[tokio::test]
    async fn a_lake_on_a_real_server() {
        let Some(minio) = std::env::var_os("HSCAN_TEST_MINIO") else {
            return say_skipped("HSCAN_TEST_MINIO does not name a MinIO server binary");
        };
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join("data/lake")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let server = Command::new(minio)
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(folder.path().join("data"))
            .env_clear()
            .env("HOME", folder.path())
            .envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", "test-password")])
            .envs(
                ["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"]
                    .map(|name| (name, "off")),
            )
            .stdout(Stdio::null())
            .spawn();
        let _server = Server(server.expect("cannot start MinIO"));
        let store = aws::AmazonS3Builder::new()
            .with_endpoint(format!("http://{address}"))
            .with_allow_http(true)
            .with_region("us-east-1")
            .with_bucket_name("lake")
            .with_access_key_id("tester")
            .with_secret_access_key("test-password");
        let store = Arc::new(store.build().unwrap());
        let put = async |path: &str, bytes: Bytes| store.put(&path.into(), bytes.into()).await;
        for attempt in 0.. {
            match put("t/_SUCCESS", Bytes::new()).await {
                Ok(_) => break,
                Err(error) => assert!(attempt < 100, "MinIO did not start: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }

        for device in DEVICES {
            put("t/day=1/a.parquet", plain_events(0..10_000, 1000)).await.unwrap();
            let ctx = session(device);
            ctx.register_object_store(&"s3://lake".parse().unwrap(), Arc::clone(&store) as _);
            run(&ctx, "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 's3://lake/t/'").await;
            let point = query(&ctx, "SELECT day, v FROM t WHERE id = 4321").await;
            assert_eq!(point.rows(), [format!("1 {}", noise(4321))]);
            assert!(point.metric("bytes_scanned") < 30_000);

            run(&ctx, "COPY (SELECT id, k, v, s FROM t) TO 's3://lake/t/day=2/b.parquet'").await;
            let by_day = query(&ctx, "SELECT day, sum(id) FROM t WHERE k = 0 GROUP BY day").await;
            assert_eq!(by_day.sorted_rows(), ["1 495000", "2 495000"]);
            store.delete(&"t/day=2/b.parquet".into()).await.unwrap();

            let [same_size, _] = replacements();
            let overwrite = async { drop(put("t/day=1/a.parquet", same_size).await.unwrap()) };
            assert_change_is_seen(&ctx, overwrite).await;
            assert_ne!(query(&ctx, "SELECT sum(id) FROM t").await.rows(), ["49995000"]);
        }
    }
}
