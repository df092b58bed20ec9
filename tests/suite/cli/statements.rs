//! SQL that DataFusion by itself would answer wrongly or refuse.

use super::{Folder, assert_has};

#[test]
fn a_bare_from_selects_every_column_wherever_a_query_can_stand() {
    let folder = Folder::new();
    for sql in [
        "FROM t ORDER BY id LIMIT 1",
        "FROM t WHERE id = 0",
        "FROM t QUALIFY row_number() OVER (ORDER BY id) = 1",
        "FROM t SELECT id, name WHERE id = 0",
        "FROM (FROM t) WHERE id = 0",
        "FROM (FROM t WHERE id < 5) AS u WHERE u.id IS NOT DISTINCT FROM 0",
        "WITH u AS (FROM t) FROM u WHERE id = extract(hour FROM TIME '00:30:00')",
        "FROM t WHERE id = 0 UNION ALL FROM t WHERE id < 0",
        "SELECT * EXCEPT (x) FROM (SELECT *, 1 AS x FROM t) WHERE id = 0",
        "CREATE VIEW z AS SELECT 0; FROM t WHERE id IN (FROM z) AND id = (FROM z)",
        "CREATE VIEW v AS FROM t; SELECT * FROM v WHERE id = 0",
        "CREATE TABLE m AS FROM t WHERE id = 0; SELECT * FROM m",
        "PREPARE p AS FROM t WHERE id = 0; EXECUTE p",
    ] {
        assert_eq!(folder.csv(sql), "id,name\n0,name-0\n", "{sql}");
    }
    let sql = "CREATE TABLE m AS FROM t; INSERT INTO m FROM t; DELETE FROM m WHERE id > 0; FROM m";
    assert_eq!(folder.csv(sql), "count\n1000\ncount\n1998\nid,name\n0,name-0\n0,name-0\n");
}

#[test]
fn clauses_that_would_be_ignored_are_refused() {
    let folder = Folder::new();
    for (sql, clause) in [
        ("FROM t TABLESAMPLE (10 PERCENT)", "TABLESAMPLE"),
        ("COPY (FROM t TABLESAMPLE (10 PERCENT)) TO 'a.csv'", "TABLESAMPLE"),
        ("SELECT name FROM t GROUP BY name WITH ROLLUP", "a modifier after GROUP BY"),
        ("SELECT 2 UNION SELECT id FROM t EXCEPT ALL SELECT 1", "ALL after EXCEPT"),
        ("FROM (SELECT id FROM t INTERSECT ALL SELECT 1)", "ALL after EXCEPT or INTERSECT"),
        ("SELECT id FROM t PREWHERE id = 1", "PREWHERE"),
        ("SELECT id FROM t LIMIT 1 BY name", "LIMIT BY"),
        ("SELECT * ILIKE '%id%' FROM t", "ILIKE after a *"),
        ("SELECT * FROM range(2) WITH ORDINALITY", "WITH ORDINALITY"),
        ("SELECT * FROM LATERAL range(2) WITH ORDINALITY", "WITH ORDINALITY"),
        ("SELECT * FROM range(2, SETTINGS a = 1)", "SETTINGS"),
        ("SELECT * FROM (VALUES ('1')) v(a INT)", "types in a list"),
        ("WITH v(a INT) AS (SELECT '1') FROM v", "types in a list"),
        ("SELECT abs(id) FILTER (WHERE id > 3) FROM t", "DISTINCT or FILTER"),
        ("SELECT lag(DISTINCT id) OVER (ORDER BY id) FROM t", "DISTINCT or FILTER"),
        ("SELECT abs(id) OVER () FROM t", "ORDER BY, OVER or IGNORE NULLS"),
    ] {
        assert_has(&folder.error(sql), &format!("not implemented: {clause}"));
    }
}

#[test]
fn instants_are_compared_and_subtracted_across_zones() {
    let folder = Folder::new();
    let zoned = r#"arrow_cast('2026-03-01T06:00:00Z', 'Timestamp(µs, "America/Chicago")')"#;
    folder.csv(&format!("COPY (SELECT {zoned} AS x) TO 'z.parquet'"));
    let sql = "SELECT x - TIMESTAMPTZ '2026-03-01T05:00:00Z' AS d FROM 'z.parquet'
               WHERE x = TIMESTAMPTZ '2026-03-01T06:00:00Z'";
    assert_eq!(folder.csv(sql), "d\nPT3600S\n");
}

#[test]
fn a_column_with_no_zone_is_in_the_sessions_and_may_hold_far_dates() {
    let folder = Folder::new();
    let write = "COPY (SELECT arrow_cast(day, 'Timestamp(µs)') AS x FROM (VALUES ('9999-12-31'), ('2000-01-01')) v(day)) TO 'far.parquet'";
    folder.csv(write);
    for test in [
        "x > now()",
        r#"x = arrow_cast('1999-12-31T18:00:00-06:00', 'Timestamp(s, "America/Chicago")')"#,
        "x = TIMESTAMPTZ '2000-01-01T01:00:00+01:00'",
        "x IS DISTINCT FROM TIMESTAMPTZ '2000-01-01T00:00:00Z'",
        "x IN (TIMESTAMPTZ '2000-01-01T01:00:00+01:00', TIMESTAMPTZ '2001-01-01T00:00:00Z')",
        "now() BETWEEN TIMESTAMP '2001-01-01' AND x",
    ] {
        let sql = format!("SELECT count(*) AS n FROM 'far.parquet' WHERE {test}");
        for setting in ["", "SET TIME ZONE = 'UTC';"] {
            assert_eq!(folder.csv(&format!("{setting}{sql}")), "n\n1\n", "{test}");
        }
    }
    let sql = "SET TIME ZONE = '+01:00';
               SELECT count(*) AS n FROM (SELECT to_local_time(from_unixtime(id)) AS x FROM t)
               WHERE x < TIMESTAMPTZ '1970-01-01T00:00:05Z'";
    assert_eq!(folder.csv(sql), "n\n5\n");
}

#[test]
fn a_time_with_no_zone_is_the_same_instant_wherever_it_meets_a_zoned_one() {
    let folder = Folder::new();
    let zoned = r#"arrow_cast('2020-01-01T00:00:00Z', 'Timestamp(µs, "America/Chicago")')"#;
    let plain = "arrow_cast('2020-01-01', 'Timestamp(µs)')";
    folder.csv(&format!("COPY (SELECT 1 AS id, {plain} AS x, {zoned} AS z) TO 'z.parquet'"));
    for rows in [
        "FROM 'z.parquet' WHERE coalesce(x, z) = z AND greatest(x, z) = z AND nullif(x, z) IS NULL",
        "FROM 'z.parquet' WHERE CASE WHEN id > 0 THEN x ELSE z END = z",
        "SELECT x FROM 'z.parquet' UNION SELECT z FROM 'z.parquet'",
        "SELECT z FROM 'z.parquet' UNION SELECT x FROM 'z.parquet'",
    ] {
        assert_eq!(folder.csv(&format!("SELECT count(*) AS n FROM ({rows})")), "n\n1\n", "{rows}");
    }
}
