-- Lists, maps and categoricals, from `make_data.py nested`.
-- Each "-- name:" line starts a query. Those named wide_* read whole columns.

-- name: rare_rows
SELECT * FROM sessions WHERE score < 0.001;
-- name: one_country
SELECT session_id, tags, items, labels FROM sessions WHERE country = 'NZ';
-- name: fifth_of_rows
SELECT viewed, clicks, device, channel FROM sessions WHERE score < 0.2;
-- name: one_topic
SELECT doc_id, embedding FROM documents WHERE topic = 7;
-- name: has_tag
SELECT session_id, tags FROM sessions WHERE array_contains(tags, 'gabeba');
-- name: has_product
SELECT session_id, user_id, channel FROM sessions WHERE array_contains(viewed, 35863);
-- name: label_equals
SELECT session_id, score FROM sessions WHERE labels['plan'] = 'kababa';
-- name: metric_above
SELECT session_id, metrics FROM sessions WHERE metrics['paint_ms'] > 500;
-- name: first_item
SELECT session_id, items[1]['price'] AS price FROM sessions WHERE items[1]['n'] > 90;
-- name: wide_lists
SELECT tags, viewed, channel FROM sessions;
-- name: wide_structs
SELECT items, device FROM sessions;
-- name: wide_maps
SELECT labels, metrics FROM sessions;
-- name: wide_list_of_lists
SELECT clicks FROM sessions;
-- name: wide_embeddings
SELECT embedding FROM documents;
