//! Finds the queries that start with `FROM`, among a statement's tokens.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::keyword;

/// What has been seen of the query between one pair of parentheses, or outside all of them.
#[derive(Clone, Copy)]
enum Seen {
    /// Nothing that a `FROM` could belong to.
    Nothing,
    /// A `FROM` at this position, and no `SELECT`. It may yet be that of `extract(year FROM x)`.
    From(usize),
    /// The same as the first word in its parentheses, where it must start a query.
    Subquery(usize),
    /// A `SELECT`, or another word that the next `FROM` or `WHERE` belongs to.
    Verb,
}

/// Puts `SELECT *` before each bare `FROM t` that the parser would refuse: one that has a `WHERE`
/// or `QUALIFY`, and one that is a subquery.
pub(super) fn with_select_lists(tokens: &[TokenWithSpan]) -> Vec<TokenWithSpan> {
    use Keyword as K;
    let (mut seen, mut outer, mut starts) = (Seen::Nothing, Vec::new(), Vec::new());
    let (mut previous, mut follows_set_operator) = (&Token::EOF, false);
    for (at, TokenWithSpan { token, .. }) in tokens.iter().enumerate() {
        if matches!(token, Token::Whitespace(_)) {
            continue;
        }
        // After a dot, any word is a name.
        let word = if *previous == Token::Period { K::NoKeyword } else { keyword(token) };
        let is_set_operator = matches!(word, K::UNION | K::EXCEPT | K::INTERSECT);
        let ends_query =
            is_set_operator || matches!(token, Token::RParen | Token::VerticalBarRightAngleBracket);
        match seen {
            Seen::From(from) | Seen::Subquery(from) if matches!(word, K::WHERE | K::QUALIFY) => {
                starts.push(from);
                seen = Seen::Verb;
            }
            Seen::Subquery(from) if ends_query => {
                starts.push(from);
                seen = Seen::Verb;
            }
            _ => {}
        }
        seen = match (token, word) {
            (Token::LParen, _) => {
                outer.push(seen);
                Seen::Nothing
            }
            (Token::RParen, _) => outer.pop().unwrap_or(Seen::Verb),
            (Token::VerticalBarRightAngleBracket, _) => Seen::Verb,
            (_, K::SELECT | K::DELETE | K::UPDATE | K::SHOW) => Seen::Verb,
            (_, K::FROM) if *previous == Token::LParen => Seen::Subquery(at),
            (_, K::FROM) if follows_set_operator || matches!(seen, Seen::Nothing) => Seen::From(at),
            _ => seen,
        };
        follows_set_operator = is_set_operator
            || follows_set_operator && matches!(word, K::ALL | K::DISTINCT | K::BY | K::NAME);
        previous = token;
    }
    starts.sort_unstable();
    let mut mended = tokens.to_vec();
    for at in starts.into_iter().rev() {
        let list = [Token::make_keyword("SELECT"), Token::Mul];
        mended.splice(at..at, list.map(|token| TokenWithSpan::new(token, tokens[at].span)));
    }
    mended
}
