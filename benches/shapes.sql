-- Tables from `make_data.py shapes`, whose cost is metadata and start-up more than decoding.
-- Each "-- name:" line starts a query. Results are drained as Arrow batches.

-- name: files_lookup
SELECT * FROM many_files WHERE event_id = 1234;
-- name: files_filter
SELECT event_id, url FROM many_files WHERE status = 503 AND is_bot;
-- name: columns_filter
SELECT c0, c499, c998 FROM many_columns WHERE c0 = 7;
-- name: rows_filter
SELECT * FROM few_rows WHERE status = 404;

-- name: wide_files
SELECT event_id, kind, latency_ms FROM many_files;
-- name: wide_columns
SELECT c0, c499, c998 FROM many_columns;
-- name: wide_rows
SELECT * FROM few_rows;
