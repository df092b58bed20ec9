-- Tables from `make_data.py tables`, whose cost is listing and footers more than decoding.
-- Each "-- name:" line starts a query. Results are drained as Arrow batches.

-- name: hive_partition
SELECT event_id, url FROM hive WHERE day = 42;
-- name: hive_lookup
SELECT event_id, ts, url FROM hive WHERE event_id = 777777;
-- name: hive_filter
SELECT event_id, url FROM hive WHERE status = 503 AND is_bot;
-- name: columns_filter
SELECT c0, c1000, c1997 FROM very_wide WHERE c0 = 7;
-- name: groups_lookup
SELECT * FROM many_groups WHERE event_id = 777777;
-- name: groups_filter
SELECT event_id, url FROM many_groups WHERE status = 503 AND is_bot;

-- name: wide_hive_count
SELECT count(*) AS n FROM hive;
-- name: wide_hive
SELECT event_id, kind, latency_ms FROM hive;
-- name: wide_columns
SELECT c0, c1000, c1997 FROM very_wide;
-- name: wide_groups
SELECT event_id, kind, latency_ms FROM many_groups;
