-- Web events, from `make_data.py events`: what TPC-H lacks.
-- Each "-- name:" line starts a query. Results are drained as Arrow batches.

-- name: one_hour
SELECT * FROM events
WHERE ts >= TIMESTAMP '2025-01-01 01:00:00' AND ts < TIMESTAMP '2025-01-01 02:00:00';
-- name: rare_user
SELECT * FROM events WHERE user_id = 4321;
-- name: heavy_user
SELECT event_id, ts, kind, latency_ms FROM events WHERE user_id = 2;
-- name: unique_prefix
SELECT * FROM events WHERE trace_id LIKE '31415%';
-- name: long_text
SELECT event_id, message FROM events WHERE message LIKE '%queue down 77%';
-- name: float_tail
SELECT event_id, url, latency_ms FROM events WHERE latency_ms > 1500;
-- name: mostly_null
SELECT user_id, amount, country FROM events WHERE amount > 200;
-- name: null_and_flag
SELECT event_id, url FROM events WHERE country IS NULL AND is_bot;
-- name: struct_field
SELECT event_id, device, status FROM events WHERE device.os = 'tizen' AND device.version >= 38;
-- name: string_function
SELECT event_id, user_id, url FROM events WHERE lower(country) = 'nz' AND length(kind) = 5;
-- name: arithmetic
SELECT event_id, score, latency_ms FROM events WHERE abs(score) * latency_ms > 2000;
-- name: or_columns
SELECT event_id, ts, url FROM events WHERE status = 503 OR latency_ms > 2000 OR amount > 300;

-- name: wide_group
SELECT country, kind, count(*) AS n, max(latency_ms) AS slowest FROM events WHERE NOT is_bot
GROUP BY country, kind;
-- name: wide_full
SELECT * FROM events;
